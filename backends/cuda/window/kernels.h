// The kernels of window fusions, and what each can take.
#pragma once

#include <memory>

#include "backends/cuda/lowering.h"
#include "passes/capabilities.h"

namespace fuseline::cuda {

// By the first of the three below that takes `node`.
ChannelsLast channels_last_support(const Node& node, Precision precision);

// A depthwise convolution or a pool, with windows small enough to unroll.
bool suits_channelwise_kernel(const Node& node);
std::unique_ptr<Lowering> lower_channelwise(const Graph& body, const PassOptions& options);

// A convolution of one group that may run on the tensor cores.
bool suits_implicit_matmul(const Node& node, Precision precision);
std::unique_ptr<Lowering> lower_implicit_matmul(const Graph& body, const PassOptions& options);

// A grouped or transposed one that may, on cuDNN. It takes no epilogue.
bool suits_cudnn_channels_last(const Node& node, Precision precision);
std::unique_ptr<Lowering> lower_cudnn_channels_last(const Node& fusion,
                                                    const LoweringContext& context);

inline bool may_use_tensor_cores(ElementType type, Precision precision) {
  return is_half(type) || (type == ElementType::kFloat32 && precision == Precision::kFast);
}

// The spatial extents of a tensor whose channels are last. Kernels hold coordinates in 32 bits.
Extents image_extents(const Value* tensor, const Sizes& sizes);

// Whether the next step should go through its tensors from the end. Steps take turns, so that each
// starts with what the last one has left in L2.
inline std::int32_t goes_backward(const NodePlanner& planner) {
  return static_cast<std::int32_t>(planner.plan.steps.size() % 2);
}

}  // namespace fuseline::cuda
