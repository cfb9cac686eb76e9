#include "backends/cuda/execution/graph_cache.h"

namespace fuseline::cuda {

GraphKey::GraphKey(std::initializer_list<std::int64_t> work, const Addresses& addresses) {
  bytes_.reserve(256);
  for (const std::int64_t word : work) add(word);
  add(addresses.signals);
  add(addresses.arena);
  add(address_of(addresses.error_word));
}

std::shared_ptr<LaunchGraph> GraphCache::graph_for(const GraphKey& key, std::int64_t steps) {
  constexpr std::size_t kEntryBytes = 160;
  const std::scoped_lock lock(mutex_);
  ++now_;
  if (Kept* kept = graphs_.find(key.bytes())) {
    kept->last_use = now_;
    return kept->graph;
  }
  Candidate* candidate = candidates_.find(key.bytes());
  if (candidate == nullptr) {
    candidates_.insert(key.bytes(), {now_}, kEntryBytes + key.bytes().size());
    return nullptr;
  }
  const std::size_t bytes = kGraphBytes + steps * kStepBytes;
  if (!admits(*candidate, bytes)) return nullptr;
  candidates_.erase(key.bytes());
  auto graph = std::make_shared<LaunchGraph>();
  graphs_.insert(key.bytes(), {graph, now_}, bytes);
  return graph;
}

bool GraphCache::admits(Candidate& candidate, std::size_t bytes) {
  const Kept* oldest = graphs_.oldest();
  if (oldest == nullptr || graphs_.has_room_for(bytes)) return true;
  if (oldest->last_use < candidate.since) return ++candidate.count >= LaunchGraph::kWorthABuild;
  candidate = {now_};
  return false;
}

}  // namespace fuseline::cuda
