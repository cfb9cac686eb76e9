// Import spells a convolution of bytes in float64, which holds its sums exactly.
#pragma once

#include "passes/pass.h"

namespace fuseline {

// The float64 convolution that a rule should replace at `root`, or null. `root` is its result, or a
// Cast that alone reads it, which is so spared the way through float64.
const Value* wide_convolution_at(const Value* root);

// Turns float64 convolutions of small whole numbers into float32 ones with the same results, in
// parts if their sums could pass 2^24.
void narrow_integer_convolutions(Graph& graph, PassContext& context);

}  // namespace fuseline
