// A loop nest as a kernel: its generated body inside a hand-written frame.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "backends/cuda/codegen/body_text.h"
#include "backends/cuda/lowering.h"

namespace fuseline::cuda {

constexpr std::int64_t power_of_two_above(std::int64_t value) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(value)));
}

// The smallest team whose threads take at most `unroll` of `packs` each.
constexpr std::int64_t threads_for(std::int64_t packs, std::int64_t unroll) {
  return power_of_two_above(ceil_div(packs, unroll));
}

// The hand-written side of a generated kernel.
struct KernelFrame {
  std::string entry;
  std::string header;
  int most_threads;
  // On a multiprocessor, as an expression. That bounds the registers; 0 leaves it to ptxas,
  // which may spill a little to fit one more block.
  std::string fewest_blocks = "kRelief > 0 ? 1 : 0";
  int unroll;                     // The packs that a thread loads at once.
  std::int64_t largest_team = 1;  // The most threads that share a row of a reduction.
  std::string parameters;         // They come before the body's.
  std::string call;               // A statement that runs `body`.
  std::string traits;             // Further members of the body.
  int reliefs = 1;
};

struct NestKernel {
  std::shared_ptr<const Kernel> kernel;
  PackLayout layout;
  int unroll;
  std::int64_t largest_team;
  std::vector<std::function<Argument(const NodePlanner&)>> body_arguments;

  // Appends the body's arguments to those of the frame.
  [[nodiscard]] KernelLaunch launch(const NodePlanner& planner, std::vector<Argument> arguments,
                                    std::int64_t blocks, int threads) const;
};

// What the lowerings of loops and of reductions share: a kernel for each pack layout of the nest,
// to which they keep no reference.
class NestLowering : public Lowering {
 public:
  NestLowering(const LoopNest& nest, const LoweringContext& context,
               const std::function<KernelFrame(const PackLayout&)>& frame);

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override;
  [[nodiscard]] bool may_overwrite(int operand, int result) const override {
    return !conflicts_.contains({operand, result});
  }

 protected:
  [[nodiscard]] const NestKernel& kernel_for(const Sizes& sizes) const;

 private:
  std::vector<NestKernel> variants_;
  std::set<std::pair<int, int>> conflicts_;  // Operands, and results that may not overwrite them.
};

// For a reduction whose layout has `staging`.
KernelFrame short_rows_frame(const RowStaging& staging, const Dim& length);
KernelLaunch short_rows_launch(const NestKernel& kernel, const RowStaging& staging,
                               const NodePlanner& planner, std::int64_t rows, std::int64_t length,
                               int processors);

std::unique_ptr<Lowering> lower_loop(const LoopNest& nest, const LoweringContext& context);
std::unique_ptr<Lowering> lower_reduction(const LoopNest& nest, const LoweringContext& context);

}  // namespace fuseline::cuda
