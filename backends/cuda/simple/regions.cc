#include "ops/regions.h"

#include "backends/cuda/dispatch.h"
#include "backends/cuda/plan/divisor.h"
#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {
namespace {

constexpr std::int64_t kBinChannels = 4;

class AlignRegionsLowering final : public OneKernelLowering {
 public:
  using OneKernelLowering::OneKernelLowering;

  void plan(const NodePlanner& planner) const override {
    const AlignRegions& op = *planner.node.as<AlignRegions>();
    const Extents images = extents_of(planner.node.operand(0), planner.sizes);
    const std::int64_t regions = extents_of(planner.node.result(), planner.sizes)[0];
    const Extents space = {op.bins[1], op.bins[0], ceil_div(images[1], kBinChannels)};
    planner.add(launch_of_threads(kernel(), regions * element_count(space),
                                  {planner.operand(0), planner.operand(1), planner.operand(2),
                                   planner.result(0), images, pack_divisors(space), regions,
                                   op.scale, Alarm(planner.node, "an image is out of range")}));
  }
};

}  // namespace

std::unique_ptr<Lowering> lower_align_regions(const Node& node) {
  const AlignRegions& op = *node.as<AlignRegions>();
  return std::make_unique<AlignRegionsLowering>(
      configured_kernel("align_regions", declare_type("Element", node.result()->element()) +
                                             declare_number("kChannels", kBinChannels) +
                                             declare_number("kSamples", op.samples) +
                                             declare_flag("kIsHalfPixel", op.is_half_pixel) +
                                             declare_flag("kTakesMaximum", op.takes_maximum)));
}

}  // namespace fuseline::cuda
