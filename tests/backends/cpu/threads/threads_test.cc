#include <gmock/gmock.h>
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <stdexcept>
#include <thread>

#include "backends/cpu/backend.h"
#include "backends/cpu/threads/parallel.h"
#include "backends/cpu/threads/team.h"
#include "graph/fork.h"
#include "graph/host_tensor.h"
#include "graph/interrupt.h"
#include "ops/contract.h"
#include "ops/window.h"
#include "tests/backends/cpu/support.h"
#include "tests/support/resources.h"

namespace fuseline::cpu {
namespace {

// Calls `help` on a helper, and then `lead` on this thread while it runs.
void with_a_helper(absl::FunctionRef<void()> help, absl::FunctionRef<void()> lead = [] {}) {
  std::atomic<bool> has_begun = false;
  run_with_helpers(2, [&](int thread) {
    if (thread == 0) {
      while (!has_begun) std::this_thread::yield();
      lead();
    } else {
      has_begun = true;
      help();
    }
  });
}

[[noreturn]] void work_for_ever() {
  while (true) poll_interrupt();
}

// Whether `check` holds in a forked child, which is ended if it hangs.
bool holds_in_child(absl::FunctionRef<bool()> check) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(check() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

// More shares than cores, so that threads take over each other's.
TEST(CpuThreads, EveryShareOfAPhaseEndsBeforeTheNextPhase) {
  constexpr int kShares = 7;
  constexpr int kPhases = 500;
  std::array<std::atomic<int>, kShares> done = {};
  std::atomic<int> out_of_turn = 0;
  parallel_phases(kShares, kPhases, [&](std::int64_t phase, int share) {
    const auto is_behind = [&](int count) { return count < phase; };
    if (done[share] != phase || std::ranges::any_of(done, is_behind)) ++out_of_turn;
    ++done[share];
  });
  EXPECT_EQ(out_of_turn, 0);
  for (const int count : done) EXPECT_EQ(count, kPhases);
}

TEST(CpuThreads, AHelperWithoutACoreDelaysNothing) {
  if (kIsSanitized) GTEST_SKIP() << "the sanitizer puts off signals";
  static std::atomic<bool> is_stalled;
  const auto old_handler = std::signal(SIGUSR1, [](int) {
    for (is_stalled = true; is_stalled;) usleep(1000);
  });
  pid_t helper = 0;
  do {
    with_a_helper([&] { helper = gettid(); });
  } while (tgkill(getpid(), helper, SIGUSR1) != 0);
  while (!is_stalled) std::this_thread::yield();

  std::atomic<std::int64_t> done = 0;
  parallel_for(2, 1000, [&](int, std::int64_t first, std::int64_t last) { done += last - first; });
  parallel_phases(2, 100, [&](std::int64_t, int) { ++done; });
  EXPECT_EQ(done, 1200);
  is_stalled = false;
  std::signal(SIGUSR1, old_handler);
}

TEST(CpuThreads, HelpersComeBackFromSleepAndFromTheEndOfTheirTeam) {
  pid_t first = 0;
  with_a_helper([&] { first = gettid(); });
  rest_helpers();
  with_a_helper([&] { first = gettid(); });
  while (tgkill(getpid(), first, 0) == 0)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  pid_t second = first;
  with_a_helper([&] { second = gettid(); });
  EXPECT_NE(second, first);
}

TEST(CpuThreads, AFailureOnAnyThreadReachesTheCaller) {
  EXPECT_THROW(with_a_helper([] { throw std::range_error("helper"); }), std::range_error);
  EXPECT_THROW(with_a_helper(work_for_ever, [] { throw std::length_error("caller"); }),
               std::length_error);
  EXPECT_NO_THROW(with_a_helper(poll_interrupt));
}

TEST(CpuThreads, ACallerIsInterruptedWhileItWaitsForAHelper) {
  const InterruptScope scope([] { throw std::range_error("interrupted"); });
  EXPECT_THROW(with_a_helper(work_for_ever), std::range_error);
}

TEST(CpuThreads, NothingIsInterruptedUnderALock) {
  const InterruptScope scope([] { throw std::range_error("interrupted"); });
  ForkSafeMutex mutex;
  std::unique_lock lock(mutex);
  poll_interrupt();
  std::this_thread::sleep_for(std::chrono::milliseconds(150));
  EXPECT_NO_THROW(poll_interrupt());
  lock.unlock();
  EXPECT_THROW(poll_interrupt(), std::range_error);
}

TEST(CpuFork, WaitsForALockToBeReleased) {
  if (kIsSanitized) GTEST_SKIP() << "the sanitizer has locks of its own";
  ForkSafeMutex mutex;
  std::atomic<int> stage = 0;
  const std::jthread holder([&] {
    const std::scoped_lock lock(mutex);
    stage = 1;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    stage = 2;
  });
  while (stage == 0) std::this_thread::yield();
  EXPECT_TRUE(holds_in_child([&] {
    const std::scoped_lock lock(mutex);
    return stage == 2;
  }));
}

TEST(CpuFork, AChildRunsWhileOtherThreadsWerePlanningAndRunning) {
  if (kIsSanitized) GTEST_SKIP() << "the sanitizer has locks of its own";
  TestGraph graph;
  const auto ones = [](Extents shape) {
    const Tensor tensor = host_tensor(ElementType::kFloat32, std::move(shape));
    std::ranges::fill(tensor.values<float>(), 1);
    return tensor;
  };
  Value* x = graph.emit(Convolution{{{2}}}, {graph.input({1, 32, Dim::symbol("n")}),
                                             graph.constant(ones({64, 32, 2}))});
  graph.output({graph.emit(Contract{"bik", "bjk", "bij"}, {x, x})});
  const auto executable = cpu::make_executable(std::make_shared<Graph>(graph.graph().clone()),
                                               {.passes = {.target = host_target(3)}});
  const auto is_right_at = [&](std::int64_t n) {
    const Tensor input = ones({1, 32, n});
    const Tensor output = ones({1, 64, 64});
    executable->run({{{"n", n}}, {&input, 1}, {&output, 1}});
    return std::ranges::count(output.values<float>(), 64 * 64 * (n - 1)) == output.size();
  };

  std::atomic<int> pool_threads = 0;
#pragma omp parallel num_threads(3)
  ++pool_threads;
  ASSERT_TRUE(is_right_at(1000));
  const auto keep_busy = [&](const std::stop_token& stop) {
    for (std::int64_t n = 0; !stop.stop_requested(); ++n) EXPECT_TRUE(is_right_at(1001 + n % 999));
  };
  const std::array others = {std::jthread(keep_busy), std::jthread(keep_busy)};
  for (int child = 0; child < 20; ++child) {
    ASSERT_TRUE(holds_in_child([&] {
      with_a_helper([] {});
      return is_right_at(1000) && is_right_at(2000);
    }));
  }
}

}  // namespace
}  // namespace fuseline::cpu
