// The memory of calls in flight, which all executables of the process share.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "backends/cuda/execution/arena.h"
#include "backends/cuda/execution/lane.h"
#include "backends/cuda/execution/staging.h"

namespace fuseline::cuda {

// Page-locked host memory, which the GPU reaches at the same address.
struct PinnedMemory {
  std::array<std::byte, kPinnedBytes> tensors;
  DeferredError::Word error_word;  // Of a call that waits.
  std::uint64_t host_word;
};

// An executable's standing with the pool. As it ends it waits for the executable's calls, and frees
// the workspaces that took their size from them.
class WorkspaceUser {
 public:
  WorkspaceUser() = default;
  WorkspaceUser(const WorkspaceUser&) = delete;
  WorkspaceUser& operator=(const WorkspaceUser&) = delete;
  ~WorkspaceUser();
};

// What one call has to itself.
class Workspace {
 public:
  explicit Workspace(std::int64_t capacity) : arena_(capacity) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() { wait_for_last_call(); }

  [[nodiscard]] CUdeviceptr signals() const { return arena_.base(); }
  [[nodiscard]] CUdeviceptr arena() const { return arena_.base() + kHeadBytes; }
  // Where the device keeps the tensors of `pinned`.
  [[nodiscard]] CUdeviceptr pinned_mirror() const { return arena_.base() + kSignalPageBytes; }
  PinnedMemory& pinned();

  // Waits for the call that holds the workspace.
  void finish();
  // For a call that ends early. Until its work is done the tensors stay alive, and no other call
  // gets the workspace, since the GPU may yet write to `pinned`.
  void abandon(const Call& call);

 private:
  friend class WorkspacePool;

  static constexpr std::int64_t kSignalPageBytes = 4096;  // Keeps what follows it aligned.
  static constexpr std::int64_t kHeadBytes = kSignalPageBytes + kPinnedBytes;

  [[nodiscard]] bool is_idle() const;
  void wait_for_last_call() const;
  void enter(const Lane& lane);
  void leave();

  const CUdevice device_ = gpu().device;
  Arena arena_;
  std::shared_ptr<void> pinned_;
  Lane lane_;                         // Of the last call.
  std::weak_ptr<void> caller_graph_;  // That holds its addresses.
  std::vector<Tensor> abandoned_;
  bool is_finished_ = true;
  bool are_signals_clear_ = false;
  Owned<CUevent> last_call_ = create_event(CU_EVENT_DISABLE_TIMING);  // Unless it is finished.

  // The pool's mutex guards these.
  bool is_held_ = false;
  const WorkspaceUser* owner_ = nullptr;  // The last to have made it grow.
  absl::flat_hash_set<const WorkspaceUser*> users_;
};

// A workspace, held while one call enqueues its work. It is reused by the next call in the lane, or
// by any call once its work is complete. One that a caller has captured is kept for that graph.
class WorkspaceLease {
 public:
  // Throws kResourceExhausted.
  WorkspaceLease(const WorkspaceUser& user, const Lane& lane, std::int64_t bytes);
  WorkspaceLease(const WorkspaceLease&) = delete;
  WorkspaceLease& operator=(const WorkspaceLease&) = delete;
  ~WorkspaceLease();

  Workspace& operator*() const { return *workspace_; }

 private:
  std::shared_ptr<Workspace> workspace_;
};

// The device memory that all workspaces have now.
std::int64_t workspace_bytes_in_process();

}  // namespace fuseline::cuda
