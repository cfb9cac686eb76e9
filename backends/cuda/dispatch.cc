#include "backends/cuda/dispatch.h"

#include "backends/cuda/generated/lower.h"
#include "backends/cuda/projection/lowering.h"
#include "ops/fusion.h"

namespace fuseline::cuda {

std::unique_ptr<Lowering> lower(const Node& node, const LoweringContext& context) {
  if (has_generated_kernel(node)) return lower_generated(node, context);
  if (fusion_body(node, FusionKind::kProjection) != nullptr) return lower_projection(node, context);
  unsupported(node.op().name(), " cannot run on the GPU");
}

}  // namespace fuseline::cuda
