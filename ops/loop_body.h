// What the bodies of loop and reduction fusions hold.
//
// A loop fusion has a domain: the shape of its first output. Its body holds Pointwise, Cast,
// Broadcast and one-element Constant nodes, and every output has the domain's shape. Where the
// domain's last axis has size 1, each place in it may be a record with fields:
//   - a column, which is a Slice of width 1 of an input's last axis, reads a field;
//   - a stack, which is a Concat of columns or computed values of width 1 on the last axis, writes
//     fields. Only outputs are stacks, and the domain is then the shape of a stack's operands.
//
// A reduction fusion also holds Reduce, Normalize and Softmax nodes, but no columns or stacks. All
// of them combine the same axes of operands with the same shape, which is the domain. An output has
// the domain's shape, or that shape with the reduced axes at size 1. What one of them computes
// feeds a value of the domain's shape only if the reduced axes are the last ones.
//
// For a GPU, either body may also hold any Reshape, Transpose, Slice, Concat, Iota or SizeValue,
// and a Reshape of an output is as good as the output.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace fuseline {

bool is_column(const Node& node);
bool is_stack(const Node& node);

// The axes of its operand that a Reduce, Normalize or Softmax node combines. Unset for other nodes.
std::optional<std::vector<int>> reduced_axes(const Node& node);

// Whether a loop or a reduction fusion's body may hold `node` on a GPU.
bool is_loop_op(const Node& node);

}  // namespace fuseline
