// Any attention on any card, by the kernel of kernels/attention/streaming.cuh.
#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/attention/streaming_source.h"

namespace fuseline::cuda {

class StreamingAttention final : public Lowering {
 public:
  StreamingAttention(const AttentionBody& body, const PassOptions& options);

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override;
  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override;
  void plan(const NodePlanner& planner) const override;

  // All of the work as one launch, which needs no scratch.
  [[nodiscard]] KernelLaunch whole_launch(const NodePlanner& planner) const;

 private:
  struct Problem;

  [[nodiscard]] Problem problem_at(const Sizes& sizes) const;
  void take_heads_as_queries(Problem& problem) const;
  void put_shared_axis_first(Problem& problem) const;
  [[nodiscard]] std::int64_t block_count(const Problem& problem) const;
  [[nodiscard]] Problem split_problem_at(const Sizes& sizes) const;
  [[nodiscard]] KernelLaunch launch_of(const Problem& problem, const NodePlanner& planner) const;

  AttentionBody body_;
  AttentionOperands operands_;
  std::vector<AttentionOperand> in_order_;  // That of the kernel's arguments.
  StreamingConfig config_;
  StreamingKernels kernels_;
  Target target_;
};

}  // namespace fuseline::cuda
