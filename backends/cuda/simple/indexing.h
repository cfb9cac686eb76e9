// The ops of ops/indexing.h, each as one plain kernel.
#pragma once

#include <memory>

#include "backends/cuda/lowering.h"

namespace fuseline::cuda {

std::unique_ptr<Lowering> lower_gather(const Node& node);
std::unique_ptr<Lowering> lower_scatter(const Node& node);
std::unique_ptr<Lowering> lower_top_k(const Node& node);
std::unique_ptr<Lowering> lower_cumulative_sum(const Node& node);

}  // namespace fuseline::cuda
