#include "backends/cpu/workspace.h"

#include <sys/mman.h>

#include <algorithm>

#include "graph/error.h"

namespace fuseline::cpu {

std::byte* Workspace::reserve(std::int64_t bytes) {
  if (block.data() == nullptr || block.size() < bytes) {
    block = {};  // The old block goes first, so that the two never add up.
    const std::size_t length = std::max<std::int64_t>(bytes, 1);
    void* data = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) exhausted("out of host memory: the workspace needs ", bytes, " bytes");
#ifdef MADV_HUGEPAGE
    // A tile of planes touches a page for each channel, which is more small pages than a TLB holds.
    madvise(data, length, MADV_HUGEPAGE);
#endif
    block = Tensor::borrow(ElementType::kUInt8, {bytes}, data, Device::kCpu,
                           {data, [length](void* mapped) { munmap(mapped, length); }});
  }
  return static_cast<std::byte*>(block.data());
}

void WorkspacePool::Return::operator()(Workspace* workspace) const {
  const std::scoped_lock lock(pool->mutex_);
  pool->idle_.push_back(workspace);
}

WorkspacePool::Lease WorkspacePool::acquire() {
  const std::scoped_lock lock(mutex_);
  if (idle_.empty()) {
    idle_.reserve(all_.size() + 1);  // So that returning one cannot fail.
    idle_.push_back(all_.emplace_back(std::make_unique<Workspace>()).get());
  }
  Lease lease(idle_.back(), {this});
  idle_.pop_back();
  return lease;
}

}  // namespace fuseline::cpu
