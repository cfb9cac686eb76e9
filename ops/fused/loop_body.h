// What the bodies of loop and reduction fusions hold.
//
// A loop fusion holds Pointwise, Cast, movement, Iota, SizeValue and one-element Constant nodes.
// Its outputs have equally many elements, and the shape of any is its domain. Where the domain's
// last axis has size 1, each point in it may be a record: an output may then be a stack, which is a
// Concat on the last axis of fields that have the domain's shape.
//
// A reduction fusion also holds Reduce, Normalize and Softmax nodes. All of them combine the same
// axes of operands with the same shape, which is the domain. An output has as many elements as the
// domain, or one for each row. What is reduced feeds only its own row, and feeds a value as large
// as the domain only if the reduced axes are the last ones.
//
// Where a back end allows it, either may hold a Gather that is in range, of an input of the body.
#pragma once

#include <optional>
#include <vector>

#include "ops/fused/fusion.h"

namespace fuseline {

constexpr FusionKind kLoopFusion = {"loop"};
constexpr FusionKind kReductionFusion = {"reduction"};

bool is_stack(const Node& node);

// The axes of its operand that a Reduce, Normalize or Softmax node combines. Unset for other nodes.
std::optional<std::vector<int>> reduced_axes(const Node& node);

// Whether a loop or a reduction fusion's body may hold `node`.
bool is_loop_op(const Node& node);

// Whether `node` is a Gather of `value`, which a body then reads anywhere.
bool gathers_from(const Node& node, const Value* value);

}  // namespace fuseline
