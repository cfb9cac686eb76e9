#include <algorithm>
#include <bit>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {
namespace {

class DeterminantLowering final : public Lowering {
 public:
  explicit DeterminantLowering(const Node& node) : node_(node) {
    constexpr std::int64_t kMostSharedBytes = 96 << 10;
    constexpr std::int64_t kElementsPerThread = 16;
    const ElementType type = node.result()->element();
    const std::int64_t side = node.operand(0)->shape().back().constant();
    const std::int64_t pitch = side | 1;  // Against bank conflicts.
    const auto wanted = static_cast<std::uint64_t>(side * side / kElementsPerThread);
    team_ = std::min<std::int64_t>(static_cast<std::int64_t>(std::bit_ceil(wanted)), kThreads);
    block_bytes_ = kThreads / team_ * side * pitch * size_of(type);
    is_shared_ = block_bytes_ <= kMostSharedBytes;
    kernel_ = configured_kernel(
        "determinant", declare_type("Element", type) + declare_number("kSide", side) +
                           declare_number("kPitch", pitch) + declare_number("kTeam", team_) +
                           declare_number("kThreads", kThreads) +
                           declare_flag("kIsShared", is_shared_));
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return {kernel_};
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return is_shared_ ? 0 : ceil_div(count(sizes) * team_, kThreads) * block_bytes_;
  }

  void plan(const NodePlanner& planner) const override {
    const Argument scratch = is_shared_ ? Argument(std::int64_t{0}) : planner.scratch();
    KernelLaunch launch = launch_of_threads(
        kernel_, count(planner.sizes) * team_,
        {planner.operand(0), planner.result(0), scratch, count(planner.sizes)}, kThreads);
    launch.shared_bytes = is_shared_ ? static_cast<int>(block_bytes_) : 0;
    planner.add(std::move(launch));
  }

 private:
  static constexpr std::int64_t kThreads = 256;

  [[nodiscard]] std::int64_t count(const Sizes& sizes) const {
    return element_count(extents_of(node_.result(), sizes));
  }

  const Node& node_;
  std::int64_t team_;
  std::int64_t block_bytes_;
  bool is_shared_;
  std::shared_ptr<const Kernel> kernel_;
};

}  // namespace

std::unique_ptr<Lowering> lower_determinant(const Node& node) {
  return std::make_unique<DeterminantLowering>(node);
}

}  // namespace fuseline::cuda
