#include <algorithm>
#include <bit>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {
namespace {

// A team of threads takes each matrix, in shared memory if those of a block fit there.
struct DeterminantTeams {
  static constexpr std::int64_t kThreads = 256;
  static constexpr std::int64_t kMostSharedBytes = 96 << 10;
  static constexpr std::int64_t kElementsPerThread = 16;

  explicit DeterminantTeams(const Node& node)
      : type(node.result()->element()), side(node.operand(0)->shape().back().constant()) {}

  [[nodiscard]] std::shared_ptr<const Kernel> kernel() const {
    return configured_kernel("determinant",
                             declare_type("Element", type) + declare_number("kSide", side) +
                                 declare_number("kPitch", pitch) + declare_number("kTeam", team) +
                                 declare_number("kThreads", kThreads) +
                                 declare_flag("kIsShared", is_shared));
  }

  ElementType type;
  std::int64_t side;
  std::int64_t pitch = side | 1;  // Against bank conflicts.
  std::int64_t team = static_cast<std::int64_t>(
      std::bit_ceil(std::min<std::uint64_t>(side * side / kElementsPerThread, kThreads)));
  std::int64_t block_bytes = kThreads / team * side * pitch * size_of(type);
  bool is_shared = block_bytes <= kMostSharedBytes;
};

class DeterminantLowering final : public OneKernelLowering {
 public:
  DeterminantLowering(const Node& node, const DeterminantTeams& teams)
      : OneKernelLowering(teams.kernel()), node_(node), teams_(teams) {}

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    const std::int64_t blocks = ceil_div(count(sizes) * teams_.team, DeterminantTeams::kThreads);
    return teams_.is_shared ? 0 : blocks * teams_.block_bytes;
  }

  void plan(const NodePlanner& planner) const override {
    const Argument scratch = teams_.is_shared ? Argument(std::int64_t{0}) : planner.scratch();
    KernelLaunch launch =
        launch_of_threads(kernel(), count(planner.sizes) * teams_.team,
                          {planner.operand(0), planner.result(0), scratch, count(planner.sizes)},
                          DeterminantTeams::kThreads);
    launch.shared_bytes = teams_.is_shared ? static_cast<int>(teams_.block_bytes) : 0;
    planner.add(std::move(launch));
  }

 private:
  [[nodiscard]] std::int64_t count(const Sizes& sizes) const {
    return element_count(extents_of(node_.result(), sizes));
  }

  const Node& node_;
  DeterminantTeams teams_;
};

}  // namespace

std::unique_ptr<Lowering> lower_determinant(const Node& node) {
  return std::make_unique<DeterminantLowering>(node, DeterminantTeams(node));
}

}  // namespace fuseline::cuda
