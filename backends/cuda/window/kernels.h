// The kernels of window fusions.
#pragma once

#include <memory>

#include "backends/cuda/lowering.h"
#include "backends/cuda/window/limits.h"

namespace fuseline::cuda {

// Each is for a fusion whose anchor suits it.
std::unique_ptr<Lowering> lower_channelwise(const Graph& body, const PassOptions& options);
std::unique_ptr<Lowering> lower_implicit_matmul(const Graph& body, const PassOptions& options);
std::unique_ptr<Lowering> lower_cudnn_channels_last(const Node& fusion,
                                                    const LoweringContext& context);

// The spatial extents of a tensor whose channels are last. Kernels hold coordinates in 32 bits.
Extents image_extents(const Value* tensor, const Sizes& sizes);

// Whether the next step should go through its tensors from the end. Steps take turns, so that each
// starts with what the last one has left in L2.
inline std::int32_t goes_backward(const NodePlanner& planner) {
  return static_cast<std::int32_t>(planner.plan.steps.size() % 2);
}

}  // namespace fuseline::cuda
