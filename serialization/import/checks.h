// What a model goes through as it is loaded.
#pragma once

#include "serialization/onnx/onnx_format.h"

namespace fuseline {

// Adds the opsets, ops, attributes and types in the model that import cannot serve.
void find_unsupported(const OnnxModel& model, Refusals& refusals);

// Keeps the nodes that the outputs need, each after those that it reads from, here and in all
// subgraphs. Throws on a cycle, and on a name that is defined twice or not at all.
void order_nodes(OnnxGraph& graph);

}  // namespace fuseline
