#include "ops/fourier.h"

#include <algorithm>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {
namespace {

constexpr int kFourierThreads = 256;

// A block takes `rows` transforms, each of `length` complex points.
class FourierLowering final : public OneKernelLowering {
 public:
  FourierLowering(std::shared_ptr<const Kernel> kernel, std::int64_t rows, std::int64_t length)
      : OneKernelLowering(std::move(kernel)), rows_(rows), length_(length) {}

  void plan(const NodePlanner& planner) const override {
    Extents batch = extents_of(planner.node.result(), planner.sizes);
    batch.resize(batch.size() - 2);
    const std::int64_t count = element_count(batch);
    KernelLaunch launch =
        launch_of_threads(kernel(), ceil_div(count, rows_) * kFourierThreads,
                          {planner.operand(0), planner.result(0), count}, kFourierThreads);
    constexpr std::int64_t kComplexBytes = 8;
    launch.shared_bytes = static_cast<int>(2 * rows_ * length_ * kComplexBytes);
    planner.add(std::move(launch));
  }

 private:
  std::int64_t rows_;
  std::int64_t length_;
};

}  // namespace

std::unique_ptr<Lowering> lower_fourier(const Node& node) {
  constexpr std::int64_t kLeastBlockPoints = 1024;
  const Fourier& op = *node.as<Fourier>();
  const std::span<const Dim> signal = std::span(node.operand(0)->shape()).last(2);
  const bool is_halved = !op.is_inverse && signal[1] == 1 && op.points % 2 == 0;
  const std::int64_t length = is_halved ? op.points / 2 : op.points;
  const std::int64_t rows = std::max<std::int64_t>(kLeastBlockPoints / length, 1);
  const std::string declarations =
      declare_number("kPoints", op.points) + declare_number("kLength", length) +
      declare_number("kSamples", signal[0].constant()) +
      declare_number("kParts", signal[1].constant()) +
      declare_number("kResults", op.result_size()) +
      declare_number("kResultParts", op.result_parts()) +
      declare_flag("kIsInverse", op.is_inverse) + declare_flag("kIsOnesided", op.is_onesided) +
      declare_flag("kIsHalved", is_halved) + declare_number("kRows", rows) +
      declare_number("kThreads", kFourierThreads);
  return std::make_unique<FourierLowering>(configured_kernel("fourier", declarations), rows,
                                           length);
}

}  // namespace fuseline::cuda
