// An attention in the terms of the Hopper kernel: three batch axes, one bias, and a mask of keys.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "passes/attention/body.h"

namespace fuseline::cuda {

struct HopperProblem {
  enum Axis : std::uint8_t { kHead, kRow, kBatch };

  // In elements of an input or the output of the body.
  struct View {
    const Value* base;
    Dim offset;
    std::array<Dim, 3> batch_strides;  // By Axis.
    Dim line_stride;                   // Along the last axis but one.
    Dim element_stride;
  };

  AttentionBody parts;
  std::array<Dim, 3> batch;  // By Axis.
  View query, key, value, result;
  std::optional<View> gate;
  std::optional<View> bias;
  bool rows_share_bias = false;  // And nothing else, so that an item may hold several.
  // The two factors of the scores' scale. The kernel divides the bias by the second, which must be
  // at least 1 beside a bfloat16 bias: masks often hold that type's lowest value.
  double query_factor = 1;
  double scale = 1;

  // What becomes of `score`, as CUDA text in which tensor N is read as `tensorN[stridesN.at(item,
  // key)]` and size N as `sizeN`.
  std::string mask;
  bool mask_replaces = false;
  std::vector<View> mask_tensors;
  std::vector<Dim> mask_sizes;
};

// Whether the copy engine can step by so many 16-bit elements.
inline bool suits_copy_engine(const Dim& elements) {
  return elements.is_multiple_of(8) && elements.is_nonnegative();
}

std::optional<HopperProblem> as_hopper_problem(const AttentionBody& parts);

}  // namespace fuseline::cuda
