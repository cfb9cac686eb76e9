// Lays weights out as kernels read them. Constants are packed once, on the host. Live weights are
// computed and packed by one launch at the start of every call, into the workspace.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "backends/cuda/lowering.h"
#include "backends/cuda/weights/arrangement.h"

namespace fuseline::cuda {

// Serves all the nodes of one graph. Weights are values of a node's body, or of a copy of it, which
// need not outlive the call that packs them. `NodePlanner::packed` places a result in a plan.
class WeightPacker {
 public:
  explicit WeightPacker(std::vector<Tensor>& constants) : constants_(&constants) {}

  Location pack(const Node& node, std::int64_t bytes, std::span<const PackJob> jobs);
  // `weight` in its own order and type.
  Location keep(const Node& node, const Value* weight);

  // Computes a live weight of the graph itself, into the place that the memory plan gives it.
  void compute_ahead(const Value* weight);
  [[nodiscard]] const std::vector<const Value*>& computed_ahead() const { return computed_ahead_; }

  // Comes after the last weight, and writes the kernels.
  void finish();

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const;
  // Makes room for the live weights, for the whole of a call of `steps` nodes.
  void reserve(MemoryPlan& memory, int steps) const;
  // Adds the steps that pack them.
  void plan(Plan& plan) const;
  // Once the plan is whole. If a fill comes next, it is done by those steps, while they wait for
  // their loads.
  void take_over_first_fill(Plan& plan) const;

 private:
  // A constant or packed weights, or else a value of the graph.
  using Pointer = std::variant<Location, const Value*>;

  // Jobs with the same text, and the pointers of each in turn.
  struct JobKind {
    std::string members;
    int count = 0;
    std::vector<Pointer> pointers;
  };

  struct Launch {
    std::vector<JobKind> kinds;
    std::size_t pointers = 0;
    std::int64_t warps = 0;
    std::shared_ptr<const Kernel> kernel;
  };

  Location add_constant(Tensor data);
  // The job's inputs stand for the operands of `fusion`, or without one for themselves.
  void add_job(const PackJob& job, std::vector<Pointer> starts, const Node* fusion);

  std::vector<Tensor>* constants_;
  std::map<Offsets, Location> tables_;
  std::vector<Launch> launches_;  // One, unless its pointers are too many for a kernel.
  std::vector<const Value*> computed_ahead_;
  std::int64_t bytes_ = 0;
  const Node* first_node_ = nullptr;
};

}  // namespace fuseline::cuda
