#pragma once

#include <cstdint>

#include "backends/cuda/runtime/routine.h"
#include "backends/cuda/runtime/staging.h"
#include "backends/cuda/runtime/workspace.h"

namespace fuseline::cuda {

// A plan for one set of sizes, ready to run. Threads share it.
struct PreparedPlan {
  PreparedPlan(Plan from, const Modules& modules)
      : plan(std::move(from)), routine(plan.steps, modules) {}

  const Plan plan;
  const Routine routine;
  const std::int64_t id = new_work_id();
};

// One call on its way through a workspace, which holds: a guard, the plan's arena, a guard, and the
// staging area. The guards take room only with checked memory.
class Invocation {
 public:
  // Throws kResourceExhausted if the workspace cannot be had.
  Invocation(const Call& call, const PreparedPlan& prepared, Staging staging, const Lane& lane,
             WorkspacePool& pool, DeviceConstants& constants, bool checked_memory);

  // Waits for the work if the call has no stream, or has a tensor on the host.
  void run();

 private:
  [[nodiscard]] std::int64_t staging_offset() const;
  [[nodiscard]] bool waits() const { return !call_.stream || staging_.uses_host; }
  [[nodiscard]] std::byte* pinned_tensors() { return workspace_->pinned().tensors.data(); }
  std::vector<CUdeviceptr> placed_addresses(std::span<const Tensor> tensors,
                                            const std::vector<Placement>& placements);
  void send_inputs();
  void enqueue_plan();
  void receive_outputs();
  void poison_workspace();
  void check_guards();

  const Call& call_;
  const PreparedPlan& prepared_;
  const Staging staging_;
  const Lane lane_;
  const std::int64_t guard_bytes_;
  WorkspacePool::Lease workspace_;
  Addresses addresses_;
};

}  // namespace fuseline::cuda
