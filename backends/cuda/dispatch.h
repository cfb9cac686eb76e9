// Every lowering that a node can get. Each is defined in its family's folder.
#pragma once

#include <memory>

#include "backends/cuda/lowering.h"
#include "ops/fused/library_call.h"

namespace fuseline::cuda {

// The lowering of a node that is not free. The node outlives it; the context does not. Throws
// kUnimplemented if the GPU cannot run the node.
std::unique_ptr<Lowering> lower(const Node& node, const LoweringContext& context);

// Runs a kProjectionFusion node as one launch of a kernel in kernels/projection.
std::unique_ptr<Lowering> lower_projection(const Node& node, const LoweringContext& context);

// Runs a kMatmulFusion node as one launch of kernels/matmul/kernel.cuh.
std::unique_ptr<Lowering> lower_fused_matmul(const Node& node, const LoweringContext& context);

// A kAttentionFusion, on cuDNN, the Hopper kernel or the streaming kernel: the first that takes it.
std::unique_ptr<Lowering> lower_attention(const Node& node, const LoweringContext& context);

// A kOuterProductFusion, as one launch of kernels/outer_product/kernel.cuh.
std::unique_ptr<Lowering> lower_outer_product(const Node& node, const LoweringContext& context);

// The library's matmul of the planes, and then kernels/repair_sums.cuh.
std::unique_ptr<Lowering> lower_scaled_contract(const Node& node, const LoweringContext& context);

// A Recurrent node that was not fused, and a recurrent fusion.
std::unique_ptr<Lowering> lower_recurrent(const Node& node, const LoweringContext& context);

std::unique_ptr<Lowering> lower_recurrent_stack(const Node& node, const LoweringContext& context);

// The ops of ops/indexing.h.
std::unique_ptr<Lowering> lower_gather(const Node& node);
std::unique_ptr<Lowering> lower_scatter(const Node& node);
std::unique_ptr<Lowering> lower_top_k(const Node& node);
std::unique_ptr<Lowering> lower_row_order(const Node& node);
std::unique_ptr<Lowering> lower_cumulative_sum(const Node& node);
std::unique_ptr<Lowering> lower_column_scan(const Node& node);
std::unique_ptr<Lowering> lower_true_places();

std::unique_ptr<Lowering> lower_suppression(const Node& node, const LoweringContext& context);
std::unique_ptr<Lowering> lower_align_regions(const Node& node);
std::unique_ptr<Lowering> lower_checked_divisor(const Node& node);
std::unique_ptr<Lowering> lower_determinant(const Node& node);
// For a node that `suits_fourier_kernel`.
std::unique_ptr<Lowering> lower_fourier(const Node& node);

// If and Loop. Their regions are planned inside the node's scratch memory, and the host decides
// between them as the plan runs.
std::unique_ptr<Lowering> lower_if(const Node& node, const LoweringContext& context);
std::unique_ptr<Lowering> lower_host_loop(const Node& node, const LoweringContext& context);

// The LibraryCall of a Contract is a strided, batched matmul on cuBLASLt, after copying whichever
// tensors that needs. Integers, and sizes too small for the library, take a plain kernel.
std::unique_ptr<Lowering> lower_contract(const Node& node, const LoweringContext& context);

// On cuDNN, unless it is tiny or depthwise, or cuDNN does not take it: those have a plain kernel.
std::unique_ptr<Lowering> lower_convolution(const LibraryCall& call,
                                            const LoweringContext& context);

std::unique_ptr<Lowering> lower_pool(const Node& node);

// The fusions of passes/windows/body.h; see window/kernels.h.
std::unique_ptr<Lowering> lower_window_fusion(const Node& node, const LoweringContext& context);
std::unique_ptr<Lowering> lower_pixel_padding(const Node& node);

// Generated kernels: loop and reduction fusions, and each node that they may hold when it is alone.
bool has_codegen(const Node& node);
std::unique_ptr<Lowering> lower_by_codegen(const Node& node, const LoweringContext& context);

}  // namespace fuseline::cuda
