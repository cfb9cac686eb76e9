// Constants in the order and the layout that kernels/projection.cuh reads them.
#pragma once

#include "backends/cuda/projection/config.h"

namespace fuseline::cuda {

// By section, chunk and product: panels of 64 values of k, a swizzled line for each column. Rows
// and columns are permuted to match the channels that the lanes hold.
Tensor pack_weights(const ProjectionDataflow& flow, const ProjectionConfig& config);

// The per-channel constants of each branch and then each section, as float32, in lane order.
Tensor pack_channel_constants(const ProjectionDataflow& flow);

}  // namespace fuseline::cuda
