#include "backends/cuda/dispatch.h"

#include "backends/cuda/generated/lower.h"
#include "ops/fusion.h"

namespace fuseline::cuda {

std::unique_ptr<Lowering> lower(const Node& node, const LoweringContext& context) {
  if (has_generated_kernel(node)) return lower_generated(node, context);
  // One line for each op or kind of fusion:
  //   if (fusion_body(node, FusionKind::kLoop) != nullptr) return lower_loop(node, context);
  unsupported(node.op().name(), " cannot run on the GPU");
}

}  // namespace fuseline::cuda
