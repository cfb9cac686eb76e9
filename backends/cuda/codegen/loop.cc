// Launches of kernels/codegen/loop.cuh and kernels/codegen/records.cuh.
#include <algorithm>

#include "backends/cuda/codegen/nest_kernel.h"

namespace fuseline::cuda {
namespace {

// As in kernels/codegen/loop.cuh.
constexpr int kLoopThreads = 256;
constexpr int kTilePacks = 8;
constexpr int kLoopTileRows = kLoopThreads / kTilePacks;

// The index space as [outer, rows, middle, columns], where an operand is contiguous along the rows.
struct LoopTiling {
  Dim outer;
  Dim rows;
  Dim middle;
  Dim columns;
};

std::optional<LoopTiling> find_tiling(const LoopNest& nest) {
  const int lane = nest.lane_axis();
  for (const Instruction& load : nest.instructions) {
    const Dim stride = load.index.stride(lane);
    if (load.kind != Instruction::Kind::kLoad || stride == 0 || stride == 1) continue;
    const auto rows =
        std::ranges::find_if(nest.kept, [&](int axis) { return load.index.stride(axis) == 1; });
    if (rows == nest.kept.end()) continue;
    return LoopTiling{nest.count({nest.kept.begin(), rows}), nest.count({*rows}),
                      nest.count({rows + 1, nest.kept.end() - 1}), nest.count({lane})};
  }
  return std::nullopt;
}

// The packs that a thread takes: enough loads in flight to cover the latency of memory.
int loop_unroll(const LoopNest& nest, int lanes) {
  constexpr int kLongBody = 64;
  constexpr int kMostLoadedBytes = 256;  // For each pack. Twice this leaves few registers free.
  int loaded_bytes = 0;
  for (const Instruction& load : nest.instructions) {
    if (load.kind == Instruction::Kind::kLoad) loaded_bytes += lanes * size_of(load.type);
  }
  if (nest.instructions.size() > kLongBody || loaded_bytes > kMostLoadedBytes) return 1;
  return lanes == 1 ? 4 : 2;
}

KernelFrame loop_frame(int unroll, bool may_tile) {
  KernelFrame frame = {.entry = "loop",
                       .header = "backends/cuda/kernels/codegen/loop.cuh",
                       .most_threads = kLoopThreads,
                       .unroll = unroll,
                       .parameters = "int64_t points",
                       .call = "run_loop(body, points);"};
  if (may_tile) {
    frame.parameters += ", int64_t rows, int64_t middle, int64_t columns";
    frame.call =
        "if (rows > 0) return run_tiled_loop(body, rows, middle, columns);\n  " + frame.call;
  }
  return frame;
}

KernelFrame records_frame(int threads) {
  return {.entry = "records",
          .header = "backends/cuda/kernels/codegen/records.cuh",
          .most_threads = threads,
          .unroll = 1,
          .parameters = "int64_t points",
          .call = absl::StrCat("run_records<", threads, ">(body, points);")};
}

class LoopLowering : public NestLowering {
 public:
  LoopLowering(const LoopNest& nest, const LoweringContext& context, int threads,
               std::optional<LoopTiling> tiling)
      : NestLowering(nest, context,
                     [&](const PackLayout& layout) {
                       return nest.staged.empty()
                                  ? loop_frame(loop_unroll(nest, layout.lanes), tiling.has_value())
                                  : records_frame(threads);
                     }),
        points_(nest.count(nest.kept)),
        threads_(threads),
        tiling_(std::move(tiling)) {}

  void plan(const NodePlanner& planner) const override {
    const NestKernel& kernel = kernel_for(planner.sizes);
    const std::int64_t per_thread = kernel.layout.lanes * std::int64_t{kernel.unroll};
    const std::int64_t points = points_.evaluate(planner.sizes);
    if (points == 0) return;
    std::int64_t blocks = ceil_div(points, threads_ * per_thread);
    std::vector<Argument> arguments = {points};
    if (tiling_) {
      const std::int64_t rows = tiling_->rows.evaluate(planner.sizes);
      const std::int64_t middle = tiling_->middle.evaluate(planner.sizes);
      const std::int64_t columns = tiling_->columns.evaluate(planner.sizes);
      const std::int64_t tiles = tiling_->outer.evaluate(planner.sizes) * middle *
                                 ceil_div(rows, kLoopTileRows) *
                                 ceil_div(columns, kTilePacks * per_thread);
      // Tiles that are mostly empty cost more than they save.
      const bool is_tiled = tiles <= 3 * blocks;
      if (is_tiled) blocks = tiles;
      arguments.insert(arguments.end(), {is_tiled ? rows : 0, middle, columns});
    }
    planner.add(kernel.launch(planner, std::move(arguments), blocks, threads_));
  }

 private:
  Dim points_;
  int threads_;
  std::optional<LoopTiling> tiling_;
};

}  // namespace

std::unique_ptr<Lowering> lower_loop(const LoopNest& nest, const LoweringContext& context) {
  if (nest.staged.empty()) {
    return std::make_unique<LoopLowering>(nest, context, kLoopThreads, find_tiling(nest));
  }
  return std::make_unique<LoopLowering>(nest, context, record_threads(nest), std::nullopt);
}

}  // namespace fuseline::cuda
