#include "backends/cpu/parallel.h"

#include <array>
#include <atomic>
#include <thread>

#include "backends/cpu/lowering.h"
#include "hwy/cache_control.h"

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

void parallel_phases(int shares, std::int64_t phases,
                     absl::FunctionRef<void(std::int64_t, int)> body) {
  constexpr int kSpinsBeforeYielding = 4096;
  std::array<Counter, kMostShares> begun;  // The phases of each share.
  Counter done;                            // Of all shares together.
#pragma omp parallel num_threads(shares)
  for (std::int64_t phase = 0; phase < phases; phase = done.value / shares) {
    const auto is_over = [&] { return done.value >= (phase + 1) * shares; };
    for (int i = 0; i < shares && !is_over(); ++i) {
      const int share = (omp_get_thread_num() + i) % shares;
      if (!claim(begun[share], phase)) continue;
      body(phase, share);
      ++done.value;
    }
    for (int spins = 0; !is_over() && spins < kSpinsBeforeYielding; ++spins) hwy::Pause();
    while (!is_over()) std::this_thread::yield();
  }
}

}  // namespace fuseline::cpu
