#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/program.h"

namespace fuseline::cuda {

// A ReLU of a node's result, in place and as a step of its own. It is a generated loop, which moves
// whole vectors where a convolution's `channel_epilogue` moves one element a thread.
class Rectifier {
 public:
  Rectifier(ElementType type, const LoweringContext& context);

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const {
    return program_.kernels();
  }
  void plan(const NodePlanner& planner) const;

 private:
  std::unique_ptr<const Graph> graph_;
  Program program_;
};

}  // namespace fuseline::cuda
