#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "graph/error.h"

namespace fuseline {

// Where a call that only enqueues leaves an error in its data, for a later call to report. The
// device stores the address of a message in a word of host memory. Thread-safe.
class DeferredError {
 public:
  using Word = std::atomic<const char*>;

  // Throws an error that has arrived, once. It waits for nothing.
  void report() {
    Word* word = word_;
    if (word == nullptr || *word == nullptr) return;
    if (const char* message = word->exchange(nullptr)) {
      invalid("an earlier call failed, and its outputs are poisoned: ", message);
    }
  }

  // `allocate` gives host memory that the device can write, and is called once.
  Word* word(std::shared_ptr<void> (*allocate)(std::int64_t bytes)) {
    const std::scoped_lock lock(mutex_);
    if (memory_ == nullptr) {
      memory_ = allocate(sizeof(Word));
      word_ = std::construct_at(static_cast<Word*>(memory_.get()), nullptr);
    }
    return word_;
  }

  // A copy of `message` that lives as long as this, and so outlives the plan that it came from.
  const char* keep(const std::string& message) {
    const std::scoped_lock lock(mutex_);
    return messages_.insert(message).first->c_str();
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<void> memory_;
  std::atomic<Word*> word_ = nullptr;
  std::set<std::string> messages_;
};

}  // namespace fuseline
