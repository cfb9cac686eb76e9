#pragma once

#include <string>

#include "graph/graph.h"

namespace fuseline {

// The graph as text, a node a line, with regions indented under their nodes.
std::string to_string(const Graph& graph);

}  // namespace fuseline
