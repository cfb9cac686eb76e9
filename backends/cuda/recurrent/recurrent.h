// Recurrent layers on the GPU. Each takes the first of three paths that can run it:
//
//   wavefront   a stack whose layers each fit in a cluster, in one launch;
//   wide        a layer whose weights fit in the whole GPU, at a small batch, in one launch;
//   stepwise    any layer, as a library matmul and a pointwise kernel for each step.
#pragma once

#include <memory>

#include "backends/cuda/lowering.h"

namespace fuseline::cuda {

// A Recurrent node that was not fused.
std::unique_ptr<Lowering> lower_recurrent(const Node& node, const LoweringContext& context);

// A recurrent fusion.
std::unique_ptr<Lowering> lower_recurrent_stack(const Node& node, const LoweringContext& context);

}  // namespace fuseline::cuda
