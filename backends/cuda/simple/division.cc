#include "ops/division.h"
#include "backends/cuda/dispatch.h"
#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {
namespace {

class CheckedDivisorLowering final : public OneKernelLowering {
 public:
  using OneKernelLowering::OneKernelLowering;

  void plan(const NodePlanner& planner) const override {
    const Node& node = planner.node;
    if (node.as<CheckedDivisor>()->quotients.evaluate(planner.sizes) == 0) return;  // None is read.
    const std::int64_t count = element_count(extents_of(node.result(), planner.sizes));
    planner.add(launch_of_threads(
        kernel(), count,
        {planner.operand(0), planner.result(0), count, Alarm(node, kDivisionByZero)}));
  }
};

}  // namespace

std::unique_ptr<Lowering> lower_checked_divisor(const Node& node) {
  return std::make_unique<CheckedDivisorLowering>(
      configured_kernel("check_divisor", declare_type("Element", node.result()->element())));
}

}  // namespace fuseline::cuda
