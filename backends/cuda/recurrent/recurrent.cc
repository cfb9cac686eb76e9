// Recurrent layers on the GPU. Each takes the first of three paths that can run it:
//
//   wavefront   a stack whose layers each fit in a cluster, in one launch;
//   wide        a layer whose weights fit in the whole GPU, at a small batch, in one launch;
//   stepwise    any layer, as a matmul and a pointwise kernel for each step, or both in one.
#include "backends/cuda/dispatch.h"
#include "backends/cuda/recurrent/limits.h"
#include "backends/cuda/recurrent/paths.h"
#include "ops/fused/fusion.h"

namespace fuseline::cuda {

std::unique_ptr<Lowering> lower_recurrent(const Node& node, const LoweringContext& context) {
  const RecurrentStack stack = {.layers = {&node},
                                .input = {node.operand(Recurrent::kInput)},
                                .output = {{node.result(Recurrent::kSequence)}}};
  return lower_stepwise(node, stack, context);
}

std::unique_ptr<Lowering> lower_recurrent_stack(const Node& node, const LoweringContext& context) {
  const RecurrentStack stack = describe_recurrent_stack(*fusion_body(node, kRecurrentFusion));
  return fits_cluster(stack.hidden(), stack.element(), context.options)
             ? lower_wavefront(node, stack, context)
             : lower_wide_layer(node, stack, context);
}

}  // namespace fuseline::cuda
