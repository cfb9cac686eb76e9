#include "backends/cuda/dispatch.h"
#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {
namespace {

class TruePlacesLowering final : public OneKernelLowering {
 public:
  using OneKernelLowering::OneKernelLowering;

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& /*sizes*/) const override {
    return kMostParts * size_of(ElementType::kInt64);
  }

  void plan(const NodePlanner& planner) const override {
    constexpr std::int64_t kPartStep = 1024;
    const std::int64_t length = extents_of(planner.node.operand(0), planner.sizes)[0];
    const std::int64_t count = extents_of(planner.node.result(), planner.sizes)[0];
    const std::int64_t part = round_up(ceil_div(length, kMostParts), kPartStep);
    const std::int64_t parts = ceil_div(length, part);
    for (std::int32_t lists = parts > 1 ? 0 : 1; lists <= 1; ++lists) {
      planner.add(launch_of_threads(
          kernel(), 32 * parts,
          {planner.operand(0), planner.result(0), planner.scratch(), length, part, count, lists}));
    }
  }

 private:
  static constexpr std::int64_t kMostParts = 4096;  // Each reads the counts of all before it.
};

}  // namespace

std::unique_ptr<Lowering> lower_true_places() {
  return std::make_unique<TruePlacesLowering>(configured_kernel("true_places", ""));
}

}  // namespace fuseline::cuda
