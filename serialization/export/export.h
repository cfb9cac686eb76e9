#pragma once

#include <string>

#include "graph/graph.h"

namespace fuseline {

// The graph as a serialized ONNX model of standard ops. Each fusion is a call of a model-local
// function. Each axis of an input must be a constant or one symbol.
//
// `values` holds the data of any inputs that the graph was made for. With other data, or with sizes
// that break the graph's assumptions, the model fails rather than give a wrong result.
std::string export_onnx(const Graph& graph, const Tensors& values = {});

}  // namespace fuseline
