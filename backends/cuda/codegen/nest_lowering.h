#pragma once

#include <memory>
#include <set>
#include <utility>

#include "backends/cuda/codegen/nest_kernel.h"

namespace fuseline::cuda {

// What the lowerings of loops and of reductions share. It keeps no reference to the nest.
class NestLowering : public Lowering {
 public:
  NestLowering(const LoopNest& nest, const LoweringContext& context,
               const NestKernels::FrameForLayout& frame);

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return kernels_.all();
  }
  [[nodiscard]] bool may_overwrite(int operand, int result) const override {
    return !conflicts_.contains({operand, result});
  }

 protected:
  [[nodiscard]] const NestKernel& kernel_for(const Sizes& sizes) const {
    return kernels_.choose(sizes);
  }

 private:
  NestKernels kernels_;
  std::set<std::pair<int, int>> conflicts_;  // Operands, and results that may not overwrite them.
};

std::unique_ptr<Lowering> lower_loop(const LoopNest& nest, const LoweringContext& context);
std::unique_ptr<Lowering> lower_reduction(const LoopNest& nest, const LoweringContext& context);

}  // namespace fuseline::cuda
