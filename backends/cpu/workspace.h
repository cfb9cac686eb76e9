// The memory of the calls in flight. It is kept between calls, so a repeated one allocates nothing.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "fuseline/tensor.h"

namespace fuseline::cpu {

struct Workspace {
  // At least `bytes` bytes on a cache line. Throws kResourceExhausted if they cannot be had.
  std::byte* reserve(std::int64_t bytes);

  Tensor block;
};

class WorkspacePool {
 public:
  struct Return {
    WorkspacePool* pool;
    void operator()(Workspace* workspace) const;
  };
  using Lease = std::unique_ptr<Workspace, Return>;

  // One that no other call is using.
  Lease acquire();

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Workspace>> all_;
  std::vector<Workspace*> idle_;
};

}  // namespace fuseline::cpu
