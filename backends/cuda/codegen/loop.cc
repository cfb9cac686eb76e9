// Launches of kernels/codegen/loop.cuh and kernels/codegen/records.cuh.
#include <algorithm>

#include "backends/cuda/codegen/fields.h"
#include "backends/cuda/codegen/nest_lowering.h"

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
  if (nest.instructions.size() > kLongBody) return 1;
  return lanes == 1 ? 4 : 2;
}

KernelFrame loop_frame(int unroll, bool may_tile) {
  KernelFrame frame = {.entry = "loop",
                       .header = "backends/cuda/kernels/codegen/loop.cuh",
                       .most_threads = kLoopThreads,
                       .unroll = unroll,
                       .parameters = "int64_t places",
                       .call = "run_loop(body, places);"};
  if (may_tile) {
    frame.parameters += ", int64_t rows, int64_t middle, int64_t columns";
    frame.call =
        "if (rows > 0) return run_tiled_loop(body, rows, middle, columns);\n  " + frame.call;
  }
  return frame;
}

class LoopLowering : public NestLowering {
 public:
  LoopLowering(const LoopNest& nest, const LoweringContext& context,
               std::optional<LoopTiling> tiling)
      : NestLowering(nest, context,
                     [&](const PackLayout& layout) {
                       return loop_frame(loop_unroll(nest, layout.lanes), tiling.has_value());
                     }),
        places_(nest.count(nest.kept)),
        tiling_(std::move(tiling)) {}

  void plan(const NodePlanner& planner) const override {
    const NestKernel& kernel = kernel_for(planner.sizes);
    const std::int64_t per_thread = kernel.layout.lanes * std::int64_t{kernel.unroll};
    const std::int64_t places = places_.evaluate(planner.sizes);
    if (places == 0) return;
    std::int64_t blocks = ceil_div(places, kLoopThreads * per_thread);
    std::vector<Argument> arguments = {places};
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
    planner.add(kernel.launch(planner, std::move(arguments), blocks, kLoopThreads));
  }

 private:
  Dim places_;
  std::optional<LoopTiling> tiling_;
};

KernelFrame records_frame(int threads) {
  return {.entry = "records",
          .header = "backends/cuda/kernels/codegen/records.cuh",
          .most_threads = threads,
          .unroll = 1,
          .parameters = "int64_t places",
          .call = absl::StrCat("run_records<", threads, ">(body, places);")};
}

class RecordsLowering : public NestLowering {
 public:
  RecordsLowering(const LoopNest& nest, const LoweringContext& context, int threads)
      : NestLowering(nest, context,
                     [&](const PackLayout& /*layout*/) { return records_frame(threads); }),
        places_(nest.count(nest.kept)),
        threads_(threads) {}

  void plan(const NodePlanner& planner) const override {
    const std::int64_t places = places_.evaluate(planner.sizes);
    if (places == 0) return;
    planner.add(
        kernel_for(planner.sizes).launch(planner, {places}, ceil_div(places, threads_), threads_));
  }

 private:
  Dim places_;
  int threads_;
};

}  // namespace

std::unique_ptr<Lowering> lower_loop(const LoopNest& nest, const LoweringContext& context) {
  if (!nest.staged.empty()) {
    return std::make_unique<RecordsLowering>(nest, context, record_threads(nest));
  }
  return std::make_unique<LoopLowering>(nest, context, find_tiling(nest));
}

}  // namespace fuseline::cuda
