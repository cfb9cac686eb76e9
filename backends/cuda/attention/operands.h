// What an attention reads and writes, as strides over the axes of its scores.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backends/cuda/lowering.h"
#include "passes/attention/body.h"

namespace fuseline::cuda {

// Strides are in elements, and are 0 along an axis that the tensor lacks or is broadcast along.
struct AttentionOperand {
  const Value* value = nullptr;
  // Of a side value for each key: the furthest value that the score function makes of it alone.
  const Value* derived = nullptr;
  // The node's operand that holds it. Unset for the result, and for an Iota or a size, whose
  // elements are their own offsets.
  std::optional<int> input;
  Dim offset;
  Shape batch_strides;
  Dim query_stride;
  Dim key_stride;

  [[nodiscard]] bool is_dense() const { return input && query_stride != 0 && key_stride != 0; }
  // Where element 0 lies, for an operand with an `input`.
  [[nodiscard]] Location start(const NodePlanner& planner) const;
  // Where the tensor that holds it ends. Without an `input`, any location.
  [[nodiscard]] Location end(const NodePlanner& planner) const;
};

struct AttentionOperands {
  explicit AttentionOperands(const AttentionBody& body);

  AttentionOperand query;
  AttentionOperand key;
  AttentionOperand value;
  std::optional<AttentionOperand> gate;
  AttentionOperand result;
  std::vector<AttentionOperand> sides;  // Those of the score function, but for constants.
  // Whether every row of the five tensors starts and ends on a multiple of 16 bytes, at all sizes.
  bool rows_are_aligned = true;
  bool only_adds_and_selects = true;  // Said of the score function.
};

}  // namespace fuseline::cuda
