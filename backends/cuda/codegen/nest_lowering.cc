#include "backends/cuda/codegen/nest_lowering.h"

namespace fuseline::cuda {
namespace {

// Whether only the threads that make `store` make `load`, of the same bytes, and before it.
bool is_read_before_written(const LoopNest& nest, const Instruction& load, const Store& store) {
  const Instruction& stored = nest.instructions[store.values[0]];
  if (load.index != store.index || size_of(load.type) != size_of(stored.type) ||
      load.width != std::ssize(store.values) || load.is_shared != store.is_shared) {
    return false;
  }
  return store.is_shared || stored.pass == nest.passes() - 1;
}

}  // namespace

NestLowering::NestLowering(const LoopNest& nest, const LoweringContext& context,
                           const NestKernels::FrameForLayout& frame)
    : kernels_(nest, context, frame) {
  for (const Instruction& load : nest.instructions) {
    if (load.kind != Instruction::Kind::kLoad || load.source->producer() != nullptr) continue;
    for (const Store& store : nest.stores) {
      if (!is_read_before_written(nest, load, store)) {
        conflicts_.emplace(load.source->index(), store.result);
      }
    }
  }
}

}  // namespace fuseline::cuda
