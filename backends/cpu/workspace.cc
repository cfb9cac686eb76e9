#include "backends/cpu/workspace.h"

#include <sys/mman.h>

#include <algorithm>

#include "backends/cpu/threads/host_limits.h"
#include "graph/error.h"

namespace fuseline::cpu {
namespace {

std::byte* map_pages(std::int64_t bytes) {
  // Linux grants memory that it does not have, and ends the process when it is used.
  constexpr std::int64_t kWorthChecking = 32 << 20;
  void* data = MAP_FAILED;
  if (bytes < kWorthChecking || bytes <= memory_headroom()) {
    data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  }
  if (data == MAP_FAILED) exhausted("out of host memory: the workspace needs ", bytes, " bytes");
  // A tile of planes touches a page for each channel, which is more small pages than a TLB holds.
  madvise(data, bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(data);
}

}  // namespace

Workspace::Workspace(std::int64_t bytes) : data_(map_pages(bytes)), bytes_(bytes) {}

Workspace::~Workspace() { munmap(data_, bytes_); }

void Workspace::release_from(std::int64_t offset) const {
  madvise(data_ + offset, bytes_ - offset, MADV_DONTNEED);
}

// It takes the workspace used last, which is the likeliest to be in cache, and replaces it if it is
// too small. So there are never more workspaces than there have been calls at once.
WorkspacePool::Lease::Lease(WorkspacePool& pool, std::int64_t bytes) : pool_(pool), bytes_(bytes) {
  if (const std::scoped_lock lock(pool_.mutex_); !pool_.idle_.empty()) {
    held_.splice(held_.end(), pool_.idle_, pool_.idle_.begin());
  }
  if (!held_.empty() && held_.front().bytes() >= bytes) return;
  held_.clear();  // The old one goes first, so that the two never add up.
  held_.emplace_back(bytes);
}

WorkspacePool::Lease::~Lease() {
  if (bytes_ > kIdleBytes) held_.front().release_from(kIdleBytes);
  const std::scoped_lock lock(pool_.mutex_);
  std::list<Workspace>& idle = pool_.idle_;
  idle.splice(idle.begin(), held_);
  auto kept = idle.begin();
  for (std::int64_t total = 0; kept != idle.end(); ++kept) {
    total += std::min(kept->bytes(), kIdleBytes);
    if (total > kIdleBytes) break;
  }
  held_.splice(held_.end(), idle, kept, idle.end());  // To be unmapped outside the lock.
}

std::shared_ptr<WorkspacePool> WorkspacePool::shared() {
  const ForkGuard guard;
  static std::mutex mutex;
  static std::weak_ptr<WorkspacePool> current;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<WorkspacePool> pool = current.lock();
  if (!pool) current = pool = std::make_shared<WorkspacePool>();
  return pool;
}

}  // namespace fuseline::cpu
