// Lets the caller of long work abandon it, as on Ctrl-C.
#pragma once

#include <chrono>
#include <optional>

namespace fuseline {

// Call this often in work that may be long, wherever an exception leaves nothing broken. It takes a
// few nanoseconds, and throws what the check of this thread's InterruptScope throws. Under a
// ForkGuard it does nothing, so a check never runs while Fuseline holds a lock.
void poll_interrupt();

// Whether this thread has an InterruptScope, and so should poll where it would otherwise block.
bool is_interruptible();

// While it lives, `poll_interrupt` on this thread calls `check` about ten times a second.
class InterruptScope {
 public:
  using Check = void (*)();

  explicit InterruptScope(Check check);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  friend void poll_interrupt();

  Check check_;
  InterruptScope* outer_;
  std::optional<std::chrono::nanoseconds> due_;  // Set by the first poll.
};

}  // namespace fuseline
