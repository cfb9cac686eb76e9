// How a node becomes steps of a plan: once for all sizes, then cheaply for each.
#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/plan/plan.h"
#include "backends/target.h"

namespace fuseline::cuda {

class WeightPacker;

// Stands for a node in `MemoryPlan::scratch`, whose scratch is the graph's packed live weights.
constexpr const Node* kPackedWeights = nullptr;

// Where a result of the graph's WeightPacker lies in this plan.
inline Location packed_in(const MemoryPlan& memory, const Location& packed) {
  return packed.space == Space::kArena ? memory.scratch.at(kPackedWeights) + packed.offset : packed;
}

// What a node's lowering may use while it is built.
struct LoweringContext {
  const PassOptions& options;
  std::vector<Tensor>& constants;  // Uploaded once, each aligned to 256 bytes.
  WeightPacker* packer = nullptr;  // The Program that lowers a node gives it one.

  // Keeps host data on the device for the life of the executable.
  [[nodiscard]] Location add_constant(Tensor data) const {
    constants.push_back(std::move(data));
    return {Space::kConstant, static_cast<int>(constants.size()) - 1};
  }
};

// One node's view of the plan that is being built.
struct NodePlanner {
  const Node& node;
  const Sizes& sizes;
  Plan& plan;

  [[nodiscard]] Location operand(int index) const {
    return plan.memory.values.at(node.operand(index));
  }
  [[nodiscard]] Location result(int index) const {
    return plan.memory.values.at(node.result(index));
  }
  [[nodiscard]] Location scratch() const { return plan.memory.scratch.at(&node); }
  [[nodiscard]] Location packed(const Location& weights) const {
    return packed_in(plan.memory, weights);
  }
  void add(Action action) const { plan.steps.emplace_back(&node, std::move(action)); }
  void add_all(std::vector<KernelLaunch> launches) const {
    for (KernelLaunch& launch : launches) add(std::move(launch));
  }
};

class Lowering {
 public:
  virtual ~Lowering() = default;

  // Every kernel that `plan` may launch, so that new sizes compile nothing.
  [[nodiscard]] virtual std::vector<std::shared_ptr<const Kernel>> kernels() const { return {}; }
  // Loads the libraries that `plan` may call, so that new sizes do not wait for that either.
  virtual void load_libraries() const {}
  [[nodiscard]] virtual std::int64_t scratch_bytes(const Sizes& /*sizes*/) const { return 0; }
  // Whether the result may be the very buffer of the operand, as a state updated in place is.
  [[nodiscard]] virtual bool may_overwrite(int /*operand*/, int /*result*/) const { return false; }
  // Not called when every result is empty.
  virtual void plan(const NodePlanner& planner) const = 0;
};

}  // namespace fuseline::cuda
