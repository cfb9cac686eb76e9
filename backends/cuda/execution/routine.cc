#include "backends/cuda/execution/routine.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "backends/cuda/plan/queries.h"
#include "graph/interrupt.h"

namespace fuseline::cuda {
namespace {

template <class... Kinds>
bool is_any_of(const Action& action) {
  return (std::holds_alternative<Kinds>(action) || ...);
}

// A span on a profiler's timeline. Without a profiler it costs a branch.
class NvtxRange {
 public:
  explicit NvtxRange(const char* label) { nvtxRangePushA(label); }
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange() { nvtxRangePop(); }
};

// A graph's launch costs about as much as two kernels', and neither overlaps its neighbours'
// starts.
constexpr std::size_t kLeastStepsOfWholeGraph = 2;
constexpr std::size_t kLeastStepsOfPartialGraph = 4;

// Adds the start of each input and output that the action touches, if it is absent.
void add_buffers_of(const Action& action, Locations& buffers) {
  for_each_location(action, [&](const Location& location) {
    if (location.space != Space::kInput && location.space != Space::kOutput) return;
    const Location start = {location.space, location.index};
    if (std::ranges::find(buffers, start) == buffers.end()) buffers.push_back(start);
  });
}

template <class T>
T read_from_device(CUdeviceptr address, const Queue& queue) {
  enqueue_copy(address, address_of(queue.addresses.host_word), sizeof(T), queue.stream);
  poll_interrupt_while_busy(queue.stream);
  wait_for(queue.stream);
  T value = {};
  std::memcpy(&value, queue.addresses.host_word, sizeof(T));
  return value;
}

bool read_condition(const Location& location, const Queue& queue) {
  return read_from_device<std::uint8_t>(queue.addresses.of(location), queue) != 0;
}

void run_host_loop(const HostLoop& loop, const Routine& body, const Queue& queue) {
  constexpr std::int64_t kTripsBetweenChecks = 256;
  const Addresses& at = queue.addresses;
  const auto limit = read_from_device<std::int64_t>(at.of(loop.limit), queue);
  bool go = read_condition(loop.go, queue);
  for (std::int64_t trip = 0; go && trip < limit; ++trip) {
    poll_interrupt();
    if (!loop.rows.empty() && trip >= loop.row_count) {
      internal_error("a Loop runs longer than its rows allow");
    }
    // The driver has read pageable memory by the time that it returns.
    enqueue_copy(address_of(&trip), at.of(loop.trip), sizeof(trip), queue.stream);
    body.enqueue(queue);
    for (const MemoryCopy& row : loop.rows) {
      enqueue_copy(at.of(row.from), at.of(row.to + trip * row.bytes), row.bytes, queue.stream);
    }
    if (loop.body_may_stop) go = read_condition(loop.go, queue);
    // What follows from bad data is meaningless, and might never end the loop.
    if (trip % kTripsBetweenChecks == kTripsBetweenChecks - 1 &&
        read_from_device<std::uint64_t>(at.alarm_flag(), queue) != 0) {
      return;
    }
  }
}

}  // namespace

std::int64_t new_work_id() {
  static std::atomic<std::int64_t> next = 0;
  return next++;
}

Routine::Routine(std::span<const Step> steps, const Modules& modules) {
  bool follows_kernel = false;
  for (const Step& step : steps) {
    // cuDNN may draw streams of the primary context into a capture.
    const bool is_recordable = is_any_of<KernelLaunch, Matmul, MemoryFill, MemoryCopy>(step.action);
    if (segments_.empty() || is_recordable != segments_.back().is_recordable) {
      segments_.push_back({.is_recordable = is_recordable});
    }
    const Node* node = step.node;
    const Preparation preparation = {modules, follows_kernel};
    segments_.back().tasks.push_back(
        {node, node != nullptr ? absl::StrCat(node->op().name(), " ", node->name()) : "outputs",
         std::visit([&](const auto& action) { return prepare(action, preparation); },
                    step.action)});
    if (is_recordable) add_buffers_of(step.action, segments_.back().buffers);
    waits_on_host_ |= is_any_of<HostBranch, HostLoop>(step.action);
    follows_kernel = is_any_of<KernelLaunch, Matmul>(step.action);
  }
}

bool Routine::is_recordable() const {
  return std::ranges::all_of(segments_, &Segment::is_recordable);
}

void Routine::enqueue(const Queue& queue) const {
  const std::size_t least =
      segments_.size() == 1 ? kLeastStepsOfWholeGraph : kLeastStepsOfPartialGraph;
  for (const Segment& segment : segments_) {
    if (queue.graphs == nullptr || !segment.is_recordable || segment.tasks.size() < least) {
      segment.enqueue(queue);
      continue;
    }
    GraphKey key({segment.id}, queue.addresses);
    for (const Location& buffer : segment.buffers) key.add(queue.addresses.of(buffer));
    queue.replay(key, std::ssize(segment.tasks),
                 [&](const Queue& inner) { segment.enqueue(inner); });
  }
}

void Routine::Segment::enqueue(const Queue& queue) const {
  Queue unobserved = queue;  // A branch or a loop is one step.
  unobserved.observer = nullptr;
  for (const Task& task : tasks) {
    if (!queue.builds_graph) poll_interrupt();  // A graph is built under a lock.
    const NvtxRange range(task.label.c_str());
    if (queue.observer != nullptr) queue.observer->begin(task.node);
    const absl::Cleanup end = [&] {
      if (queue.observer != nullptr) queue.observer->end();
    };
    task.command(unobserved);
  }
}

Command prepare(const HostBranch& branch, const Preparation& preparation) {
  return [&branch, if_true = Routine(branch.if_true, preparation.modules),
          if_false = Routine(branch.if_false, preparation.modules)](const Queue& queue) {
    (read_condition(branch.condition, queue) ? if_true : if_false).enqueue(queue);
  };
}

Command prepare(const HostLoop& loop, const Preparation& preparation) {
  return [&loop, body = Routine(loop.body, preparation.modules)](const Queue& queue) {
    run_host_loop(loop, body, queue);
  };
}

}  // namespace fuseline::cuda
