// Ops that slide a window over the spatial axes of a real [batch, channels, spatial...] tensor.
// There are one to three spatial axes. Sums are float32 or better.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "graph/op.h"

namespace fuseline {

// Along one spatial axis, tap t of window w lies at w * stride + t * dilation - pad_before.
struct Window {
  std::int64_t size = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  std::int64_t pad_before = 0;
  std::int64_t pad_after = 0;

  // The distance that the taps cover.
  [[nodiscard]] std::int64_t span() const { return (size - 1) * dilation + 1; }
  // How many windows fit an axis of this size.
  [[nodiscard]] Dim count(const Dim& extent) const {
    return floor_div(extent + pad_before + pad_after - span(), stride) + 1;
  }
};

// Operands: the input, and weights [out channels, in channels / groups, taps...]. It has no bias.
// Padding is zeros, and no pad is negative.
//
// Transposed, the weights are [in channels, out channels / groups, taps...], and each input element
// is a window, spread over its taps' places in the result. An axis of size n becomes
// (n - 1) * stride + span - pad_before - pad_after. Here alone pad_after may be negative: the
// result then ends with up to stride - 1 places that no tap reaches, which hold zero.
struct Convolution {
  std::vector<Window> windows;
  std::int64_t groups = 1;
  bool transposed = false;

  static constexpr OpTraits kTraits = {.is_costly = true};
  [[nodiscard]] std::string name() const { return transposed ? "ConvTranspose" : "Conv"; }
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

enum class PoolKind : std::uint8_t {
  kMax,         // Of the taps inside the input. It passes NaN on.
  kMean,        // Of the taps inside the input.
  kPaddedMean,  // Of all taps, with zero for those outside.
};

// Each pad is less than its window's span, and not negative.
struct Pool {
  PoolKind kind;
  std::vector<Window> windows;

  static constexpr OpTraits kTraits = {.is_costly = true};
  [[nodiscard]] std::string name() const;
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

}  // namespace fuseline
