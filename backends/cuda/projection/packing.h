// Weights in the order and the layout that the kernels of kernels/projection read them.
#pragma once

#include "backends/cuda/projection/config.h"
#include "backends/cuda/weights/packer.h"

namespace fuseline::cuda {

// By section, chunk and matmul: panels of 64 values of k, a swizzled line for each column. Rows
// and columns are permuted to match the channels that the lanes hold. A chunk of hidden
// columns is followed by the panel of the chain's weight that has them as its k.
Location pack_matrices(const Node& fusion, const ProjectionDataflow& flow,
                       const ProjectionConfig& config, WeightPacker& packer);

// The per-channel weights of each branch and then each section, as float32, in lane order.
Location pack_channel_weights(const Node& fusion, const ProjectionDataflow& flow,
                              WeightPacker& packer);

}  // namespace fuseline::cuda
