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
// Merges chains of movement ops, and moves them out of the way of products.
std::span<const Rule> movement_rules();
// Raises spelled-out LayerNorm, RMSNorm, SiLU and GELU to one op.
std::span<const Rule> raising_rules();
// Gives contractions one form, and moves slices and LayerNorm's scale and bias into their weights.
std::span<const Rule> product_rules();

// Whether `value` is a row product with a constant weight.
bool is_projection(const Value* value);
// Whether `value` is a constant that varies along its last axis at most.
bool is_channel_constant(const Value* value);

}  // namespace fuseline
