#include "backends/cuda/execution/invocation.h"

#include <algorithm>
#include <cstring>

#include "backends/cuda/backend.h"
#include "backends/cuda/plan/queries.h"

namespace fuseline::cuda {
namespace {

constexpr std::int64_t kGuardBytes = 4096;
constexpr std::uint8_t kGuardValue = 0xA5;
constexpr std::uint8_t kNanInEveryType = 0xFF;

}  // namespace

PreparedPlan::PreparedPlan(Plan from, const Modules& modules)
    : plan(std::move(from)),
      routine(plan.steps, modules),
      may_raise_alarm(takes<Alarm>(plan.steps)),
      takes_tickets(takes<TicketCounter>(plan.steps)) {}

Invocation::Invocation(const Call& call, const PreparedPlan& prepared, Staging staging,
                       const Lane& lane, CallResources& resources)
    : call_(call),
      prepared_(prepared),
      staging_(std::move(staging)),
      lane_(lane),
      resources_(resources),
      guard_bytes_(resources.options.checked_memory && !lane.is_captured() ? kGuardBytes : 0),
      addresses_{&resources.constants, resources.options.deferred_error.get()} {
  take_memory();
  addresses_.error_word = error_word();
  if (prepared.routine.waits_on_host()) addresses_.host_word = &workspace().pinned().host_word;
  addresses_.arena = memory_ + guard_bytes_;
  addresses_.inputs = placed_addresses(call.inputs, staging_.inputs);
  addresses_.outputs = placed_addresses(call.outputs, staging_.outputs);
}

std::int64_t Invocation::staging_offset() const {
  return round_up(prepared_.plan.memory.arena_bytes + 2 * guard_bytes_, kStagingAlignment);
}

std::int64_t Invocation::memory_bytes() const { return staging_offset() + staging_.copied_bytes; }

// Beside the caller's memory, a call takes only the head of a workspace, whose signals need no
// clearing. A capture would hold even that for good, so it clears signals of its own.
void Invocation::take_memory() {
  const std::int64_t bytes = memory_bytes();
  if (call_.allocate && lane_.is_captured()) {
    memory_ = address_of(call_.allocate(bytes + kSignalBytes));
    addresses_.signals = memory_ + bytes;
    if (prepared_.may_raise_alarm || prepared_.takes_tickets) {
      enqueue_fill(addresses_.signals, 0, kSignalBytes, lane_.stream);
    }
    return;
  }
  const bool borrows = call_.allocate && bytes > 0;
  lease_.emplace(resources_.user, lane_, borrows ? 0 : bytes);
  memory_ = borrows ? address_of(call_.allocate(bytes)) : workspace().arena();
  addresses_.signals = workspace().signals();
}

DeferredError::Word* Invocation::error_word() {
  if (!prepared_.may_raise_alarm) return nullptr;
  if (!waits()) {
    return addresses_.deferred_error->word(
        [](std::int64_t bytes) { return allocate_page_locked(bytes, gpu().device); });
  }
  workspace().pinned().error_word = nullptr;
  return &workspace().pinned().error_word;
}

std::vector<CUdeviceptr> Invocation::placed_addresses(std::span<const Tensor> tensors,
                                                      const std::vector<Placement>& placements) {
  const CUdeviceptr staging_area = memory_ + staging_offset();
  std::vector<CUdeviceptr> addresses(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto [route, offset] = placements[i];
    const CUdeviceptr area = route == Route::kPinned ? workspace().pinned_mirror() : staging_area;
    addresses[i] = route == Route::kDirect ? address_of(tensors[i].data()) : area + offset;
  }
  return addresses;
}

void Invocation::run() {
  if (guard_bytes_ > 0) poison_workspace();
  try {
    send_inputs();
    enqueue_plan();
    receive_outputs();
  } catch (...) {
    if (lease_) workspace().abandon(call_);
    throw;
  }
  if (guard_bytes_ > 0) check_guards();
}

void Invocation::send_inputs() {
  // A copy from pageable memory blocks until the stream is idle.
  if (staging_.uses_host && staging_.copied_bytes > 0) poll_interrupt_while_busy(lane_.stream);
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
  const bool is_direct = lane_.is_captured() || call_.observer != nullptr;
  const Queue queue = {addresses_, lane_.stream, is_direct ? nullptr : &resources_.graphs,
                       call_.observer};
  const std::int64_t inputs_end = staging_.pinned_inputs_end;
  const std::int64_t outputs_end = staging_.pinned_outputs_end;
  if (outputs_end == 0) {
    routine.enqueue(queue);
    return;
  }

  const CUdeviceptr pinned = address_of(pinned_tensors());
  const CUdeviceptr mirror = workspace().pinned_mirror();
  const auto enqueue_with_transfers = [&](const Queue& into) {
    enqueue_copy(pinned, mirror, inputs_end, into.stream);
    routine.enqueue(into);
    enqueue_copy(mirror + inputs_end, pinned + inputs_end, outputs_end - inputs_end, into.stream);
  };
  if (is_direct || !routine.is_recordable()) {
    enqueue_with_transfers(queue);
    return;
  }
  GraphKey key({prepared_.id, inputs_end, outputs_end}, addresses_);
  key.add(pinned);
  for (const CUdeviceptr address : addresses_.inputs) key.add(address);
  for (const CUdeviceptr address : addresses_.outputs) key.add(address);
  queue.replay(key, std::ssize(prepared_.plan.steps) + 2, enqueue_with_transfers);
}

void Invocation::receive_outputs() {
  // Ahead of the copies, so that an interrupted call never writes to the caller's host memory.
  if (waits()) poll_interrupt_while_busy(lane_.stream);
  for (std::size_t i = 0; i < call_.outputs.size(); ++i) {
    if (staging_.outputs[i].route != Route::kCopied) continue;
    const Tensor& output = call_.outputs[i];
    enqueue_copy(addresses_.outputs[i], address_of(output.data()), output.size_bytes(),
                 lane_.stream);
  }
  if (!waits()) return;
  workspace().finish();
  if (prepared_.may_raise_alarm) {
    if (const char* message = *addresses_.error_word) invalid(message);
  }
  addresses_.deferred_error->report();
  for (std::size_t i = 0; i < call_.outputs.size(); ++i) {
    if (staging_.outputs[i].route != Route::kPinned) continue;
    const Tensor& output = call_.outputs[i];
    std::memcpy(output.data(), pinned_tensors() + staging_.outputs[i].offset, output.size_bytes());
  }
}

void Invocation::poison_workspace() {
  const std::int64_t arena_bytes = prepared_.plan.memory.arena_bytes;
  enqueue_fill(memory_, kNanInEveryType, memory_bytes(), lane_.stream);
  enqueue_fill(workspace().pinned_mirror(), kNanInEveryType, staging_.pinned_outputs_end,
               lane_.stream);
  enqueue_fill(memory_, kGuardValue, guard_bytes_, lane_.stream);
  enqueue_fill(addresses_.arena + arena_bytes, kGuardValue, guard_bytes_, lane_.stream);
}

void Invocation::check_guards() {
  std::vector<std::uint8_t> guard(guard_bytes_);
  for (const CUdeviceptr at : {memory_, addresses_.arena + prepared_.plan.memory.arena_bytes}) {
    enqueue_copy(at, address_of(guard.data()), guard_bytes_, lane_.stream);
    workspace().finish();
    if (std::ranges::count(guard, kGuardValue) != guard_bytes_) {
      internal_error("a step wrote ", at < addresses_.arena ? "before" : "past", " the arena");
    }
  }
}

}  // namespace fuseline::cuda
