#pragma once

#include <memory>

#include "backends/cuda/lowering.h"

namespace fuseline::cuda {

std::unique_ptr<Lowering> lower_checked_divisor(const Node& node);

}  // namespace fuseline::cuda
