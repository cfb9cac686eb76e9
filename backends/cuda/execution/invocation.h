#pragma once

#include <cstdint>
#include <optional>

#include "backends/cuda/execution/routine.h"
#include "backends/cuda/execution/staging.h"
#include "backends/cuda/execution/workspace.h"

namespace fuseline::cuda {

// A plan for one set of sizes, ready to run. Threads share it.
struct PreparedPlan {
  PreparedPlan(Plan from, const Modules& modules);

  const Plan plan;
  const Routine routine;
  const bool may_raise_alarm;
  const bool takes_tickets;
  const std::int64_t id = new_work_id();
};

// What the calls of one executable share.
struct CallResources {
  const BackendOptions& options;
  DeviceConstants constants;
  GraphCache graphs;
  WorkspaceUser user;  // Last, so that it waits for work in flight before the rest goes.
};

// One call on its way through its memory, which holds: a guard, the plan's arena, a guard, and the
// staging area. The guards take room only with checked memory.
class Invocation {
 public:
  // Throws kResourceExhausted if the workspace cannot be had.
  Invocation(const Call& call, const PreparedPlan& prepared, Staging staging, const Lane& lane,
             CallResources& resources);

  // Waits for the work if the call has no stream, or has a tensor on the host.
  void run();

 private:
  [[nodiscard]] std::int64_t staging_offset() const;
  [[nodiscard]] std::int64_t memory_bytes() const;
  [[nodiscard]] bool waits() const { return !call_.stream || staging_.uses_host; }
  [[nodiscard]] Workspace& workspace() const { return *lease_.value(); }
  [[nodiscard]] std::byte* pinned_tensors() const { return workspace().pinned().tensors.data(); }
  void take_memory();
  DeferredError::Word* error_word();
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
  CallResources& resources_;
  const std::int64_t guard_bytes_;
  std::optional<WorkspaceLease> lease_;
  CUdeviceptr memory_ = 0;
  Addresses addresses_;
};

// Throws if a tensor that is marked as on the GPU is not in memory of `device`, nor managed or
// page-locked. A kernel that touched it could leave the whole process without its GPU. Where the
// caller vouches that its tensors lie together, one stands for all.
void require_tensors_on(CUdevice device, const Graph& graph, const Call& call);

}  // namespace fuseline::cuda
