#include "backends/cpu/threads/team.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "backends/cpu/lowering.h"
#include "graph/fork.h"
#include "graph/interrupt.h"
#include "hwy/cache_control.h"

namespace fuseline::cpu {
namespace {

// Several times what it takes to wake a thread, and far less than a time slice.
constexpr std::chrono::microseconds kSpinTime(250);
// A waiting helper yields this often, in case it shares the caller's core. Each time it may lose a
// whole time slice to another process.
constexpr std::chrono::microseconds kBetweenYields(50);
constexpr std::chrono::microseconds kNapTime(50);
constexpr std::chrono::milliseconds kIdleLife(250);

// Whether `is_done` came true in time.
template <class IsDone>
bool spin_until(const IsDone& is_done, std::chrono::microseconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!is_done()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    hwy::Pause();
  }
  return true;
}

// The caller moves a helper to kOffered, and back to kIdle if it is too late. It moves itself on.
class alignas(kCacheLineBytes) Helper {
 public:
  void offer() {
    if (state_.exchange(kOffered) == kAsleep) state_.notify_one();
  }
  void withdraw() { change(kOffered, kIdle); }
  void rest() { change(kIdle, kAsleep); }
  void wake() {
    if (change(kAsleep, kIdle)) state_.notify_one();
  }
  [[nodiscard]] bool is_working() const { return state_ == kWorking; }

  // Calls `work` for each offer, on the helper's thread.
  void serve(const std::atomic<bool>& has_ended, absl::FunctionRef<void()> work) {
    while (!has_ended) {
      if (!is_called_soon()) rest();
      state_.wait(kAsleep);
      if (!change(kOffered, kWorking)) continue;
      work();
      state_ = kIdle;
    }
  }

 private:
  enum State : int { kIdle, kAsleep, kOffered, kWorking };  // NOLINT(*-enum-size): it is a futex.

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  [[nodiscard]] bool is_called_soon() const {
    for (int round = 0; round < kSpinTime / kBetweenYields; ++round) {
      if (spin_until([&] { return state_ != kIdle; }, kBetweenYields)) return true;
      std::this_thread::yield();
    }
    return false;
  }

  std::atomic<State> state_ = kIdle;
};

class Team {
 public:
  explicit Team(int threads) : helpers_(threads - 1) {}

  [[nodiscard]] int threads() const { return static_cast<int>(helpers_.size()) + 1; }
  [[nodiscard]] bool has_ended() const { return has_ended_; }
  [[nodiscard]] bool is_busy() const { return work_ != nullptr; }

  // The life of the team's first thread. It stands for the caller in OpenMP's count and places.
  void lead() {
#pragma omp parallel num_threads(threads())
    if (const int thread = omp_get_thread_num(); thread > 0) {
      ++serving_;
      help(thread);
      --serving_;
    } else {
      while (was_used_.exchange(false) || is_busy()) std::this_thread::sleep_for(kIdleLife);
      has_ended_ = true;
      wait_until([&] {
        for (Helper& helper : helpers_) helper.wake();
        return serving_ == 0;
      });
    }
  }

  void rest() {
    for (Helper& helper : helpers_) helper.rest();
  }

  void run(int threads, const absl::FunctionRef<void(int)>& work) {
    const std::span helpers = std::span(helpers_).first(threads - 1);
    work_ = &work;
    for (Helper& helper : helpers) helper.offer();
    attempt([&] { work(0); });
    for (Helper& helper : helpers) helper.withdraw();
    const auto is_done = [&] { return std::ranges::none_of(helpers, &Helper::is_working); };
    while (!is_done()) attempt([&] { wait_until(is_done); });
    was_used_ = true;
    work_ = nullptr;
    if (has_failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  void help(int thread) {
    thread_local const Team* own_team = nullptr;
    own_team = this;
    const InterruptScope interruptible([] {
      if (own_team->has_failed_) throw Error(absl::StatusCode::kCancelled, "the call has failed");
    });
    helpers_[thread - 1].serve(has_ended_, [&] { attempt([&] { (*work_)(thread); }); });
  }

  void attempt(absl::FunctionRef<void()> action) {
    try {
      action();
    } catch (...) {
      if (!has_failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  std::vector<Helper> helpers_;
  std::atomic<const absl::FunctionRef<void(int)>*> work_ = nullptr;
  std::atomic<int> serving_ = 0;
  std::atomic<bool> was_used_ = true;
  std::atomic<bool> has_ended_ = false;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
};

thread_local std::shared_ptr<Team> callers_team;

[[maybe_unused]] const int kTeamHandlers =
    pthread_atfork(nullptr, nullptr, [] { callers_team = nullptr; });

// A team that is replaced ends by itself.
Team& team_of_at_least(int threads) {
  const int before = callers_team ? callers_team->threads() : 0;
  if (before < threads || callers_team->has_ended()) {
    auto team = std::make_shared<Team>(std::max(before, threads));
    std::thread(&Team::lead, team).detach();
    callers_team = std::move(team);
  }
  return *callers_team;
}

}  // namespace

void run_with_helpers(int threads, absl::FunctionRef<void(int)> work) {
  // A helper could be held up by a fork that waits for this thread's guard.
  if (threads == 1 || ForkGuard::is_held() || (callers_team && callers_team->is_busy())) {
    work(0);
  } else {
    team_of_at_least(threads).run(threads, work);
  }
}

void rest_helpers() {
  if (callers_team) callers_team->rest();
}

void wait_until(absl::FunctionRef<bool()> is_done) {
  if (is_done() || spin_until(is_done, kSpinTime)) return;
  while (!is_done()) {
    poll_interrupt();
    std::this_thread::sleep_for(kNapTime);
  }
}

}  // namespace fuseline::cpu
