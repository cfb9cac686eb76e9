// TopK narrows each row down to its best candidates for as long as that at least halves it, and
// sorts the rest. kernels/top_k has the steps.
#include <algorithm>
#include <array>
#include <bit>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/plan/divisor.h"
#include "backends/cuda/simple/cumulative_sum.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "ops/indexing.h"

namespace fuseline::cuda {
namespace {

// Of the kernels.
constexpr std::int64_t kKeysOfAWarp = 1024;
constexpr std::int64_t kMostSelectingWarps = 8;
constexpr std::int64_t kLongestShortRow = 4096;
constexpr std::int64_t kSortedByAThread = 8;
constexpr std::int64_t kRadixTile = 4096;
constexpr int kRadixBits = 8;
constexpr int kRadixDigits = 1 << kRadixBits;

struct TopKKernels {
  explicit TopKKernels(const Node& node)
      : declarations(declare_type("Element", node.operand(0)->element()) +
                     declare_flag("kLargest", node.as<TopK>()->largest)) {}

  std::string declarations;
  std::shared_ptr<const Kernel> keep_first = configured_kernel("top_k/keep_first", declarations);
  std::shared_ptr<const Kernel> keep_best = configured_kernel("top_k/keep_best", declarations);
  std::shared_ptr<const Kernel> sort = configured_kernel("top_k/sort_short_rows", declarations);
  std::shared_ptr<const Kernel> count = configured_kernel("top_k/count_digits", declarations);
  std::shared_ptr<const Kernel> move = configured_kernel("top_k/move_by_digit", declarations);
  RowScan scan{ElementType::kInt64};
};

// The launches for one set of sizes. Candidates are a pair of locations: values and positions.
class TopKSteps {
 public:
  TopKSteps(const TopKKernels& kernels, const Node& node, const Sizes& sizes, Location input,
            Locations results, Location scratch)
      : kernels_(kernels),
        element_bytes_(size_of(node.operand(0)->element())),
        count_(node.as<TopK>()->count.evaluate(sizes)),
        rows_(row_extents(node.operand(0), sizes)),
        current_{input, input},
        results_(std::move(results)),
        scratch_(scratch) {
    if (rows_.count == 0 || count_ == 0) return;
    if (count_ == 1) {
      do keep_firsts();
      while (rows_.length > 1);
      return;
    }
    while (gains_by_selecting()) keep_best();
    rows_.length <= kLongestShortRow ? sort_short_rows() : sort_by_digits();
  }

  std::vector<KernelLaunch> launches;
  std::int64_t scratch_bytes = 0;

 private:
  Location reserve(std::int64_t bytes) {
    return scratch_ + std::exchange(scratch_bytes, scratch_bytes + round_up(bytes, 256));
  }

  Locations reserve_candidates(std::int64_t length) {
    return {reserve(rows_.count * length * element_bytes_),
            reserve(rows_.count * length * size_of(ElementType::kInt64))};
  }

  // The argument for RowSizes.
  [[nodiscard]] Extents row_sizes(std::int64_t kept) const {
    return {rows_.count, rows_.length, kept, static_cast<std::int64_t>(current_[0] == current_[1])};
  }

  // A launch that leaves rows of `kept` candidates in `to`.
  KernelLaunch& advance(const std::shared_ptr<const Kernel>& kernel, const Locations& to,
                        std::int64_t kept, std::int64_t threads, std::int64_t block_threads,
                        std::vector<Argument> arguments) {
    arguments.insert(arguments.begin(), {current_, to, row_sizes(kept)});
    current_ = to;
    rows_.length = kept;
    return launches.emplace_back(
        launch_of_threads(kernel, threads, std::move(arguments), static_cast<int>(block_threads)));
  }

  void keep_firsts() {
    const RowParts parts(rows_, 1 << 30);
    advance(kernels_.keep_first, parts.count == 1 ? results_ : reserve_candidates(parts.count),
            parts.count, rows_.count * parts.count * parts.lanes, 128,
            {pack_divisors({parts.count}), static_cast<std::int32_t>(parts.length), parts.lanes});
  }

  [[nodiscard]] bool gains_by_selecting() const {
    return rows_.length > kKeysOfAWarp / 4 && 2 * count_ <= rows_.length &&
           2 * count_ <= kMostSelectingWarps * kKeysOfAWarp;
  }

  void keep_best() {
    const std::int64_t warps = std::min(ceil_div(rows_.length, kKeysOfAWarp), kMostSelectingWarps);
    const std::int64_t part_length = warps * kKeysOfAWarp;
    const std::int64_t parts = ceil_div(rows_.length, part_length);
    const std::int64_t kept =
        rows_.length / part_length * count_ + std::min(rows_.length % part_length, count_);
    advance(kernels_.keep_best, reserve_candidates(kept), kept, rows_.count * parts * 32 * warps,
            32 * warps, {pack_divisors({parts}), static_cast<std::int32_t>(count_)})
        .shared_bytes = static_cast<int>(count_) * size_of(ElementType::kUInt16);
  }

  void sort_short_rows() {
    const std::int32_t row_bits = std::bit_width(static_cast<unsigned>(rows_.length - 1));
    const std::int64_t entries = std::max(1 << row_bits, 1024);
    const std::int64_t threads = entries / kSortedByAThread;
    advance(kernels_.sort, results_, count_, ceil_div(rows_.count << row_bits, entries) * threads,
            threads, {row_bits})
        .shared_bytes = static_cast<int>(entries + threads) * 2 * std::max(element_bytes_, 2);
  }

  void sort_by_digits() {
    const std::int64_t tiles = ceil_div(rows_.length, kRadixTile);
    const RowExtents tallies = {rows_.count, kRadixDigits * tiles};
    const std::int64_t threads = tallies.count * tallies.length;
    const Location counts = reserve(threads * size_of(ElementType::kInt64));
    const Location totals = reserve(RowScan::scratch_bytes(tallies));
    std::array<Locations, 2> buffers;  // They take turns.
    for (int byte = 0; byte < element_bytes_; ++byte) {
      const bool is_last = byte + 1 == element_bytes_;
      if (byte < 2 && !is_last) buffers.at(byte) = reserve_candidates(rows_.length);
      const std::int64_t kept = is_last ? count_ : rows_.length;
      const std::int32_t shift = byte * kRadixBits;
      launches.push_back(launch_of_threads(
          kernels_.count, threads,
          {current_[0], counts, row_sizes(kept), pack_divisors({tiles}), shift}, kRadixDigits));
      std::ranges::move(kernels_.scan.launches(tallies, counts, counts, totals),
                        std::back_inserter(launches));
      advance(kernels_.move, is_last ? results_ : buffers.at(byte % 2), kept, threads, kRadixDigits,
              {pack_divisors({tiles}), shift, counts});
    }
  }

  const TopKKernels& kernels_;
  int element_bytes_;
  std::int64_t count_;
  RowExtents rows_;
  Locations current_;  // The input has no positions, and stands in their place.
  Locations results_;
  Location scratch_;
};

class TopKLowering final : public Lowering {
 public:
  explicit TopKLowering(const Node& node) : node_(node), kernels_(node) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    const Dim& count = node_.as<TopK>()->count;
    if (count == 1) return {kernels_.keep_first};
    if (!count.is_constant() || !is_static(node_.operand(0)->shape())) {
      return {kernels_.keep_first, kernels_.keep_best, kernels_.sort,
              kernels_.count,      kernels_.move,      kernels_.scan.kernel()};
    }
    std::vector<std::shared_ptr<const Kernel>> used;
    std::ranges::transform(unplaced_steps({}).launches, std::back_inserter(used),
                           &KernelLaunch::kernel);
    return used;
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return unplaced_steps(sizes).scratch_bytes;
  }

  void plan(const NodePlanner& planner) const override {
    TopKSteps steps(kernels_, node_, planner.sizes, planner.operand(0),
                    {planner.result(0), planner.result(1)},
                    scratch_bytes(planner.sizes) > 0 ? planner.scratch() : Location());
    for (KernelLaunch& launch : steps.launches) planner.add(std::move(launch));
  }

 private:
  [[nodiscard]] TopKSteps unplaced_steps(const Sizes& sizes) const {
    return {kernels_, node_, sizes, {}, Locations(2), {}};
  }

  const Node& node_;
  TopKKernels kernels_;
};

}  // namespace

std::unique_ptr<Lowering> lower_top_k(const Node& node) {
  return std::make_unique<TopKLowering>(node);
}

}  // namespace fuseline::cuda
