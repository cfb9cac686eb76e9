#include "graph/interrupt.h"

#include <ctime>
#include <utility>

#include "graph/fork.h"

namespace fuseline {
namespace {

// Python's check needs the GIL, which a busy thread keeps for 5 ms.
constexpr std::chrono::milliseconds kBetweenChecks(100);

thread_local InterruptScope* innermost_scope = nullptr;

// Several times as quick as steady_clock.
std::chrono::nanoseconds coarse_time() {
  timespec time = {};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

void poll_interrupt() {
  InterruptScope* scope = innermost_scope;
  if (scope == nullptr) return;
  const std::chrono::nanoseconds now = coarse_time();
  if (!scope->due_) scope->due_ = now + kBetweenChecks;
  if (now < *scope->due_ || ForkGuard::is_held()) return;
  scope->due_.reset();
  scope->check_();
}

bool is_interruptible() { return innermost_scope != nullptr; }

InterruptScope::InterruptScope(Check check)
    : check_(check), outer_(std::exchange(innermost_scope, this)) {}

InterruptScope::~InterruptScope() { innermost_scope = outer_; }

}  // namespace fuseline
