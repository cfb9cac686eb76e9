// Weights: the values that follow from a model's parameters alone. A constant is one whose elements
// are known. A live one follows from `Graph::add_weight`, and may change between any two calls, so
// no decision may depend on its elements.
#pragma once

#include <vector>

#include "ops/builder.h"

namespace fuseline {

// Whether `value` is a constant or a weight input, or a short formula of such with fixed sizes:
// elementwise and movement ops, sums, maxima, and products of a vector with a matrix.
bool is_weight(const Value* value, int most_ops = 1024);
bool is_live_weight(const Value* value);
// Whether `value` is a weight that varies along its last axis at most.
bool is_channel_weight(const Value* value);

// The nodes that compute the live weights among `values`, each once and after its operands.
// Constants are left out.
std::vector<Node*> live_weight_nodes(const Values& values);

// The powers of two that bring `peaks`, which are float32 magnitudes, to about 2^14: just inside
// float16's range. A scale and its inverse are normal numbers.
Value* float16_scales(Builder& builder, Value* peaks);
// The largest magnitude on each line along `axis`.
Value* peaks_along(Builder& builder, Value* x, int axis);

}  // namespace fuseline
