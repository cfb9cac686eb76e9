// The body of a window fusion: one convolution or pool on tensors whose channels are last.
//
//   x [batch, spatial..., channels] -> Transpose -+
//                                                 +-> Conv or Pool -> Transpose -> elementwise ops
//   w [filters, taps..., channels]  -> Transpose -+
//
// The weights of a depthwise convolution are [taps..., 1, channels] instead. The elementwise ops,
// its epilogue, have one result. Their other operands are scalar constants, or inputs with a
// Spread.
#pragma once

#include <optional>

#include "ops/fused/fusion.h"

namespace fuseline {

constexpr FusionKind kWindowFusion = {"window"};
// Adds zeros to the few channels of each pixel, perhaps after a Transpose that moves them last.
constexpr FusionKind kPixelPaddingFusion = {"pixel_padding"};

// What an operand of an epilogue has an element for.
enum class Spread : std::uint8_t { kAll, kEachChannel, kEachElement };
// Unset if it is broadcast to `result` in any other way.
std::optional<Spread> spread_over(const Value* operand, const Value* result);

// Whether `node` is a convolution in which each channel has one filter of its own.
bool is_depthwise(const Node& node);

struct WindowBody {
  explicit WindowBody(const Graph& body);

  const Node* anchor;  // The Conv or Pool.
  const Value* input;
  const Value* weights;  // Null for a pool.
  const Value* sums;     // What the epilogue starts from.
  const Value* result;
};

}  // namespace fuseline
