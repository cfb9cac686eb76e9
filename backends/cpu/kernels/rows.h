// Normalize and Softmax over dense float32 rows. `to` may be `from`.
#pragma once

#include <cstdint>

#include "ops/reduction.h"

namespace fuseline::cpu {

void transform_rows(const Normalize& op, const float* from, float* to, std::int64_t rows,
                    std::int64_t width);
void transform_rows(const Softmax& op, const float* from, float* to, std::int64_t rows,
                    std::int64_t width);

}  // namespace fuseline::cpu
