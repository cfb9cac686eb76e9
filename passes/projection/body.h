// The body of a kProjectionFusion node, sorted into the parts that a kernel runs in turn.
//
// Every value has the same rank. Its last axis is its channels, and the others are the rows, or 1
// where it is broadcast. Beside the matmuls, a body holds elementwise ops and these leaves:
//   - inputs and weights, of one channel or of full width. A weight's formula may have any rank;
//   - a Reshape of a SizeValue, on GPUs;
//   - FromPlanes of an input: in a prologue, or where the kernel's limits allow, in an epilogue;
//   - one Normalize in each prologue at most.
// An output is a full-width value of a section, or ToPlanes of one. One matmul may take its operand
// from the epilogue of others, and not from a prologue; the body then writes no planes.
//
// On GPUs, float32 values are scaled by the ops of ops/fused/scaled.h, in these places:
//   - an output passes through ScaleToHalf, before any ToPlanes, and its exponents are outputs too;
//   - a prologue reads such a value as Unscale of two inputs;
//   - a prologue ends in ScaleToHalf of whole rows, and Unscale follows each of its matmuls.
#pragma once

#include <optional>
#include <vector>

#include "ops/fused/fusion.h"

namespace fuseline {

constexpr FusionKind kProjectionFusion = {"projection"};

struct ProjectionBody {
  // A prologue, which ends in the left operand of one or more matmuls.
  struct Branch {
    Value* operand;
    const Node* normalize;  // Or null.
  };

  struct Matmul {
    Value* result;  // After any Unscale.
    int branch;
    Value* weight;  // [K, M]
  };

  // Matmuls of one width, and the outputs that depend on them. Sections share no matmul.
  struct Section {
    std::int64_t width;
    std::vector<Matmul> matmuls;
    std::vector<int> outputs;  // Positions among the body's outputs, but for exponents.
  };

  // A matmul of hidden values. The first of two sections computes those, and has no outputs. The
  // second reads the result.
  struct Chain {
    Value* hidden;
    Value* weight;
    Value* result;  // After any Unscale.
  };

  Shape rows;
  bool has_planes = false;
  std::vector<Branch> branches;
  std::vector<Section> sections;
  std::optional<Chain> chain;
};

ProjectionBody analyze_projection(const Graph& body);

// `output`, or the value under it if it is ToPlanes.
Value* row_major_value(Value* output);
// The value that is computed for an output or an operand: that under any ToPlanes and ScaleToHalf.
Value* computed_value(Value* value);

// Whether `value` is the result of an elementwise op that a kernel computes for each tile.
bool is_tile_arithmetic(const Value* value);

// x, if `value` is the sigmoid of x ln 2, and so 1 / (1 + 2^-x). Otherwise null.
const Value* binary_logit(const Value* value);

// `roots` and all that they depend on through `is_tile_arithmetic` alone, each after its operands.
Values elementwise_cone(const Values& roots);

// Whether a value has one channel, and so is at most one number for each row.
inline bool is_per_row(const Value* value) {
  return value->rank() > 0 && value->shape().back() == 1;
}

}  // namespace fuseline
