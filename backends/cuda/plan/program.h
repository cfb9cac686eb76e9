#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "backends/cuda/lowering.h"
#include "backends/cuda/weights/packer.h"

namespace fuseline::cuda {

// Where a graph that runs inside another's plan has its inputs, its outputs and its arena.
struct Frame {
  std::vector<Location> inputs;
  std::vector<Location> outputs;
  Location arena;

  // The operands, results and scratch of the node.
  static Frame of(const NodePlanner& planner);
};

// A graph with each of its nodes lowered: what is known before any size is. Needs no GPU.
class Program {
 public:
  // The graph outlives the program. Its constants join those of the context.
  Program(const Graph& graph, const LoweringContext& context);

  // Each distinct kernel that some plan may launch.
  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const;

  void load_libraries() const;

  [[nodiscard]] Plan plan(const Sizes& sizes) const;

  [[nodiscard]] std::int64_t arena_bytes(const Sizes& sizes) const;
  [[nodiscard]] std::vector<Step> steps_in(const Frame& frame, const Sizes& sizes) const;

  // Whether `plan` stays right when the output is the very buffer of the input.
  [[nodiscard]] bool may_share_buffer(const Plan& plan, const Sizes& sizes, int input,
                                      int output) const;

 private:
  [[nodiscard]] bool has_work(const Node& node, const Sizes& sizes) const;
  [[nodiscard]] MemoryPlan memory_plan(const Sizes& sizes) const;
  [[nodiscard]] Plan plan_in(MemoryPlan memory, const Sizes& sizes) const;

  const Graph& graph_;
  WeightPacker packer_;
  std::unordered_map<const Value*, Location> constants_;
  std::unordered_map<const Node*, std::unique_ptr<Lowering>> lowerings_;
};

// Lowers a node as `graph`, whose inputs and outputs are the node's operands and results. This is
// how a fusion falls back on its body, and how an op is spelled in others.
std::unique_ptr<Lowering> lower_as(std::shared_ptr<const Graph> graph,
                                   const LoweringContext& context);

}  // namespace fuseline::cuda
