// TopK narrows each row down to its best candidates for as long as that at least halves it, and
// sorts the rest. kernels/top_k has the steps.
#include "backends/cuda/simple/top_k.h"

#include <algorithm>
#include <array>
#include <bit>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/plan/divisor.h"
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

}  // namespace

// The launches for one set of sizes. Candidates are a pair of locations: values and positions.
class RowRanking::Planner {
 public:
  Planner(const RowRanking& ranking, RowExtents rows, std::int64_t count, Location input,
          Locations results, Location scratch)
      : ranking_(ranking),
        count_(count),
        rows_(rows),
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
    return {reserve(rows_.count * length * ranking_.element_bytes_),
            reserve(rows_.count * length * ranking_.position_bytes_)};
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
    advance(ranking_.keep_first_, parts.count == 1 ? results_ : reserve_candidates(parts.count),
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
    advance(ranking_.keep_best_, reserve_candidates(kept), kept, rows_.count * parts * 32 * warps,
            32 * warps, {pack_divisors({parts}), static_cast<std::int32_t>(count_)})
        .shared_bytes = static_cast<int>(count_) * size_of(ElementType::kUInt16);
  }

  void sort_short_rows() {
    const std::int32_t row_bits = std::bit_width(static_cast<unsigned>(rows_.length - 1));
    const std::int64_t entries = std::max(1 << row_bits, 1024);
    const std::int64_t threads = entries / kSortedByAThread;
    advance(ranking_.sort_, results_, count_, ceil_div(rows_.count << row_bits, entries) * threads,
            threads, {row_bits})
        .shared_bytes =
        static_cast<int>(entries + threads) * 2 * std::max(ranking_.element_bytes_, 2);
  }

  void sort_by_digits() {
    const std::int64_t tiles = ceil_div(rows_.length, kRadixTile);
    const RowExtents tallies = {rows_.count, kRadixDigits * tiles};
    const std::int64_t threads = tallies.count * tallies.length;
    const Location counts = reserve(threads * size_of(ElementType::kInt64));
    const Location totals = reserve(RowScan::scratch_bytes(tallies));
    std::array<Locations, 2> buffers;  // They take turns.
    for (int byte = 0; byte < ranking_.element_bytes_; ++byte) {
      const bool is_last = byte + 1 == ranking_.element_bytes_;
      if (byte < 2 && !is_last) buffers.at(byte) = reserve_candidates(rows_.length);
      const std::int64_t kept = is_last ? count_ : rows_.length;
      const std::int32_t shift = byte * kRadixBits;
      launches.push_back(launch_of_threads(
          ranking_.count_, threads,
          {current_[0], counts, row_sizes(kept), pack_divisors({tiles}), shift}, kRadixDigits));
      std::ranges::move(ranking_.scan_.launches(tallies, counts, counts, totals),
                        std::back_inserter(launches));
      advance(ranking_.move_, is_last ? results_ : buffers.at(byte % 2), kept, threads,
              kRadixDigits, {pack_divisors({tiles}), shift, counts});
    }
  }

  const RowRanking& ranking_;
  std::int64_t count_;
  RowExtents rows_;
  Locations current_;  // The input has no positions, and stands in their place.
  Locations results_;
  Location scratch_;
};

RowRanking::RowRanking(ElementType type, bool largest, bool has_positions)
    : element_bytes_(size_of(type)),
      position_bytes_(has_positions ? size_of(ElementType::kInt64) : 0),
      declarations_(declare_type("Element", type) + declare_flag("kLargest", largest) +
                    declare_flag("kHasPositions", has_positions)),
      keep_first_(configured_kernel("top_k/keep_first", declarations_)),
      keep_best_(configured_kernel("top_k/keep_best", declarations_)),
      sort_(configured_kernel("top_k/sort_short_rows", declarations_)),
      count_(configured_kernel("top_k/count_digits", declarations_)),
      move_(configured_kernel("top_k/move_by_digit", declarations_)) {}

std::vector<std::shared_ptr<const Kernel>> RowRanking::kernels(const Value* input,
                                                               const Dim& count) const {
  if (count == 1) return {keep_first_};
  if (!count.is_constant() || !is_static(input->shape())) {
    return {keep_first_, keep_best_, sort_, count_, move_, scan_.kernel()};
  }
  std::vector<std::shared_ptr<const Kernel>> used;
  std::ranges::transform(launches(row_extents(input, {}), count.constant(), {}, Locations(2), {}),
                         std::back_inserter(used), &KernelLaunch::kernel);
  return used;
}

std::int64_t RowRanking::scratch_bytes(RowExtents rows, std::int64_t count) const {
  return Planner(*this, rows, count, {}, Locations(2), {}).scratch_bytes;
}

std::vector<KernelLaunch> RowRanking::launches(RowExtents rows, std::int64_t count, Location input,
                                               Locations results, Location scratch) const {
  return Planner(*this, rows, count, input, std::move(results), scratch).launches;
}

namespace {

class TopKLowering final : public Lowering {
 public:
  explicit TopKLowering(const Node& node)
      : node_(node),
        op_(*node.as<TopK>()),
        ranking_(node.operand(0)->element(), op_.largest, node.result(1)->is_used()) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return ranking_.kernels(node_.operand(0), op_.count);
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return ranking_.scratch_bytes(row_extents(node_.operand(0), sizes), op_.count.evaluate(sizes));
  }

  void plan(const NodePlanner& planner) const override {
    planner.add_all(ranking_.launches(
        row_extents(node_.operand(0), planner.sizes), op_.count.evaluate(planner.sizes),
        planner.operand(0), {planner.result(0), planner.result(1)},
        scratch_bytes(planner.sizes) > 0 ? planner.scratch() : Location()));
  }

 private:
  const Node& node_;
  const TopK& op_;
  RowRanking ranking_;
};

}  // namespace

std::unique_ptr<Lowering> lower_top_k(const Node& node) {
  return std::make_unique<TopKLowering>(node);
}

}  // namespace fuseline::cuda
