#include "backends/cuda/runtime/routine.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <atomic>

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

Command in_nvtx_range(const Node* node, Command command) {
  std::string label = node != nullptr ? absl::StrCat(node->op().name(), " ", node->name()) : "copy";
  return [label = std::move(label), command = std::move(command)](const Queue& queue) {
    const NvtxRange range(label.c_str());
    command(queue);
  };
}

template <class T>
T read_from_device(const Location& location, const Queue& queue) {
  T value = {};
  enqueue_copy(queue.addresses.of(location), address_of(&value), sizeof(T), queue.stream);
  wait_for(queue.stream);
  return value;
}

bool read_condition(const Location& location, const Queue& queue) {
  return read_from_device<std::uint8_t>(location, queue) != 0;
}

void run_host_loop(const HostLoop& loop, const Routine& body, const Queue& queue) {
  const Addresses& at = queue.addresses;
  const auto limit = read_from_device<std::int64_t>(loop.limit, queue);
  bool go = read_condition(loop.go, queue);
  for (std::int64_t trip = 0; go && trip < limit; ++trip) {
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
    const bool waits = is_any_of<HostBranch, HostLoop>(step.action);
    if (segments_.empty() || waits != segments_.back().waits_on_host) {
      segments_.push_back({.waits_on_host = waits});
    }
    Segment& segment = segments_.back();
    const Preparation preparation = {modules, follows_kernel};
    segment.commands.push_back(in_nvtx_range(
        step.node,
        std::visit([&](const auto& action) { return prepare(action, preparation); }, step.action)));
    const bool is_one_kernel = segment.commands.size() == 1 && is_any_of<KernelLaunch>(step.action);
    segment.gains_from_graph = !waits && !is_one_kernel;
    follows_kernel = is_any_of<KernelLaunch, MatrixProduct>(step.action);
  }
}

bool Routine::waits_on_host() const {
  return std::ranges::any_of(segments_, &Segment::waits_on_host);
}

void Routine::enqueue(const Queue& queue) const {
  for (const Segment& segment : segments_) {
    if (queue.graphs == nullptr || !segment.gains_from_graph) {
      for (const Command& command : segment.commands) command(queue);
      continue;
    }
    queue.graphs->launch(GraphCache::key({segment.id}, queue.addresses), queue.stream,
                         [&](CUstream stream) {
                           const Queue inner = {queue.addresses, stream};
                           for (const Command& command : segment.commands) command(inner);
                         });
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
