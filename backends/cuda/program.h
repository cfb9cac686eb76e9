#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "backends/cuda/lowering.h"

namespace fuseline::cuda {

// A graph with each of its nodes lowered: what is known before any size is. Needs no GPU.
class Program {
 public:
  // The graph outlives the program. Its constants join those of the context.
  Program(const Graph& graph, const LoweringContext& context);

  // Each distinct kernel that some plan may launch.
  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const;

  [[nodiscard]] Plan plan(const Sizes& sizes) const;

  // Whether `plan` stays right when the output is the very buffer of the input.
  [[nodiscard]] bool may_share_buffer(const Plan& plan, int input, int output) const;

 private:
  const Graph& graph_;
  std::unordered_map<const Value*, Location> constants_;
  std::unordered_map<const Node*, std::unique_ptr<Lowering>> lowerings_;
};

}  // namespace fuseline::cuda
