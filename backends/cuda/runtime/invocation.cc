#include "backends/cuda/runtime/invocation.h"

#include <algorithm>
#include <cstring>

namespace fuseline::cuda {
namespace {

constexpr std::int64_t kGuardBytes = 4096;
constexpr std::uint8_t kGuardValue = 0xA5;
constexpr std::uint8_t kNanInEveryType = 0xFF;

}  // namespace

Invocation::Invocation(const Call& call, const PreparedPlan& prepared, Staging staging,
                       const Lane& lane, WorkspacePool& pool, DeviceConstants& constants,
                       bool checked_memory)
    : call_(call),
      prepared_(prepared),
      staging_(std::move(staging)),
      lane_(lane),
      guard_bytes_(checked_memory && !lane.is_captured ? kGuardBytes : 0),
      workspace_(pool, lane, staging_offset() + staging_.copied_bytes),
      addresses_{&constants, workspace_->arena() + guard_bytes_, workspace_->ticket_counter(),
                 placed_addresses(call.inputs, staging_.inputs),
                 placed_addresses(call.outputs, staging_.outputs)} {}

std::int64_t Invocation::staging_offset() const {
  return round_up(prepared_.plan.memory.arena_bytes + 2 * guard_bytes_, kStagingAlignment);
}

std::vector<CUdeviceptr> Invocation::placed_addresses(std::span<const Tensor> tensors,
                                                      const std::vector<Placement>& placements) {
  const CUdeviceptr staging_area = workspace_->arena() + staging_offset();
  std::vector<CUdeviceptr> addresses(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto [route, offset] = placements[i];
    const CUdeviceptr area = route == Route::kPinned ? workspace_->pinned_mirror() : staging_area;
    addresses[i] = route == Route::kDirect ? address_of(tensors[i].data()) : area + offset;
  }
  return addresses;
}

void Invocation::run() {
  if (waits()) {
    addresses_.alarm = &workspace_->pinned().alarm;
    *addresses_.alarm = nullptr;
  }
  if (guard_bytes_ > 0) poison_workspace();
  send_inputs();
  enqueue_plan();
  receive_outputs();
  if (guard_bytes_ > 0) check_guards();
}

void Invocation::send_inputs() {
  for (std::size_t i = 0; i < call_.inputs.size(); ++i) {
    const Tensor& input = call_.inputs[i];
    const Placement& placement = staging_.inputs[i];
    if (placement.route == Route::kPinned) {
      std::memcpy(pinned_tensors() + placement.offset, input.data(), input.size_bytes());
    } else if (placement.route == Route::kCopied) {
      enqueue_copy(address_of(input.data()), addresses_.inputs[i], input.size_bytes(),
                   lane_.stream);
    }
  }
}

void Invocation::enqueue_plan() {
  const Routine& routine = prepared_.routine;
  GraphCache& graphs = workspace_->graphs();
  const std::int64_t inputs_end = staging_.pinned_inputs_end;
  const std::int64_t outputs_end = staging_.pinned_outputs_end;
  if (outputs_end == 0) {
    routine.enqueue({addresses_, lane_.stream, lane_.is_captured ? nullptr : &graphs});
    return;
  }

  const CUdeviceptr pinned = address_of(pinned_tensors());
  const CUdeviceptr mirror = workspace_->pinned_mirror();
  const auto enqueue_with_transfers = [&](CUstream stream, GraphCache* segment_graphs) {
    enqueue_copy(pinned, mirror, inputs_end, stream);
    routine.enqueue({addresses_, stream, segment_graphs});
    enqueue_copy(mirror + inputs_end, pinned + inputs_end, outputs_end - inputs_end, stream);
  };
  if (routine.waits_on_host()) {
    enqueue_with_transfers(lane_.stream, &graphs);
  } else {
    graphs.launch(GraphCache::key({prepared_.id, inputs_end, outputs_end}, addresses_),
                  lane_.stream, [&](CUstream stream) { enqueue_with_transfers(stream, nullptr); });
  }
}

void Invocation::receive_outputs() {
  for (std::size_t i = 0; i < call_.outputs.size(); ++i) {
    if (staging_.outputs[i].route != Route::kCopied) continue;
    const Tensor& output = call_.outputs[i];
    enqueue_copy(addresses_.outputs[i], address_of(output.data()), output.size_bytes(),
                 lane_.stream);
  }
  if (!waits()) return;
  workspace_->finish();
  if (const Node* node = *addresses_.alarm) {
    invalid("node '", node->name(), "': an index is out of range");
  }
  for (std::size_t i = 0; i < call_.outputs.size(); ++i) {
    if (staging_.outputs[i].route != Route::kPinned) continue;
    const Tensor& output = call_.outputs[i];
    std::memcpy(output.data(), pinned_tensors() + staging_.outputs[i].offset, output.size_bytes());
  }
}

void Invocation::poison_workspace() {
  const std::int64_t arena_bytes = prepared_.plan.memory.arena_bytes;
  enqueue_fill(workspace_->arena(), kNanInEveryType, staging_offset() + staging_.copied_bytes,
               lane_.stream);
  enqueue_fill(workspace_->pinned_mirror(), kNanInEveryType, staging_.pinned_outputs_end,
               lane_.stream);
  enqueue_fill(workspace_->arena(), kGuardValue, guard_bytes_, lane_.stream);
  enqueue_fill(addresses_.arena + arena_bytes, kGuardValue, guard_bytes_, lane_.stream);
}

void Invocation::check_guards() {
  std::vector<std::uint8_t> guard(guard_bytes_);
  for (const CUdeviceptr at :
       {workspace_->arena(), addresses_.arena + prepared_.plan.memory.arena_bytes}) {
    enqueue_copy(at, address_of(guard.data()), guard_bytes_, lane_.stream);
    workspace_->finish();
    if (std::ranges::count(guard, kGuardValue) != guard_bytes_) {
      internal_error("a step wrote ", at < addresses_.arena ? "before" : "past", " the arena");
    }
  }
}

}  // namespace fuseline::cuda
