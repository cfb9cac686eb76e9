#pragma once

#include "passes/pass.h"

namespace fuseline {

// Gathers pointwise, movement and reduction nodes into the fusions of ops/fused/loop_body.h. Every
// other node is opaque to it, so it runs last.
void fuse_loops(Graph& graph, PassContext& context);

}  // namespace fuseline
