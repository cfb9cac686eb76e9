#include "backends/cpu/window/packed_filters.h"

#include <algorithm>

#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/filter_sums.h"
#include "backends/cpu/threads/parallel.h"

namespace fuseline::cpu {

FilterLayout::FilterLayout(const Extents& weights, std::int64_t group_count)
    : groups(group_count),
      filters(weights[0] / groups),
      channels(weights[1]),
      taps(element_count(std::span(weights).subspan(2))),
      block(filters <= 2 ? 1 : kFilterBlock),
      padded_filters(round_up(filters, block)) {
  // Taps share cache lines, and a lone filter takes wider strips.
  const std::int64_t most_terms = block == 1 ? 96 : 144;
  const std::int64_t most = std::clamp<std::int64_t>(most_terms / taps, 1, kMostScatteredTerms);
  run = ceil_div(channels, ceil_div(channels, most));
}

void FilterLayout::pack(const float* weights, float* packed, int threads) const {
  const std::int64_t blocks = padded_filters / block;
  const auto pack_block = [&](std::int64_t group, std::int64_t filter) {
    const std::int64_t count = std::min(block, filters - filter);
    for (std::int64_t channel = 0; channel < channels; channel += run) {
      const std::int64_t terms = run_at(channel) * taps;
      const float* from = weights + ((group * filters + filter) * channels + channel) * taps;
      float* to = packed + start(group, channel, filter);
      if (count < block) std::fill_n(to, terms * block, 0);
      copy_view(sizeof(float), {const_cast<float*>(from), 1, channels * taps}, {to, block}, terms,
                count);
    }
  };
  parallel_for(threads_for(4 * kElementWork * floats(), threads), groups * blocks,
               [&](int /*thread*/, std::int64_t first, std::int64_t last) {
                 for (std::int64_t i = first; i < last; ++i) {
                   pack_block(i / blocks, i % blocks * block);
                 }
               });
}

}  // namespace fuseline::cpu
