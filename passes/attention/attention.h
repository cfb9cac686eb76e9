#pragma once

#include "passes/pass.h"

namespace fuseline {

// Makes attention fusions; passes/attention/body.h describes their bodies. It runs on a
// simplified graph, before the projections around an attention are fused.
void fuse_attention(Graph& graph, PassContext& context);

}  // namespace fuseline
