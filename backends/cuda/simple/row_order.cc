#include <algorithm>
#include <array>
#include <bit>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {
namespace {

class RowOrderLowering final : public OneKernelLowering {
 public:
  explicit RowOrderLowering(const Node& node)
      : OneKernelLowering(configured_kernel(
            "merge_rows",
            declare_type("Element", node.operand(0)->element()) + declare_flag("kLargest", false))),
        node_(node) {}

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return node_.result()->type().bytes().evaluate(sizes);
  }

  void plan(const NodePlanner& planner) const override {
    const Extents shape = extents_of(node_.operand(0), planner.sizes);
    const int passes = std::max<int>(std::bit_width(static_cast<std::uint64_t>(shape[0] - 1)), 1);
    // They take turns, so that the last pass writes the result.
    const std::array orders = {planner.scratch(), planner.result(0)};
    for (int pass = 0; pass < passes; ++pass) {
      const int turn = (passes - pass) % 2;
      planner.add(launch_of_threads(kernel(), shape[0],
                                    {planner.operand(0), orders.at(1 - turn), orders.at(turn),
                                     shape[0], shape[1], std::int64_t{1} << pass}));
    }
  }

 private:
  const Node& node_;
};

}  // namespace

std::unique_ptr<Lowering> lower_row_order(const Node& node) {
  return std::make_unique<RowOrderLowering>(node);
}

}  // namespace fuseline::cuda
