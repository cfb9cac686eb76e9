#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <unordered_map>

namespace fuseline {

// Lets sessions share equal things. It keeps none of them alive. Thread-safe.
template <class Key, class Item>
class SharedByKey {
 public:
  // Null if no one holds such an item.
  std::shared_ptr<Item> find(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = items_.find(key);
    return found != items_.end() ? found->second.lock() : nullptr;
  }

  void offer(const Key& key, const std::shared_ptr<Item>& item) {
    const std::scoped_lock lock(mutex_);
    items_[key] = item;
    if (items_.size() <= 2 * size_after_sweep_) return;
    std::erase_if(items_, [](const auto& entry) { return entry.second.expired(); });
    size_after_sweep_ = items_.size();
  }

 private:
  std::mutex mutex_;
  std::unordered_map<Key, std::weak_ptr<Item>> items_;
  std::size_t size_after_sweep_ = 0;
};

}  // namespace fuseline
