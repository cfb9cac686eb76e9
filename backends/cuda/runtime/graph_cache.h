#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>

#include "backends/cuda/runtime/addresses.h"
#include "backends/cuda/runtime/copied_memory.h"
#include "backends/lru_cache.h"

namespace fuseline::cuda {

// Replays work on one arena as CUDA graphs. Not thread-safe.
class GraphCache {
 public:
  // Equal keys must mean the same work on the same addresses.
  using Key = std::string;
  using Enqueue = std::function<void(CUstream)>;

  static Key key(std::initializer_list<std::int64_t> work, const Addresses& addresses);

  // Puts the work on `stream`. It is launched directly the first time that its key is seen, so that
  // a shape or a pointer that never returns pays for no capture, and captured the second time. It
  // starts over if memory that it copies or fills has been allocated anew.
  void launch(const Key& key, CUstream stream, const Enqueue& enqueue);

 private:
  static constexpr std::size_t kCapacity = 128;

  struct Entry {
    Owned<CUgraphExec> graph;  // Null if the work has been seen once.
    CopiedMemory copied;
  };

  Entry capture(const Enqueue& enqueue);

  LruCache<std::unique_ptr<Entry>> entries_{kCapacity};
  Owned<CUstream> capture_stream_;
};

}  // namespace fuseline::cuda
