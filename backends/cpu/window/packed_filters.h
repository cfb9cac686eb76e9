// The weights of a direct convolution, in the order in which `sum_filters` reads them.
#pragma once

#include "ops/window.h"

namespace fuseline::cpu {

// [groups, runs, blocks, terms of a run, block], with zeros for the filters that fill the last
// block. A run is as many input channels as stay in the first-level cache. Filters and channels
// count those of one group.
struct FilterLayout {
  FilterLayout(const Extents& weights, std::int64_t group_count);

  [[nodiscard]] std::int64_t floats() const { return start(groups, 0, 0); }
  // `channel` starts a run, and `filter` a block.
  [[nodiscard]] std::int64_t start(std::int64_t group, std::int64_t channel,
                                   std::int64_t filter) const {
    return ((group * channels + channel) * padded_filters + filter * run_at(channel)) * taps;
  }
  [[nodiscard]] std::int64_t run_at(std::int64_t channel) const {
    return std::min(run, channels - channel);
  }
  void pack(const float* weights, float* packed, int threads) const;

  std::int64_t groups;
  std::int64_t filters;
  std::int64_t channels;
  std::int64_t taps;
  std::int64_t block;
  std::int64_t padded_filters;
  std::int64_t run;
};

}  // namespace fuseline::cpu
