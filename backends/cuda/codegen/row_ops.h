#pragma once

#include "graph/graph.h"

namespace fuseline::cuda {

// `body` with each Normalize and Softmax spelled out in Reduce and elementwise nodes, which compute
// in float32 or better.
Graph expand_row_ops(const Graph& body);

}  // namespace fuseline::cuda
