#pragma once

#include <cstdint>

#include "backends/target.h"

namespace fuseline::cuda {

// How many parts stand for an operand of a recurrent matmul.
inline int operand_parts(ElementType element, Precision precision) {
  return element == ElementType::kFloat32 && precision == Precision::kStrict ? 2 : 1;
}

// Whether a cluster of blocks holds a layer of this hidden size.
inline bool fits_cluster(std::int64_t hidden, ElementType element, const PassOptions& options) {
  // A block holds 32 units, in registers and shared memory, against 512 float16 columns. A cluster
  // of 16 needs a GPC that large, and a card has 8 GPCs at most.
  const std::int64_t blocks = options.target.processors > 8 * 14 ? 16 : 8;
  return options.target.has_clusters && hidden <= 32 * blocks &&
         hidden * operand_parts(element, options.precision) <= 512;
}

}  // namespace fuseline::cuda
