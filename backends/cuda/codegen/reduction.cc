// Launches of kernels/codegen/reduce.cuh, or for short rows those of short_rows.cc.
#include <algorithm>

#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/nest_kernel.h"

namespace fuseline::cuda {
namespace {

// As in kernels/codegen/team.cuh and kernels/codegen/reduce.cuh.
constexpr std::int64_t kMostReduceThreads = 512;
enum class ReduceStage : std::uint8_t { kWhole, kSplit, kMerge };

constexpr std::int64_t kLeastReduceThreads = 128;
constexpr std::int64_t kMostClusterProcessors = 8;
// A thread's part of a split: enough packs to dwarf the merge that follows them.
constexpr std::int64_t kPacksPerSplit = 32;
constexpr std::int64_t kSplitsPerThread = 4;
// How far ahead long rows are prefetched. At twice this, L2 drops them before they are read.
constexpr std::int64_t kPrefetchBytes = 7 << 20;

// A reduction, counted in packs.
struct ReduceWork {
  std::int64_t rows;
  std::int64_t length;
  bool columns;
  std::int64_t packs_per_sector;
  std::int64_t unroll;
  std::int64_t largest_team;
  std::int64_t edges = 0;  // The most that a row has. Each takes a thread.
};

struct ReduceGeometry {
  std::int64_t team;
  std::int64_t teams;  // In a block, or 1 if a team is a cluster of blocks.
  std::int64_t splits = 1;

  [[nodiscard]] int cluster() const { return static_cast<int>(ceil_div(team, kMostReduceThreads)); }
  [[nodiscard]] int threads() const { return static_cast<int>(team * teams / cluster()); }
  [[nodiscard]] std::int64_t blocks(const ReduceWork& work) const {
    return ceil_div(work.rows, teams) * cluster();
  }
};

// Teams that cover a row in one tile if they can, with at least `side_by_side` of them in a block.
ReduceGeometry fit_teams(const ReduceWork& work, std::int64_t side_by_side) {
  std::int64_t team = threads_for(work.length, work.unroll);
  if (!work.columns) {
    team = std::max(team, std::min(power_of_two_above(work.length), work.packs_per_sector));
    team = std::max(team, power_of_two_above(work.edges));
  }
  team = std::min(team, work.largest_team / side_by_side);
  return {team, std::max(side_by_side, kLeastReduceThreads / team)};
}

ReduceGeometry choose_geometry(const ReduceWork& work, bool may_split, std::int64_t processors) {
  // Across columns a warp reads most at once, but few columns are better spread over more blocks.
  std::int64_t side_by_side =
      work.columns ? std::min<std::int64_t>(power_of_two_above(work.rows), 32) : 1;
  ReduceGeometry wide = fit_teams(work, side_by_side);
  ReduceGeometry whole = wide;
  while (whole.blocks(work) < processors * 3 / 4 && side_by_side > work.packs_per_sector) {
    side_by_side /= 2;
    whole = fit_teams(work, side_by_side);
  }
  const bool is_long = work.length > whole.team * kPacksPerSplit && work.length > 8 * work.rows;
  if (!may_split || !is_long || whole.blocks(work) >= 8 * processors) return whole;

  // Whole waves of blocks. Merging a block of columns takes long, so those get as few as fill the
  // GPU.
  const std::int64_t pieces = wide.blocks(work) * (work.length / (wide.team * kPacksPerSplit));
  const bool has_few_columns = work.columns && wide.blocks(work) <= processors / 4;
  const std::int64_t waves =
      std::min<std::int64_t>(power_of_two_above(pieces / processors), has_few_columns ? 4 : 32);
  wide.splits = std::max<std::int64_t>(processors * waves / wide.blocks(work), 2);
  return wide;
}

// Whether a thread needs at most 64 registers, so that two of the largest blocks run side by side.
bool is_light(const LoopNest& nest, int lanes, int unroll) {
  constexpr int kMostDataWords = 32;
  constexpr std::size_t kMostInstructions = 48;
  int words = 0;
  for (const Instruction& instruction : nest.instructions) {
    if (size_of(instruction.type) > 4) return false;
    if (instruction.is_early) words += unroll * ceil_div(lanes * size_of(instruction.type), 4);
    if (instruction.kind == Instruction::Kind::kAccumulator && nest.is_last_axis_kept)
      words += 2 * lanes;
  }
  return words <= kMostDataWords && nest.instructions.size() <= kMostInstructions;
}

// How a kernel takes its rows, whatever their sizes.
struct RowTiling {
  int unroll;
  std::int64_t largest_team;
  bool is_one_tile;
  bool is_light;
  std::int64_t full_team = 0;  // Set if every row is exactly one tile of such a team.
};

// Counting packs takes a third of the instructions of a norm over a thousand values. So a row of a
// fixed length is shared out evenly, where a small change of the tile allows.
RowTiling with_full_tile(RowTiling tiling, const LoopNest& nest, const PackLayout& layout) {
  constexpr int kSectorBytes = 32;
  if (!tiling.is_one_tile || nest.passes() == 1 || layout.ragged) return tiling;
  const std::int64_t length = nest.count(nest.reduced).constant();
  const std::int64_t usual = threads_for(length / layout.lanes, tiling.unroll);
  for (const std::int64_t team : {usual, usual / 2}) {
    if (team * layout.lanes < kSectorBytes || team > kMostReduceThreads ||
        length % (team * layout.lanes) != 0) {
      continue;
    }
    const auto unroll = static_cast<int>(length / (team * layout.lanes));
    if (unroll > 0 && (team == usual || is_light(nest, layout.lanes, unroll))) {
      return {unroll, tiling.largest_team, true, tiling.is_light, team};
    }
  }
  return tiling;
}

// A thread takes at least four packs, and more of narrow ones. A body of several passes reads a row
// only once if one tile holds it. For a row too long for a block, threads therefore take twice as
// much if they have room, and then a team is a cluster of blocks.
RowTiling choose_tiling(const LoopNest& nest, const PackLayout& layout, const Target& target) {
  const int lanes = layout.lanes;
  const Dim length = nest.count(nest.reduced);
  const bool is_known = length.is_constant() && !nest.is_last_axis_kept;
  int unroll = std::max(4, (nest.passes() > 1 ? 16 : 8) / lanes);
  const auto holds_row = [&](std::int64_t threads) {
    return is_known && length.constant() <= threads * unroll * lanes;
  };
  const auto wants_more = [&] {
    return nest.passes() > 1 && !nest.is_last_axis_kept && !holds_row(kMostReduceThreads);
  };
  if (wants_more() && is_light(nest, lanes, 2 * unroll)) unroll *= 2;
  const bool light = is_light(nest, lanes, unroll);
  const bool may_cluster = target.has_clusters && wants_more();
  // The merge of a block of columns is serial, and so shorter in a smaller one.
  std::int64_t team = kMostReduceThreads / (nest.is_last_axis_kept ? 2 : 1);
  if (may_cluster) team *= kMostClusterProcessors * (light ? 2 : 1);
  return {unroll, team, holds_row(team), light};
}

// The last relief is a multiprocessor's registers for one block, but the largest clusters fit only
// with two on each.
std::string fewest_blocks(const RowTiling& tiling) {
  if (tiling.full_team == 0 && tiling.largest_team > kMostClusterProcessors * kMostReduceThreads)
    return "2";
  return absl::StrCat("kRelief > 3 ? 1 : ", tiling.is_light ? 2 : 0);
}

KernelFrame packed_frame(const LoopNest& nest, const PackLayout& layout, const Target& target) {
  const RowTiling tiling = with_full_tile(choose_tiling(nest, layout, target), nest, layout);
  const std::string row = tiling.full_team == 0 ? "reduced, team"
                                                : absl::StrCat(nest.count(nest.reduced).constant(),
                                                               ", ", tiling.full_team);
  return {.entry = "reduction",
          .header = "backends/cuda/kernels/codegen/reduce.cuh",
          .most_threads = kMostReduceThreads,
          .fewest_blocks = fewest_blocks(tiling),
          .unroll = tiling.unroll,
          .largest_team = tiling.largest_team,
          .parameters =
              "int64_t kept, int64_t reduced, int team, int rows_ahead, ReduceStage stage, "
              "int splits, void* scratch",
          .call = absl::Substitute("reduce(body, {kept, $0, rows_ahead, stage, splits, scratch});",
                                   row),
          .traits = absl::Substitute(
              "  static constexpr bool kOneTile = $0;\n  static constexpr int kMostBlocks = $1;\n"
              "  static constexpr bool kFullTile = $2;\n",
              tiling.is_one_tile, ceil_div(tiling.largest_team, kMostReduceThreads),
              tiling.full_team > 0),
          .reliefs = 4};
}

class ReductionLowering : public NestLowering {
 public:
  ReductionLowering(const LoopNest& nest, const LoweringContext& context)
      : NestLowering(nest, context,
                     [&](const PackLayout& layout) {
                       return layout.staging
                                  ? short_rows_frame(*layout.staging, nest.count(nest.reduced))
                                  : packed_frame(nest, layout, context.options.target);
                     }),
        kept_(nest.count(nest.kept)),
        reduced_(nest.count(nest.reduced)),
        columns_(nest.is_last_axis_kept),
        may_split_(nest.passes() == 1),
        processors_(context.options.target.processors) {
    for (const Instruction& instruction : nest.instructions) {
      if (instruction.kind == Instruction::Kind::kLoad && !instruction.is_shared) {
        element_bytes_ = std::max(element_bytes_, size_of(instruction.type));
      }
      if (instruction.is_early) bytes_per_index_ += size_of(instruction.type);
      // No accumulator is larger than the moments of its type.
      if (instruction.kind == Instruction::Kind::kAccumulator) {
        total_bytes_ += instruction.type == ElementType::kFloat64 ? 32 : 16;
      }
    }
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    if (kernel_for(sizes).layout.staging) return 0;
    const std::int64_t splits = choose_geometry(work_for(sizes), may_split_, processors_).splits;
    return splits > 1 ? kept_.evaluate(sizes) * splits * total_bytes_ : 0;
  }

  void plan(const NodePlanner& planner) const override {
    const NestKernel& kernel = kernel_for(planner.sizes);
    if (kernel.layout.staging) {
      planner.add(short_rows_launch(kernel, *kernel.layout.staging, planner,
                                    kept_.evaluate(planner.sizes), reduced_.evaluate(planner.sizes),
                                    processors_));
    } else {
      plan_packed(planner, kernel);
    }
  }

 private:
  void plan_packed(const NodePlanner& planner, const NestKernel& kernel) const {
    const ReduceWork work = work_for(planner.sizes);
    const ReduceGeometry geometry = choose_geometry(work, may_split_, processors_);
    const auto splits = static_cast<std::int32_t>(geometry.splits);
    const auto launch = [&](ReduceStage stage, const ReduceGeometry& shape) {
      KernelLaunch step =
          kernel.launch(planner,
                        {kept_.evaluate(planner.sizes), reduced_.evaluate(planner.sizes),
                         static_cast<std::int32_t>(shape.team), rows_ahead(planner.sizes, shape),
                         static_cast<std::int32_t>(stage), splits,
                         splits > 1 ? Argument(planner.scratch()) : Argument(std::int64_t{0})},
                        shape.blocks(work), shape.threads());
      step.grid[1] = static_cast<int>(shape.splits);
      step.cluster = shape.cluster();
      planner.add(std::move(step));
    };
    launch(splits > 1 ? ReduceStage::kSplit : ReduceStage::kWhole, geometry);
    if (splits > 1) {
      launch(
          ReduceStage::kMerge,
          fit_teams({work.rows, splits, work.columns, 1, kSplitsPerThread, work.largest_team}, 1));
    }
  }

  [[nodiscard]] ReduceWork work_for(const Sizes& sizes) const {
    constexpr int kSectorBytes = 32;
    const NestKernel& kernel = kernel_for(sizes);
    const PackLayout& layout = kernel.layout;
    const int lanes = layout.lanes;
    const std::int64_t reduced = reduced_.evaluate(sizes);
    return {kept_.evaluate(sizes) / (columns_ ? lanes : 1),
            reduced / (columns_ ? 1 : lanes),
            columns_,
            ceil_div(kSectorBytes, lanes * element_bytes_),
            kernel.unroll,
            kernel.largest_team,
            layout.ragged ? 2 * lanes : 0};
  }

  [[nodiscard]] std::int32_t rows_ahead(const Sizes& sizes, const ReduceGeometry& geometry) const {
    const std::int64_t row_bytes = reduced_.evaluate(sizes) * bytes_per_index_;
    if (geometry.team < kMostReduceThreads || row_bytes == 0) return 0;
    return static_cast<std::int32_t>(kPrefetchBytes / row_bytes);
  }

  Dim kept_;
  Dim reduced_;
  bool columns_;
  bool may_split_;
  int processors_;
  int element_bytes_ = 1;
  int bytes_per_index_ = 0;  // What an index loads for its row alone.
  std::int64_t total_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Lowering> lower_reduction(const LoopNest& nest, const LoweringContext& context) {
  return std::make_unique<ReductionLowering>(nest, context);
}

}  // namespace fuseline::cuda
