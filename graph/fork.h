// A child of `fork` has only the thread that forked, so a lock that another thread held stays
// locked there for ever. These types make `fork` wait until no thread holds one.
#pragma once

#include <mutex>

namespace fuseline {

// While it lives, `fork` in another thread waits. Hold one around code with locks that are not a
// ForkSafeMutex: a library's, or that of a static's first use. Guards nest. A thread that holds one
// must not wait for Python's GIL, which the thread that forks may hold.
class ForkGuard {
 public:
  ForkGuard() { enter(); }
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard() { leave(); }

  // Whether this thread holds one.
  static bool is_held();

 private:
  friend class ForkSafeMutex;

  static void enter();
  static void leave();
};

// A mutex whose holder also holds a ForkGuard.
class ForkSafeMutex {
 public:
  void lock() {
    ForkGuard::enter();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    ForkGuard::leave();
  }

 private:
  std::mutex mutex_;
};

}  // namespace fuseline
