#pragma once

#include "passes/pass.h"

namespace fuseline {

// Folds constant scales and shifts of each channel, such as BatchNorm's in inference, into the
// constant weights of the convolution or row matmul before them. At most one Add is left.
void fold_channel_scales(Graph& graph, PassContext& context);

}  // namespace fuseline
