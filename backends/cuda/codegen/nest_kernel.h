// A loop nest as a kernel: its generated body inside a hand-written frame.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <memory>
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
  int fewest_blocks = 0;  // On a multiprocessor, which bounds the registers; 0 leaves them free.
  int unroll;             // The packs that a thread loads at once.
  std::int64_t largest_team = 1;  // The most threads that share a row of a reduction.
  std::string parameters;         // They come before the body's.
  std::string call;               // A statement that runs `body`.
  std::string traits;             // Further members of the body.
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

// A nest's kernel for each of its pack layouts.
class NestKernels {
 public:
  using FrameForLayout = std::function<KernelFrame(const PackLayout&)>;

  NestKernels(const LoopNest& nest, const LoweringContext& context, const FrameForLayout& frame);

  [[nodiscard]] const NestKernel& choose(const Sizes& sizes) const;
  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> all() const;

 private:
  std::vector<NestKernel> variants_;
};

}  // namespace fuseline::cuda
