// Attention with no score function and no gate: on cuDNN, at the sizes where that gains.
#pragma once

#include <memory>

#include "backends/cuda/lowering.h"
#include "passes/attention/body.h"

namespace fuseline::cuda {

// Null if cuDNN is for no size of this attention.
std::unique_ptr<Lowering> lower_plain_attention(const AttentionBody& body,
                                                const PassOptions& options);

}  // namespace fuseline::cuda
