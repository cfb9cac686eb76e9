// Which convolutions go to cuDNN, and in what form.
#pragma once

#include <optional>

#include "backends/cuda/lowering.h"
#include "backends/cuda/window/limits.h"

namespace fuseline::cuda {

// Without its locations. Unset if these sizes are for the plain kernel. If its input has another
// shape than the node's, the caller must make that padded copy.
std::optional<LibraryConvolution> cudnn_convolution(const Node& node, const Sizes& sizes,
                                                    Precision precision);

// At least two: cuDNN has no convolution over one axis.
LibraryConvolution with_two_spatial_axes(LibraryConvolution c);

}  // namespace fuseline::cuda
