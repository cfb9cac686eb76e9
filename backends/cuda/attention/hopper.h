#pragma once

#include "backends/cuda/lowering.h"
#include "passes/attention/body.h"

namespace fuseline::cuda {

// To kernels/attention/hopper, or null if the card or the body does not suit that.
std::unique_ptr<Lowering> lower_hopper_attention(const AttentionBody& parts,
                                                 const LoweringContext& context);

}  // namespace fuseline::cuda
