#pragma once

#include <string>

#include "graph/graph.h"

namespace fuseline {

// The graph as a serialized ONNX model of standard ops, for all the sizes that its assumptions
// allow. Each fusion is a call of a model-local function. Each axis of an input must be a constant
// or one symbol.
std::string export_onnx(const Graph& graph);

}  // namespace fuseline
