#pragma once

#include <cstddef>
#include <list>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace fuseline {

// A map of bounded size that forgets the entry used least recently. It is not thread-safe.
template <class Item>
class LruCache {
 public:
  explicit LruCache(std::size_t capacity) : capacity_(capacity) {}

  // Null if absent. The pointer is valid until the next `insert` or `clear`.
  const Item* find(std::string_view key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->second;
  }

  // `key` must be absent. Returns whether another entry made way for it.
  bool insert(std::string key, Item item) {
    entries_.emplace_front(std::move(key), std::move(item));
    index_.emplace(entries_.front().first, entries_.begin());
    if (entries_.size() <= capacity_) return false;
    index_.erase(entries_.back().first);
    entries_.pop_back();
    return true;
  }

  void clear() {
    index_.clear();
    entries_.clear();
  }

 private:
  using Entries = std::list<std::pair<std::string, Item>>;

  std::size_t capacity_;
  Entries entries_;  // The most recent first.
  std::unordered_map<std::string_view, typename Entries::iterator> index_;
};

}  // namespace fuseline
