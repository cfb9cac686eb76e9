#include "backends/cuda/dispatch.h"

#include "backends/cuda/plan/program.h"
#include "backends/cuda/simple/fourier.h"
#include "ops/control_flow.h"
#include "ops/determinant.h"
#include "ops/division.h"
#include "ops/fused/fusion.h"
#include "ops/fused/library_call.h"
#include "ops/fused/recurrent_stack.h"
#include "ops/fused/scaled.h"
#include "ops/indexing.h"
#include "ops/recurrent.h"
#include "ops/regions.h"
#include "ops/suppression.h"
#include "passes/attention/body.h"
#include "passes/matmul/body.h"
#include "passes/outer_product/body.h"
#include "passes/passes.h"
#include "passes/projection/body.h"
#include "passes/windows/body.h"

namespace fuseline::cuda {

// One line for each op or kind of fusion that has a kernel. Any other runs as its definition.
std::unique_ptr<Lowering> lower(const Node& node, const LoweringContext& context) {
  if (has_codegen(node)) return lower_by_codegen(node, context);
  if (fusion_body(node, kProjectionFusion) != nullptr) return lower_projection(node, context);
  if (fusion_body(node, kMatmulFusion) != nullptr) return lower_fused_matmul(node, context);
  if (const std::optional<LibraryCall> call = LibraryCall::of(node)) {
    return call->contract ? lower_contract(node, context) : lower_convolution(*call, context);
  }
  if (fusion_body(node, kRecurrentFusion) != nullptr) return lower_recurrent_stack(node, context);
  if (fusion_body(node, kAttentionFusion) != nullptr) return lower_attention(node, context);
  if (fusion_body(node, kOuterProductFusion) != nullptr) return lower_outer_product(node, context);
  if (node.as<ScaledContract>() != nullptr) return lower_scaled_contract(node, context);
  if (node.as<Recurrent>() != nullptr) return lower_recurrent(node, context);
  if (fusion_body(node, kWindowFusion) != nullptr) return lower_window_fusion(node, context);
  if (fusion_body(node, kPixelPaddingFusion) != nullptr) return lower_pixel_padding(node);
  if (node.as<Pool>() != nullptr) return lower_pool(node);
  if (node.as<Gather>() != nullptr) return lower_gather(node);
  if (node.as<Scatter>() != nullptr) return lower_scatter(node);
  if (node.as<TopK>() != nullptr) return lower_top_k(node);
  if (node.as<RowOrder>() != nullptr) return lower_row_order(node);
  if (node.as<CumSum>() != nullptr) return lower_cumulative_sum(node);
  if (fusion_body(node, kColumnScanFusion) != nullptr) return lower_column_scan(node);
  if (node.as<TruePlaces>() != nullptr) return lower_true_places();
  if (node.as<SuppressOverlaps>() != nullptr) return lower_suppression(node, context);
  if (node.as<AlignRegions>() != nullptr) return lower_align_regions(node);
  if (node.as<Determinant>() != nullptr) return lower_determinant(node);
  if (suits_fourier_kernel(node)) return lower_fourier(node);
  if (node.as<CheckedDivisor>() != nullptr) return lower_checked_divisor(node);
  if (node.as<If>() != nullptr) return lower_if(node, context);
  if (node.as<Loop>() != nullptr) return lower_host_loop(node, context);
  if (const auto* fusion = node.as<Fusion>()) return lower_as(fusion->body, context);
  if (!node.op().has_expansion()) unsupported(node.op().name(), " cannot run on the GPU");
  return lower_as(std::make_shared<Graph>(expansion_of(node)), context);
}

}  // namespace fuseline::cuda
