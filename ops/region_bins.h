// The bins of AlignRegions, defined once. The reference and the CPU evaluate these templates, and a
// GPU compiles the same text. On the host, <cmath> comes first.
#pragma once

#include "ops/scalar_functions.h"

namespace fuseline::scalar {

// What the op's attributes say of one axis, and the image's size along it.
struct RegionAxis {
  long long extent;
  long long bins;
  long long samples;  // In a bin. If 0, as many as it spans pixels.
  long long is_half_pixel;
};

// The two pixels around a sample, and the second one's share of it.
template <class T>
struct SampleTaps {
  bool is_inside;
  long long low;
  long long high;
  T share;
};

// The samples of one bin along one axis.
template <class T>
class BinSamples {
 public:
  // `from` and `to` are the region's edges, before they are scaled.
  FUSELINE_SCALAR BinSamples(const RegionAxis& axis, T from, T to, T scale, long long bin)
      : extent_(axis.extent), visited_(axis.samples) {
    const T shift = axis.is_half_pixel != 0 ? T(0.5) : T(0);
    const T start = from * scale - shift;
    const T length = to * scale - shift - start;
    size_ = (axis.is_half_pixel != 0 ? length : maximum(length, T(1))) / T(axis.bins);
    origin_ = start + T(bin) * size_;
    count_ = axis.samples > 0 ? T(axis.samples) : round_up(size_);
    if (axis.samples == 0) skip_those_outside();
    if (extent_ == 0) visited_ = 0;
  }

  [[nodiscard]] FUSELINE_SCALAR T count() const { return maximum(count_, T(1)); }
  // The others lie outside the image.
  [[nodiscard]] FUSELINE_SCALAR long long visited() const { return visited_; }

  [[nodiscard]] FUSELINE_SCALAR SampleTaps<T> taps(long long visit) const {
    const T position = origin_ + (skipped_ + T(visit) + T(0.5)) * size_ / count_;
    const T nearest = minimum(relu(position), T(extent_ - 1));
    const long long low = nearest > 0 ? minimum(static_cast<long long>(nearest), extent_ - 1) : 0;
    return {!(position < -1 || position > T(extent_)), low, minimum(low + 1, extent_ - 1),
            nearest - T(low)};
  }

 private:
  // So the image bounds the work, however large the data makes a region. Samples are over half a
  // pixel apart, and one that is outside stays at either end, for a maximum to see.
  FUSELINE_SCALAR void skip_those_outside() {
    constexpr int kMargin = 2;
    skipped_ = relu(round_down((-1 - origin_) / size_ * count_) - kMargin);
    const T rest = minimum(count_ - skipped_, T(2 * (extent_ + 1 + 2 * kMargin)));
    visited_ = rest > 0 ? static_cast<long long>(rest) : 0;
  }

  long long extent_;
  long long visited_;
  T size_ = 0;
  T origin_ = 0;
  T count_ = 0;
  T skipped_ = 0;
};

// One bin in `kChannels` channels, which share its taps. `read(channel, row, column)` gives a
// pixel, and `write(channel, value)` takes a result.
template <int kChannels, class T, class Read, class Write>
FUSELINE_SCALAR void pool_bin(const BinSamples<T>& down, const BinSamples<T>& across,
                              bool takes_maximum, Read read, Write write) {
  const auto combine = [&](T a, T b) { return takes_maximum ? maximum(a, b) : a + b; };
  // NOLINTBEGIN(modernize-avoid-c-arrays): NVRTC has no <array>.
  T totals[kChannels] = {};
  T lines[kChannels] = {};
  // NOLINTEND(modernize-avoid-c-arrays)
  for (long long i = 0; i < down.visited(); ++i) {
    const SampleTaps<T> y = down.taps(i);
    for (long long j = 0; j < across.visited(); ++j) {
      const SampleTaps<T> x = across.taps(j);
      for (int channel = 0; channel < kChannels; ++channel) {
        const auto row = [&](long long at, T share) {
          return combine(share * (1 - x.share) * read(channel, at, x.low),
                         share * x.share * read(channel, at, x.high));
        };
        const T pooled = combine(row(y.low, 1 - y.share), row(y.high, y.share));
        const T sample = y.is_inside && x.is_inside ? pooled : T(0);
        lines[channel] = j > 0 ? combine(lines[channel], sample) : sample;
      }
    }
    for (int channel = 0; channel < kChannels; ++channel) {
      totals[channel] = i > 0 ? combine(totals[channel], lines[channel]) : lines[channel];
    }
  }
  const T samples = takes_maximum ? T(1) : down.count() * across.count();
  for (int channel = 0; channel < kChannels; ++channel) write(channel, totals[channel] / samples);
}

}  // namespace fuseline::scalar
