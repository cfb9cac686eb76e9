#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <string>

#include "backends/cuda/execution/addresses.h"
#include "backends/cuda/execution/launch_graph.h"
#include "backends/lru_cache.h"

namespace fuseline::cuda {

// Equal keys must mean the same work on the same addresses.
class GraphKey {
 public:
  // Takes all but the addresses of inputs and outputs, of which the work may use only a few.
  GraphKey(std::initializer_list<std::int64_t> work, const Addresses& addresses);

  void add(std::uint64_t word) { bytes_.append(reinterpret_cast<const char*>(&word), sizeof word); }
  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

// Decides which work is worth a graph, and keeps those graphs. Needs no GPU. Thread-safe.
//
// While there is room, work gets one when it comes a second time. After that it must come often
// enough to pay for one while the oldest graph lies unused. So neither a cycle that is longer than
// the cache nor addresses that wander keep it building.
class GraphCache {
 public:
  // The host and device memory that the driver takes, about.
  static constexpr std::size_t kGraphBytes = 16 << 10;
  static constexpr std::size_t kStepBytes = 8 << 10;

  explicit GraphCache(std::size_t capacity_bytes = 64 << 20)
      : graphs_(capacity_bytes), candidates_(capacity_bytes / 16) {}

  // Null if the work is to be launched directly.
  std::shared_ptr<LaunchGraph> graph_for(const GraphKey& key, std::int64_t steps);

 private:
  struct Kept {
    std::shared_ptr<LaunchGraph> graph;
    std::int64_t last_use;
  };

  // Work without a graph, which has come `count` times from the time `since` on.
  struct Candidate {
    std::int64_t since;
    int count = 1;
  };

  bool admits(Candidate& candidate, std::size_t bytes);

  std::mutex mutex_;
  std::int64_t now_ = 0;  // Counts the requests.
  LruCache<Kept> graphs_;
  LruCache<Candidate> candidates_;
};

}  // namespace fuseline::cuda
