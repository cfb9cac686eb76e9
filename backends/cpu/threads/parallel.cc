#include "backends/cpu/threads/parallel.h"

#include <array>
#include <atomic>

#include "backends/cpu/lowering.h"
#include "backends/cpu/threads/team.h"
#include "graph/interrupt.h"

namespace fuseline::cpu {
namespace {

struct alignas(kCacheLineBytes) Counter {
  std::atomic<std::int64_t> value = 0;
};

// Whether this thread is the one that moves the counter on from `phase`.
bool claim(Counter& begun, std::int64_t phase) {
  return begun.value == phase && begun.value.compare_exchange_strong(phase, phase + 1);
}

}  // namespace

void parallel_for(int threads, std::int64_t count,
                  absl::FunctionRef<void(int, std::int64_t, std::int64_t)> body) {
  constexpr std::int64_t kLongestRange = 256;
  constexpr std::int64_t kRangesPerThread = 4;  // Of what is left.
  if (threads == 1 || count <= 1) {
    for (std::int64_t first = 0; first < count; first += kLongestRange) {
      poll_interrupt();
      body(0, first, std::min(first + kLongestRange, count));
    }
    return;
  }
  Counter next;
  run_with_helpers(static_cast<int>(std::min<std::int64_t>(threads, count)), [&](int thread) {
    // Ranges get shorter as the work runs out, so that the threads end together.
    for (std::int64_t first = 0; (first = next.value) < count;) {
      const std::int64_t length =
          std::min(ceil_div(count - first, kRangesPerThread * threads), kLongestRange);
      first = next.value.fetch_add(length);
      if (first >= count) return;
      poll_interrupt();
      body(thread, first, std::min(first + length, count));
    }
  });
}

void parallel_phases(int shares, std::int64_t phases,
                     absl::FunctionRef<void(std::int64_t, int)> body) {
  std::array<Counter, kMostShares> begun;  // The phases of each share.
  Counter done;                            // Of all shares together.
  run_with_helpers(shares, [&](int thread) {
    for (std::int64_t phase = 0; (phase = done.value / shares) < phases;) {
      poll_interrupt();
      const auto is_over = [&] { return done.value >= (phase + 1) * shares; };
      for (int i = 0; i < shares && !is_over(); ++i) {
        const int share = (thread + i) % shares;
        if (!claim(begun[share], phase)) continue;
        body(phase, share);
        ++done.value;
      }
      wait_until(is_over);
    }
  });
}

}  // namespace fuseline::cpu
