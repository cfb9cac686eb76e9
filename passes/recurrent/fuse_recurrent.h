#pragma once

#include <cstdint>

#include "passes/pass.h"

namespace fuseline {

// Reads the last step of a sequence from the final state. On a GPU, then makes a recurrent fusion
// (see ops/fused/recurrent_stack.h) of each usual layer.
void fuse_recurrent(Graph& graph, PassContext& context);

// Whether a cluster of blocks holds a layer of this hidden size. Only such layers are stacked or
// given a head.
bool fits_cluster(std::int64_t hidden, ElementType element, const PassOptions& options);

// How many parts stand for an operand of a recurrent matmul.
inline int operand_parts(ElementType element, Precision precision) {
  return element == ElementType::kFloat32 && precision == Precision::kStrict ? 2 : 1;
}

}  // namespace fuseline
