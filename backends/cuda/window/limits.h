// What each kernel of window fusions can take. Plans for a GPU need this without the toolkit too.
#pragma once

#include <vector>

#include "ops/window.h"
#include "passes/capabilities.h"
#include "passes/passes.h"

namespace fuseline::cuda {

// Of a convolution or a pool.
const std::vector<Window>& windows_of(const Node& node);

inline bool may_use_tensor_cores(ElementType type, Precision precision) {
  return is_half(type) || (type == ElementType::kFloat32 && precision == Precision::kFast);
}

// Whether the Conv `node` would run on cuDNN at some sizes.
bool may_use_cudnn(const Node& node);

// A depthwise convolution or a pool, with windows small enough to unroll.
bool suits_channelwise_kernel(const Node& node);
// A convolution of one group that may run on the tensor cores.
bool suits_implicit_matmul(const Node& node, Precision precision);
// A grouped or transposed one that may, on cuDNN. It takes no epilogue.
bool suits_cudnn_channels_last(const Node& node, Precision precision);

// By the first of those three that takes `node`.
ChannelsLast channels_last_support(const Node& node, Precision precision);

}  // namespace fuseline::cuda
