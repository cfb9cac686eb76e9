#include "backends/cuda/dispatch.h"
#include "backends/cuda/plan/divisor.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "ops/movement.h"
#include "passes/windows/body.h"

namespace fuseline::cuda {
namespace {

constexpr int kPixelsOfAThread = 4;

class PixelPaddingLowering final : public OneKernelLowering {
 public:
  using OneKernelLowering::OneKernelLowering;

  void plan(const NodePlanner& planner) const override {
    const Extents shape = extents_of(planner.node.result(), planner.sizes);
    const std::int64_t pixels = element_count(shape) / shape.back();
    planner.add(launch_of_threads(
        kernel(), ceil_div(pixels, std::int64_t{kPixelsOfAThread}),
        {planner.operand(0), planner.result(0), pixels, pack_divisors({pixels / shape.front()})}));
  }
};

}  // namespace

std::unique_ptr<Lowering> lower_pixel_padding(const Node& node) {
  const Value* pixels = fusion_body(node, kPixelPaddingFusion)->outputs()[0]->source();
  return std::make_unique<PixelPaddingLowering>(configured_kernel(
      "window/pad_pixels",
      absl::StrCat(declare_type("Element", pixels->element()),
                   declare_flag("kIsPlanar", pixels->defined_by<Transpose>() != nullptr),
                   declare_number("kChannels", pixels->shape().back().constant()),
                   declare_number("kPadded", node.result()->shape().back().constant()),
                   declare_number("kThreadPixels", kPixelsOfAThread)),
      "window/run"));
}

}  // namespace fuseline::cuda
