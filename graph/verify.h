#pragma once

#include "graph/graph.h"

namespace fuseline {

// Throws unless, in the graph and all its regions, each value is defined before it is used, lists
// exactly its users, and has the type that its op infers.
void verify(const Graph& graph);

}  // namespace fuseline
