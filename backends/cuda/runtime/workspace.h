// The memory of calls in flight.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

#include "backends/cuda/runtime/arena.h"
#include "backends/cuda/runtime/graph_cache.h"
#include "backends/cuda/runtime/staging.h"

namespace fuseline::cuda {

// A sequence of work that CUDA runs in order: a stream, or a stream's part in a caller's capture.
struct Lane {
  CUstream stream = nullptr;
  std::uint64_t id = 0;  // Of the stream, or of the capture. Handles are reused; these are not.
  bool is_captured = false;

  static Lane of(CUstream stream);
  bool operator==(const Lane&) const = default;
};

// Page-locked host memory, which the GPU reaches at the same address.
struct PinnedMemory {
  std::array<std::byte, kPinnedBytes> tensors;
  const Node* alarm;
};

// What one call has to itself. Graphs belong here because they hold the arena's addresses.
class Workspace {
 public:
  explicit Workspace(std::int64_t capacity) : arena_(capacity) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  // Waits for its last call.
  ~Workspace();

  [[nodiscard]] CUdeviceptr ticket_counter() const { return arena_.base(); }
  [[nodiscard]] CUdeviceptr arena() const { return arena_.base() + kHeadBytes; }
  // Where the device keeps the tensors of `pinned`.
  [[nodiscard]] CUdeviceptr pinned_mirror() const { return arena_.base() + kCounterBytes; }
  GraphCache& graphs() { return graphs_; }
  PinnedMemory& pinned();

  // Waits for the call that holds the workspace.
  void finish();

 private:
  friend class WorkspacePool;

  static constexpr std::int64_t kCounterBytes = 4096;  // Keeps what follows it aligned.
  static constexpr std::int64_t kHeadBytes = kCounterBytes + kPinnedBytes;

  [[nodiscard]] bool is_idle() const;

  Arena arena_;
  GraphCache graphs_;
  std::shared_ptr<PinnedMemory> pinned_;
  Lane lane_;  // Of the last call.
  bool is_finished_ = true;
  bool is_counter_cleared_ = false;
  Owned<CUevent> last_call_ = create_event(CU_EVENT_DISABLE_TIMING);  // Unless it is finished.
};

// A workspace is reused by the next call in its lane, or by any call once its work is complete. One
// that a caller's capture has used is kept for that graph as long as the pool lives. Thread-safe.
class WorkspacePool {
 public:
  // A workspace, held while one call enqueues its work.
  class Lease {
   public:
    Lease(WorkspacePool& pool, const Lane& lane, std::int64_t bytes);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() { pool_.give_back(held_); }

    Workspace* operator->() { return &held_.front(); }

   private:
    WorkspacePool& pool_;
    std::list<Workspace> held_;
  };

 private:
  using Workspaces = std::list<Workspace>;

  // Throws kResourceExhausted.
  Workspaces take(const Lane& lane, std::int64_t bytes);
  Workspaces take_reusable(const Lane& lane, std::int64_t bytes);
  void give_back(Workspaces& held);
  void free_unpinned();

  std::mutex mutex_;
  Workspaces returned_;  // Most recent first.
};

}  // namespace fuseline::cuda
