#include "backends/cuda/execution/workspace.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "backends/cuda/backend.h"
#include "backends/cuda/execution/addresses.h"
#include "backends/cuda/execution/callers_graphs.h"
#include "backends/executable.h"

namespace fuseline::cuda {

PinnedMemory& Workspace::pinned() {
  if (pinned_ == nullptr) {
    pinned_ = allocate_page_locked(sizeof(PinnedMemory), device_);
    new (pinned_.get()) PinnedMemory;
    // Outputs come back in one copy, with the gaps between them, which nothing else writes.
    enqueue_fill(pinned_mirror(), 0, kPinnedBytes, lane_.stream);
  }
  return *static_cast<PinnedMemory*>(pinned_.get());
}

void Workspace::finish() {
  wait_for(lane_.stream);
  is_finished_ = true;
}

void Workspace::abandon(const Call& call) {
  are_signals_clear_ = false;
  if (is_finished_ || lane_.is_captured()) return;
  abandoned_.assign(call.inputs.begin(), call.inputs.end());
  abandoned_.insert(abandoned_.end(), call.outputs.begin(), call.outputs.end());
}

bool Workspace::is_idle() const {
  return caller_graph_.expired() &&
         (is_finished_ || driver().cuEventQuery(last_call_.get()) == CUDA_SUCCESS);
}

void Workspace::wait_for_last_call() const {
  last_call_.get_deleter()(driver().cuEventSynchronize, last_call_.get());
}

void Workspace::enter(const Lane& lane) {
  abandoned_.clear();
  if (lane != lane_) {
    if (lane_.is_captured()) are_signals_clear_ = false;  // That graph may never have run.
    if (lane.is_captured()) caller_graph_ = life_of_graph(lane);
    lane_ = lane;
  }
  is_finished_ = false;
  if (!are_signals_clear_) enqueue_fill(signals(), 0, kSignalBytes, lane.stream);
  are_signals_clear_ = true;
}

void Workspace::leave() {
  if (!is_finished_ && !lane_.is_captured()) driver().cuEventRecord(last_call_.get(), lane_.stream);
}

// Thread-safe. A workspace is destroyed outside the lock, since that waits for its work.
class WorkspacePool {
 public:
  static WorkspacePool& of_process() {
    static auto* const pool = new WorkspacePool;  // Static sessions may outlive it.
    return *pool;
  }

  std::shared_ptr<Workspace> take(const WorkspaceUser& user, const Lane& lane, std::int64_t bytes) {
    bytes += Workspace::kHeadBytes;
    std::shared_ptr<Workspace> workspace = take_reusable(user, lane, bytes);
    if (workspace == nullptr) {
      // Where a workspace cannot grow, a larger one takes its place.
      if (!gpu().has_virtual_memory && !lane.is_captured()) drop_unused();
      workspace = take_new(user, bytes);
    }
    try {
      if (bytes > workspace->arena_.mapped()) grow(*workspace, user, lane, bytes);
      workspace->enter(lane);
    } catch (...) {
      let_go(*workspace);
      throw;
    }
    return workspace;
  }

  void give_back(Workspace& workspace) {
    workspace.leave();
    let_go(workspace);
  }

  void forget(const WorkspaceUser& user) {
    Workspaces used;
    {
      const std::scoped_lock lock(mutex_);
      std::ranges::copy_if(all_, std::back_inserter(used), [&](const auto& workspace) {
        return workspace->users_.erase(&user) > 0;
      });
    }
    for (const auto& workspace : used) workspace->wait_for_last_call();
    drop([&](const Workspace& workspace) { return workspace.owner_ == &user; });
  }

  std::int64_t mapped_bytes() {
    const std::scoped_lock lock(mutex_);
    std::int64_t bytes = 0;
    for (const auto& workspace : all_) bytes += workspace->arena_.mapped();
    return bytes;
  }

 private:
  using Workspaces = std::vector<std::shared_ptr<Workspace>>;

  // A large workspace reserves addresses for the whole device. A process has room for only about a
  // thousand of those, so small calls make do with less.
  static constexpr std::int64_t kSmallCapacity = std::int64_t{64} << 20;

  std::shared_ptr<Workspace> take_reusable(const WorkspaceUser& user, const Lane& lane,
                                           std::int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto first_where = [&](auto is_free) {
      return std::ranges::find_if(all_, [&](const std::shared_ptr<Workspace>& workspace) {
        return !workspace->is_held_ && workspace->device_ == gpu().device &&
               workspace->arena_.capacity() >= bytes && is_free(*workspace);
      });
    };
    auto found = first_where([&](const Workspace& workspace) {
      return workspace.lane_ == lane && workspace.abandoned_.empty();
    });
    if (found == all_.end()) {
      // A caller's graph must not depend on an executable that is no part of it.
      found = first_where([&](const Workspace& workspace) {
        return (!lane.is_captured() || workspace.owner_ == &user) && workspace.is_idle();
      });
    }
    if (found == all_.end()) return nullptr;
    std::rotate(all_.begin(), found, found + 1);
    all_.front()->is_held_ = true;
    all_.front()->users_.insert(&user);
    return all_.front();
  }

  std::shared_ptr<Workspace> take_new(const WorkspaceUser& user, std::int64_t bytes) {
    auto workspace =
        std::make_shared<Workspace>(bytes <= kSmallCapacity ? kSmallCapacity : gpu().memory_bytes);
    workspace->is_held_ = true;
    workspace->owner_ = &user;
    workspace->users_.insert(&user);
    const std::scoped_lock lock(mutex_);
    return *all_.insert(all_.begin(), workspace);
  }

  void grow(Workspace& workspace, const WorkspaceUser& user, const Lane& lane, std::int64_t bytes) {
    if (!workspace.arena_.grow_to(bytes) && !lane.is_captured()) drop_unused();
    if (!workspace.arena_.grow_to(bytes)) {
      std::size_t free = 0;
      std::size_t total = 0;
      driver().cuMemGetInfo(&free, &total);
      throw NoWorkspace(absl::StrCat("the call needs ", bytes,
                                     " bytes of workspace, and the GPU has ", free, " free"));
    }
    const std::scoped_lock lock(mutex_);
    workspace.owner_ = &user;
  }

  void drop_unused() {
    drop([](const Workspace& other) {
      return other.device_ == gpu().device && !other.is_held_ && other.caller_graph_.expired();
    });
  }

  void let_go(Workspace& workspace) {
    const std::scoped_lock lock(mutex_);
    workspace.is_held_ = false;
  }

  template <class Predicate>
  void drop(Predicate is_unwanted) {
    Workspaces dropped;
    const std::scoped_lock lock(mutex_);
    const auto rest = std::ranges::stable_partition(
        all_, [&](const auto& workspace) { return !is_unwanted(*workspace); });
    std::ranges::move(rest, std::back_inserter(dropped));
    all_.erase(rest.begin(), rest.end());
  }

  std::mutex mutex_;
  Workspaces all_;  // The most recently taken first.
};

WorkspaceUser::~WorkspaceUser() {
  if (!is_gpu_lost_to_fork()) WorkspacePool::of_process().forget(*this);
}

WorkspaceLease::WorkspaceLease(const WorkspaceUser& user, const Lane& lane, std::int64_t bytes)
    : workspace_(WorkspacePool::of_process().take(user, lane, bytes)) {}

WorkspaceLease::~WorkspaceLease() { WorkspacePool::of_process().give_back(*workspace_); }

std::int64_t workspace_bytes_in_process() { return WorkspacePool::of_process().mapped_bytes(); }

}  // namespace fuseline::cuda
