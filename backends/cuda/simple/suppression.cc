// SuppressOverlaps sorts each row of scores, takes boxes in rounds, and lists them. One block takes
// a row's boxes, and between rounds the whole GPU strikes out what those overlap. No overlap is
// stored, so the memory is linear in the scores. kernels/suppression has the steps.
#include "ops/suppression.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/plan/divisor.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "backends/cuda/simple/top_k.h"

namespace fuseline::cuda {
namespace {

constexpr std::int64_t kMostTakingThreads = 1024;
constexpr std::int64_t kStrikingThreads = 128;

// The sizes of one call, and the offsets of its scratch memory.
struct SuppressionLayout {
  SuppressionLayout(const Node& node, const Sizes& sizes, const RowRanking& ranking)
      : rows(row_extents(node.operand(1), sizes)),
        classes(node.operand(1)->shape()[1].evaluate(sizes)),
        most(node.as<SuppressOverlaps>()->most_per_class.evaluate(sizes)) {
    if (is_empty()) return;
    const auto reserve = [&](std::int64_t part) {
      return std::exchange(bytes, bytes + round_up(part, 256));
    };
    constexpr std::int64_t kReal = sizeof(float);
    constexpr std::int64_t kIndex = sizeof(std::int64_t);
    scores = reserve(rows.count * rows.length * kReal);
    order = reserve(rows.count * rows.length * kIndex);
    sorting = bytes;  // The sort is done with its scratch before the rest is written.
    taken = reserve(rows.count * most * 4 * kReal);
    taken_offsets = reserve(rows.count * most * kIndex);
    counts = reserve(rows.count * kIndex);
    earlier_counts = reserve(rows.count * kIndex);
    scanning = reserve(RowScan::scratch_bytes({1, rows.count}));
    bytes = std::max(bytes, sorting + ranking.scratch_bytes(rows, rows.length));
  }

  [[nodiscard]] bool is_empty() const { return rows.count == 0 || rows.length == 0 || most == 0; }

  // A round costs two launches. More pay only while rows leave processors idle and may take many
  // boxes.
  [[nodiscard]] std::int64_t round_length(int processors) const {
    constexpr std::int64_t kMostRounds = 32;
    constexpr std::int64_t kBoxesWorthARound = 128;
    const std::int64_t rounds = std::min(
        {ceil_div(processors, rows.count), ceil_div(most, kBoxesWorthARound), kMostRounds});
    return round_up(ceil_div(rows.length, rounds), kMostTakingThreads);
  }

  RowExtents rows;
  std::int64_t classes;
  std::int64_t most;
  std::int64_t scores = 0;
  std::int64_t order = 0;
  std::int64_t sorting = 0;
  std::int64_t taken = 0;
  std::int64_t taken_offsets = 0;
  std::int64_t counts = 0;
  std::int64_t earlier_counts = 0;
  std::int64_t scanning = 0;
  std::int64_t bytes = 0;
};

class SuppressionLowering final : public Lowering {
 public:
  SuppressionLowering(const Node& node, const Target& target)
      : node_(node),
        processors_(target.processors),
        take_(box_kernel("suppression/take_boxes")),
        strike_(box_kernel("suppression/strike_boxes")) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    std::vector all = ranking_.kernels(node_.operand(1), node_.operand(1)->shape()[2]);
    all.insert(all.end(), {take_, strike_, scan_.kernel(), list_});
    return all;
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return SuppressionLayout(node_, sizes, ranking_).bytes;
  }

  void plan(const NodePlanner& planner) const override {
    const SuppressionLayout layout(node_, planner.sizes, ranking_);
    if (layout.is_empty()) {
      planner.add(MemoryFill{planner.result(1), size_of(ElementType::kInt64)});
      return;
    }
    const Location scratch = planner.scratch();
    const RowExtents rows = layout.rows;
    planner.add_all(ranking_.launches(rows, rows.length, planner.operand(1),
                                      {scratch + layout.scores, scratch + layout.order},
                                      scratch + layout.sorting));
    plan_rounds(planner, layout);
    const Location counts = scratch + layout.counts;
    if (rows.count > 1) {
      planner.add_all(scan_.launches({1, rows.count}, counts, counts, scratch + layout.scanning));
    }
    planner.add(launch_of_threads(list_, rows.count * layout.most,
                                  {scratch + layout.taken_offsets, counts, planner.result(0),
                                   planner.result(1), rows.count, pack_divisors({layout.most})}));
  }

 private:
  [[nodiscard]] std::shared_ptr<const Kernel> box_kernel(const std::string& path) const {
    return configured_kernel(path,
                             declare_flag("kCentered", node_.as<SuppressOverlaps>()->centered));
  }

  void plan_rounds(const NodePlanner& planner, const SuppressionLayout& layout) const {
    const Location scratch = planner.scratch();
    const Locations memory = {planner.operand(0),
                              planner.operand(2),
                              planner.operand(3),
                              scratch + layout.scores,
                              scratch + layout.order,
                              scratch + layout.taken,
                              scratch + layout.taken_offsets,
                              scratch + layout.counts,
                              scratch + layout.earlier_counts};
    const auto [rows, length] = layout.rows;
    const std::int64_t threads = std::min(round_up(length, 32), kMostTakingThreads);
    const std::int64_t step = layout.round_length(processors_);
    for (std::int64_t begin = 0; begin < length; begin += step) {
      const std::int64_t end = std::min(begin + step, length);
      const Extents sizes = {layout.classes, length, layout.most, begin, end};
      planner.add(
          launch_of_threads(take_, rows * threads, {memory, sizes}, static_cast<int>(threads)));
      if (const std::int64_t blocks = ceil_div(length - end, kStrikingThreads); blocks > 0) {
        planner.add(launch_of_threads(strike_, rows * blocks * kStrikingThreads,
                                      {memory, sizes, pack_divisors({blocks})}, kStrikingThreads));
      }
    }
  }

  const Node& node_;
  int processors_;
  RowRanking ranking_{ElementType::kFloat32, /*largest=*/true, /*has_positions=*/true};
  RowScan scan_{ElementType::kInt64};
  std::shared_ptr<const Kernel> take_;
  std::shared_ptr<const Kernel> strike_;
  std::shared_ptr<const Kernel> list_ = configured_kernel("suppression/list_boxes", "");
};

}  // namespace

std::unique_ptr<Lowering> lower_suppression(const Node& node, const LoweringContext& context) {
  return std::make_unique<SuppressionLowering>(node, context.options.target);
}

}  // namespace fuseline::cuda
