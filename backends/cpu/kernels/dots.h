// A few rows times a matrix whose columns are dense, as a Linear layer keeps its weights.
#pragma once

#include "backends/cpu/kernels/panel.h"

namespace fuseline::cpu {

// `rhs_stride` lies between the columns of `rhs`, and nothing past their ends is read.
void multiply_by_dots(const PanelMatmul& matmul);

}  // namespace fuseline::cpu
