// The passes that back ends list in their pipelines, in about that order. Each one after
// `simplify` matches only the spelling that it leaves.
#pragma once

#include "passes/simplify/simplify.h"

namespace fuseline {

// Where the same ops run on consecutive slices of an axis, and their results are concatenated,
// assigned to slices or summed, runs them once on the whole axis. It comes before `simplify`, which
// would spell a chunk of size 1 otherwise than a longer one.
void join_chunks(Graph& graph, PassContext& context);

// Folds constant scales and shifts of each channel, such as BatchNorm's in inference, into the
// constant weights of the convolution or row matmul before them. At most one Add is left.
void fold_channel_scales(Graph& graph, PassContext& context);

// Makes a window fusion (see passes/windows/body.h) of each large convolution that the back end can
// take with its channels last. The ops after it follow, so only the ends of a network transpose.
void lay_channels_last(Graph& graph, PassContext& context);

// Moves the elementwise ops after each window fusion into it.
void fuse_window_epilogues(Graph& graph, PassContext& context);

// A framework keeps a recurrent layer's gates in an order of its own, and slices and joins them
// into ONNX's. This has the layer take them in the order in which they lie, so that no call copies
// them.
void keep_gate_order(Graph& graph, PassContext& context);

// Reads the last step of a sequence from the layer's final state.
void read_final_states(Graph& graph, PassContext& context);

// Makes a recurrent fusion (see ops/fused/recurrent_stack.h) of each usual layer, or of each stack
// of them.
void fuse_recurrent(Graph& graph, PassContext& context);

// Makes attention fusions; passes/attention/body.h describes their bodies. It runs on a
// simplified graph, before the projections around an attention are fused.
void fuse_attention(Graph& graph, PassContext& context);

// Makes a fusion of summed outer products with their projection; see passes/outer_product/body.h.
void fuse_outer_products(Graph& graph, PassContext& context);

// Runs each weighted average of projected 16-bit rows, with weights for each head and pair of
// positions, on channel-major planes. So does the projection that gives those weights' logits.
void average_in_planes(Graph& graph, PassContext& context);

// Runs each pairwise contraction of projected values on channel-major planes, in as many groups of
// channels as the context asks.
void contract_in_planes(Graph& graph, PassContext& context);

// For `fast`: holds what passes between fused stages in float16: the planes of a
// pairwise contraction, and what one projection computes for the operand of another. The scales
// come from the data and are ops of ops/fused/scaled.h, so the reference back end can check the
// result.
void narrow_stored_values(Graph& graph, PassContext& context);

// Makes kProjectionFusion nodes; passes/projection/body.h describes their bodies.
void fuse_projections(Graph& graph, PassContext& context);

// Gives the float32 matmuls with weights, in the capabilities' `half_operand_fusions`, float16
// operands that are scaled in the same way.
void narrow_operands(Graph& graph, PassContext& context);

// Merges factors that the kernel would apply to each element of a projection fusion into the scales
// and biases of their channels.
void fold_factors(Graph& graph, PassContext& context);

// Moves what one projection fusion computes only for another into that other, so that it is never
// stored, as far as the kernel can take a tile of rows through their matmuls in turn.
void chain_projections(Graph& graph, PassContext& context);

// Does away with a CumSum or a TopK of rows that have one element, as a batch of one gives.
void skip_single_elements(Graph& graph, PassContext& context);

// A CumSum along a short axis that is not the last, with the Transposes there and back.
constexpr FusionKind kColumnScanFusion = {"column_scan"};
void fuse_column_scans(Graph& graph, PassContext& context);

// Makes a float32 matmul of few results and very long sums a batch of parts, which fills a GPU.
void split_long_sums(Graph& graph, PassContext& context);

// Makes kMatmulFusion nodes of the matmuls that no projection took; passes/matmul/body.h describes
// their bodies. It leaves a matmul alone if a library does the same work in one call.
void fuse_matmuls(Graph& graph, PassContext& context);

// Fuses a matmul with a matrix, or a convolution, with the bias and the ReLU that follow it; see
// ops/fused/library_call.h. A chain that goes on into other elementwise ops is left whole for a
// loop fusion, which then costs no more launches.
void fuse_epilogues(Graph& graph, PassContext& context);

// Runs each long stretch of kernels on one slice of its rows after another, in as many slices as
// the context asks. It comes after the fusions, and so sees which values are stored.
void slice_rows(Graph& graph, PassContext& context);

// Gathers pointwise, movement and reduction nodes into the fusions of ops/fused/loop_body.h. Every
// other node is opaque to it, so it runs after the other fusions.
void fuse_loops(Graph& graph, PassContext& context);

// Has each matmul read and write through the copies that `fuse_loops` left alone beside it.
void fuse_views(Graph& graph, PassContext& context);

}  // namespace fuseline
