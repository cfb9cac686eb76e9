#pragma once

#include "passes/pass.h"

namespace fuseline {

// Reads the last step of a sequence from the layer's final state.
void read_final_states(Graph& graph, PassContext& context);

// Makes a recurrent fusion (see ops/fused/recurrent_stack.h) of each usual layer, or of each stack
// of them.
void fuse_recurrent(Graph& graph, PassContext& context);

}  // namespace fuseline
