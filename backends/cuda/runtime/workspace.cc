#include "backends/cuda/runtime/workspace.h"

#include <algorithm>
#include <utility>

namespace fuseline::cuda {
namespace {

// A large workspace reserves addresses for the whole device. A process has room for only about a
// thousand of those, so small calls make do with less.
constexpr std::int64_t kSmallArenaCapacity = std::int64_t{64} << 20;

}  // namespace

Lane Lane::of(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t capture = 0;
#if CUDA_VERSION >= 13000
  const CUresult result = driver().cuStreamGetCaptureInfo(stream, &status, &capture, nullptr,
                                                          nullptr, nullptr, nullptr);
#else
  const CUresult result =
      driver().cuStreamGetCaptureInfo(stream, &status, &capture, nullptr, nullptr, nullptr);
#endif
  check(result, "examining the stream");
  if (status != CU_STREAM_CAPTURE_STATUS_NONE) return {stream, capture, true};
  unsigned long long id = 0;  // NOLINT(google-runtime-int): the driver's type.
  check(driver().cuStreamGetId(stream, &id), "examining the stream");
  return {stream, id, false};
}

Workspace::~Workspace() {
  const GpuScope scope;
  driver().cuEventSynchronize(last_call_.get());
}

PinnedMemory& Workspace::pinned() {
  if (pinned_ == nullptr) {
    void* memory = nullptr;
    check(driver().cuMemHostAlloc(&memory, sizeof(PinnedMemory), 0),
          "allocating page-locked memory");
    pinned_ = std::shared_ptr<PinnedMemory>(new (memory) PinnedMemory, [](void* pinned) {
      const GpuScope scope;
      driver().cuMemFreeHost(pinned);
    });
    // Outputs come back in one copy, with the gaps between them, which nothing else writes.
    enqueue_fill(pinned_mirror(), 0, kPinnedBytes, lane_.stream);
  }
  return *pinned_;
}

void Workspace::finish() {
  wait_for(lane_.stream);
  is_finished_ = true;
}

bool Workspace::is_idle() const {
  return !lane_.is_captured &&
         (is_finished_ || driver().cuEventQuery(last_call_.get()) == CUDA_SUCCESS);
}

WorkspacePool::Lease::Lease(WorkspacePool& pool, const Lane& lane, std::int64_t bytes)
    : pool_(pool), held_(pool.take(lane, Workspace::kHeadBytes + bytes)) {}

WorkspacePool::Workspaces WorkspacePool::take(const Lane& lane, std::int64_t bytes) {
  Workspaces held = take_reusable(lane, bytes);
  if (held.empty()) {
    held.emplace_back(bytes <= kSmallArenaCapacity ? kSmallArenaCapacity : gpu().memory_bytes);
  }
  Workspace& workspace = held.front();
  if (!workspace.arena_.grow_to(bytes)) {
    if (!lane.is_captured) free_unpinned();
    if (!workspace.arena_.grow_to(bytes)) {
      std::size_t free = 0;
      std::size_t total = 0;
      driver().cuMemGetInfo(&free, &total);
      const std::scoped_lock lock(mutex_);
      returned_.splice(returned_.end(), held);
      exhausted("the call needs ", bytes, " bytes of workspace, and the GPU has ", free, " free");
    }
  }
  if (!std::exchange(workspace.is_counter_cleared_, true)) {
    enqueue_fill(workspace.ticket_counter(), 0, sizeof(unsigned), lane.stream);
  }
  workspace.lane_ = lane;
  workspace.is_finished_ = false;
  return held;
}

WorkspacePool::Workspaces WorkspacePool::take_reusable(const Lane& lane, std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto first_where = [&](auto is_free) {
    return std::ranges::find_if(returned_, [&](const Workspace& workspace) {
      return workspace.arena_.capacity() >= bytes && is_free(workspace);
    });
  };
  auto found = first_where([&](const Workspace& workspace) { return workspace.lane_ == lane; });
  if (found == returned_.end()) found = first_where(std::mem_fn(&Workspace::is_idle));
  Workspaces held;
  if (found != returned_.end()) held.splice(held.begin(), returned_, found);
  return held;
}

void WorkspacePool::give_back(Workspaces& held) {
  const Workspace& workspace = held.front();
  if (!workspace.is_finished_ && !workspace.lane_.is_captured) {
    driver().cuEventRecord(workspace.last_call_.get(), workspace.lane_.stream);
  }
  const std::scoped_lock lock(mutex_);
  returned_.splice(returned_.begin(), held);
}

void WorkspacePool::free_unpinned() {
  const std::scoped_lock lock(mutex_);
  returned_.remove_if([](const Workspace& workspace) { return !workspace.lane_.is_captured; });
}

}  // namespace fuseline::cuda
