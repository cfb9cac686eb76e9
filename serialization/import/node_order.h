#pragma once

#include "serialization/onnx/onnx_model.h"

namespace fuseline {

// Keeps the nodes that the outputs need, each after those that it reads from, here and in all
// subgraphs. Throws on a cycle, and on a name that is defined twice or not at all.
void order_nodes(OnnxGraph& graph);

}  // namespace fuseline
