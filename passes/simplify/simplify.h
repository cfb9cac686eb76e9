// Brings a graph to the one spelling that fusions match. Each rule's contract is that of `Rule`.
#pragma once

#include "passes/rewrite.h"

namespace fuseline {

// Applies all of the rules below, and merges duplicates, until nothing changes.
void simplify(Graph& graph, PassContext& context);

// Gives equal ops on equal operands one node. Says whether it found any.
bool merge_duplicates(Graph& graph);

// Constant folding, and identities of arithmetic that keep its rounding or improve it.
std::span<const Rule> arithmetic_rules();
// Drops conditions that constants or the bounds of indices decide.
std::span<const Rule> condition_rules();
// Merges chains of movement ops, and moves them out of the way of matmuls.
std::span<const Rule> movement_rules();
// Raises spelled-out LayerNorm, RMSNorm, SiLU, GELU and matmuls to one op.
std::span<const Rule> raising_rules();
// Gives contractions one form, and moves slices and LayerNorm's scale and bias into their weights.
std::span<const Rule> matmul_rules();

// Has each matmul that no fusion took read a live weight through its Transpose, so that no call
// copies it. It undoes the form that fusions match, and so comes after them.
void read_weights_in_place(Graph& graph, PassContext& context);

// Whether `value` is a row matmul with a weight.
bool is_projection(const Value* value);

}  // namespace fuseline
