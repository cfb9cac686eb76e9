// The lowerings that recurrent.h chooses among. `node` is the fusion, or the one unfused layer.
#pragma once

#include <memory>

#include "backends/cuda/recurrent/layer.h"

namespace fuseline::cuda {

// The stack's layers must fit a cluster. One narrow layer is stepwise at a huge batch.
std::unique_ptr<Lowering> lower_wavefront(const Node& node, const RecurrentStack& stack,
                                          const LoweringContext& context);

// These two take one layer without a head. The first is stepwise where the layer does not fit.
std::unique_ptr<Lowering> lower_wide_layer(const Node& node, const RecurrentStack& stack,
                                           const LoweringContext& context);
std::unique_ptr<Lowering> lower_stepwise(const Node& node, const RecurrentStack& stack,
                                         const LoweringContext& context);

}  // namespace fuseline::cuda
