// The ways to convolve. The direct one is the usual one. Patches have no fixed cost to speak of,
// for the few elements of one frame of a streaming model, and oneDNN takes the rest.
#pragma once

#include "backends/cpu/lowering.h"

namespace fuseline::cpu {

// Whether `node` is a Convolution that `lower_direct_convolution` takes at some sizes.
bool may_run_directly(const Node& node);
// Also takes a kConvolutionFusion. Gives no step where its vectors would be mostly padding.
Lowering lower_direct_convolution(const Node& node);

Lowering lower_library_convolution(const Node& node);

// Whether each result sums more terms than float32 can add up in a row.
bool is_long_convolution(const Node& node);
Lowering lower_long_convolution(const Node& node);

// Gathers the input into a matrix of patches and multiplies it by the weights, on one thread. Gives
// no step unless the weights are constant and the sizes are small.
Lowering lower_patch_convolution(const Node& node);

// Gives no step unless there is one spatial axis, not too short, and one group. A plain convolution
// must have a stride of 1, and a transposed one constant weights, and a whole number of taps for
// each place in a stride.
Lowering lower_signal_convolution(const Node& node);

}  // namespace fuseline::cpu
