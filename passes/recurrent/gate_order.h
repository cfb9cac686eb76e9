#pragma once

#include "passes/pass.h"

namespace fuseline {

// A framework keeps a recurrent layer's gates in an order of its own, and slices and joins them
// into ONNX's. This has the layer take them in the order in which they lie, so that no call copies
// them.
void keep_gate_order(Graph& graph, PassContext& context);

}  // namespace fuseline
