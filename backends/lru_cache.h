#pragma once

#include <cstddef>
#include <list>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace fuseline {

// A map that forgets the entries used least recently once their costs pass its capacity. A cost is
// in bytes, or 1 to bound the count. The newest entry stays whatever it costs. Not thread-safe.
template <class Item>
class LruCache {
 public:
  explicit LruCache(std::size_t capacity) : capacity_(capacity) {}

  // Null if absent. The pointer is valid until the entry is forgotten.
  Item* find(std::string_view key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->item;
  }

  // `key` must be absent. Returns whether another entry made way for it.
  bool insert(std::string key, Item item, std::size_t cost = 1) {
    const std::size_t before = entries_.size();
    while (!entries_.empty() && !has_room_for(cost)) erase(entries_.back().key);
    entries_.push_front({std::move(key), std::move(item), cost});
    index_.emplace(entries_.front().key, entries_.begin());
    total_ += cost;
    return entries_.size() <= before;
  }

  // `key` must be present.
  void erase(std::string_view key) {
    const auto entry = index_.extract(key).mapped();
    total_ -= entry->cost;
    entries_.erase(entry);
  }

  void clear() {
    index_.clear();
    entries_.clear();
    total_ = 0;
  }

  [[nodiscard]] bool has_room_for(std::size_t cost) const { return total_ + cost <= capacity_; }
  // The next to be forgotten; null if there is none.
  [[nodiscard]] const Item* oldest() const {
    return entries_.empty() ? nullptr : &entries_.back().item;
  }

 private:
  struct Entry {
    std::string key;
    Item item;
    std::size_t cost;
  };

  std::size_t capacity_;
  std::size_t total_ = 0;
  std::list<Entry> entries_;  // The most recent first.
  std::unordered_map<std::string_view, typename std::list<Entry>::iterator> index_;
};

}  // namespace fuseline
