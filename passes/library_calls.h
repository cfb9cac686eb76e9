#pragma once

#include "passes/pass.h"

namespace fuseline {

// Fuses a matmul with a matrix, or a convolution, with the bias and the ReLU that follow it; see
// ops/fused/library_call.h. A chain that goes on into other elementwise ops is left whole for a
// loop fusion, which then costs no more launches.
void fuse_epilogues(Graph& graph, PassContext& context);

// Has each matmul read and write through the copies that `fuse_loops` left alone beside it.
void fuse_views(Graph& graph, PassContext& context);

}  // namespace fuseline
