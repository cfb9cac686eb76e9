// The passes that turn matmuls with weights, and the ops around them, into fused kernels.
// They run in this order on a simplified graph, and each leaves a graph of the same meaning.
#pragma once

#include "passes/pass.h"

namespace fuseline {

// Runs each pairwise contraction of projected values on channel-major planes, in as many groups of
// channels as the context asks.
void contract_in_planes(Graph& graph, PassContext& context);

// Under `fast` on Hopper, holds what passes between fused stages in float16: the planes of a
// pairwise contraction, and what one projection computes for the operand of another. The scales
// come from the data and are ops of ops/fused/scaled.h, so the reference back end can check the
// result.
void narrow_stored_values(Graph& graph, PassContext& context);

// Makes kProjectionFusion nodes; passes/projection/body.h describes their bodies.
void fuse_projections(Graph& graph, PassContext& context);

// On a GPU, gives the float32 matmuls of those fusions float16 operands, scaled in the same way.
void narrow_operands(Graph& graph, PassContext& context);

// Merges factors that the kernel would apply to each element of those fusions into the scales and
// biases of their channels.
void fold_factors(Graph& graph, PassContext& context);

// Moves what one projection fusion computes only for another into that other, so that it is never
// stored, as far as the kernel can take a tile of rows through their matmuls in turn.
void chain_projections(Graph& graph, PassContext& context);

}  // namespace fuseline
