// Launches of kernels/matmul/kernel.cuh.
#include <algorithm>
#include <limits>
#include <map>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/matmul/source.h"

namespace fuseline::cuda {
namespace {

class FusedMatmulLowering final : public Lowering {
 public:
  FusedMatmulLowering(const Graph& graph, const PassOptions& options)
      : body_(analyze_matmuls(graph)), target_(options.target) {
    for (int form = 0; form < std::ssize(matmul_forms()); ++form) {
      if (!body_.rows.is_constant() || form == tiling_for(body_.rows.constant()).form) {
        kernels_[form] = write_matmul_kernel(graph, body_, matmul_forms()[form], options.precision);
      }
    }
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    std::vector<std::shared_ptr<const Kernel>> all;
    for (const auto& [form, written] : kernels_) all.push_back(written.kernel);
    return all;
  }

  void plan(const NodePlanner& planner) const override {
    constexpr std::int64_t kMostCounted = std::numeric_limits<int>::max() - (1 << 20);
    const std::int64_t rows = body_.rows.evaluate(planner.sizes);
    const MatmulTiling tiling = tiling_for(rows);
    if (std::max(rows, tiling.tiles()) > kMostCounted) {
      exhausted("a matmul of ", rows, " rows is too large");
    }
    planner.add(KernelLaunch{.kernel = kernels_.at(tiling.form).kernel,
                             .grid = {tiling.blocks, 1, 1},
                             .threads = matmul_forms()[tiling.form].threads(),
                             .cluster = tiling.cluster,
                             .shared_bytes = tiling.shared_bytes,
                             .is_dependent_launch = true,
                             .arguments = {maps(planner, tiling, rows), tensors(planner),
                                           shape(planner, tiling, rows)}});
  }

 private:
  [[nodiscard]] MatmulTiling tiling_for(std::int64_t rows) const {
    return choose_matmul_tiling(body_, std::max<std::int64_t>(rows, 1), target_);
  }

  // The rest of a tile's lines hold whatever they held, and their sums are dropped.
  static int loaded_rows(const MatmulTiling& tiling, std::int64_t rows) {
    return static_cast<int>(std::min<std::int64_t>(matmul_forms()[tiling.form].tile_rows(), rows));
  }

  [[nodiscard]] TensorMap map_of(Location base, std::int64_t lines, std::int64_t length,
                                 int box_lines) const {
    const int bytes = size_of(body_.type);
    return {.base = base,
            .element_bytes = bytes,
            .extents = {length, lines},
            .strides = {length * bytes},
            .box = {kMatmulLineBytes / bytes, box_lines},
            .swizzle_bytes = kMatmulLineBytes,
            .rounds_to_tf32 = body_.type == ElementType::kFloat32};
  }

  [[nodiscard]] TensorMaps maps(const NodePlanner& planner, const MatmulTiling& tiling,
                                std::int64_t rows) const {
    TensorMaps all;
    for (const MatmulBody::Section& section : body_.sections) {
      all.push_back(map_of(planner.operand(section.matmuls.front()->operand(0)->index()), rows,
                           body_.depth, loaded_rows(tiling, rows)));
      for (const Node* matmul : section.matmuls) {
        const Value* weights = matmul->operand(1);
        all.push_back(map_of(planner.operand(weights->index()), weights->shape()[0].constant(),
                             weights->shape()[1].constant(), tiling.box_width));
      }
    }
    return all;
  }

  [[nodiscard]] Locations tensors(const NodePlanner& planner) const {
    Locations all;
    for (const MatmulBody::Section& section : body_.sections) {
      for (const MatmulSide& side : section.sides) {
        all.push_back(planner.operand(side.value->index()));
      }
      for (const int output : section.outputs) all.push_back(planner.result(output));
    }
    return all;
  }

  // Whether they are there before the plan's first kernel starts, which waits for all earlier work.
  [[nodiscard]] bool has_final_weights(const NodePlanner& planner) const {
    return std::ranges::all_of(body_.sections, [&](const MatmulBody::Section& section) {
      return std::ranges::all_of(section.matmuls, [&](const Node* matmul) {
        const Space space = planner.operand(matmul->operand(1)->index()).space;
        return space == Space::kInput || space == Space::kConstant;
      });
    });
  }

  // Beside full processors, the blocks of a short kernel would crowd onto the first to come free.
  // Another matmul gains more by fetching its weights meanwhile.
  [[nodiscard]] bool starts_next_early(const Node& node, const MatmulTiling& tiling) const {
    const bool leaves_room =
        matmul_forms()[tiling.form].blocks_per_processor > 1 && tiling.blocks <= target_.processors;
    const auto feeds_only_matmuls = [](const Value* result) {
      return std::ranges::all_of(result->users(), [](const Node* user) {
        return fusion_body(*user, kMatmulFusion) != nullptr;
      });
    };
    return leaves_room || tiling.tiles() * tiling.cluster > 2L * tiling.blocks ||
           std::ranges::any_of(node.results(), feeds_only_matmuls);
  }

  // The Shape of kernels/matmul/work.cuh.
  [[nodiscard]] Extents shape(const NodePlanner& planner, const MatmulTiling& tiling,
                              std::int64_t rows) const {
    constexpr std::int64_t kMostPrefetchedSteps = 48;
    const std::int64_t steps = matmul_steps(body_);
    const std::int64_t early_steps =
        has_final_weights(planner) ? std::min<std::int64_t>(steps, tiling.stages) : 0;
    const int lines = loaded_rows(tiling, rows) + tiling.boxes * tiling.box_width;
    Extents fields = {rows,
                      steps,
                      tiling.width,
                      tiling.boxes,
                      tiling.box_width,
                      std::int64_t{lines} * kMatmulLineBytes,
                      tiling.stages,
                      steps / tiling.stages,
                      steps % tiling.stages,
                      tiling.cluster,
                      tiling.row_tiles,
                      tiling.column_tiles,
                      early_steps,
                      std::min(steps, kMostPrefetchedSteps),
                      starts_next_early(planner.node, tiling) ? 1 : 0};
    Extents repeats;
    std::int64_t tile = 0;
    std::int64_t map = 0;
    for (std::size_t index = 0; const MatmulBody::Section& section : body_.sections) {
      fields.insert(fields.end(),
                    {tile, section.width, std::ssize(section.matmuls),
                     kernels_.at(tiling.form).epilogues[index++], map, std::ssize(repeats) / 2});
      tile += tiling.column_tiles_of(section);
      map += 1 + std::ssize(section.matmuls);
      for (const MatmulSide& side : section.sides) {
        repeats.insert(repeats.end(),
                       {side.run.evaluate(planner.sizes), side.rows.evaluate(planner.sizes)});
      }
      repeats.resize(repeats.size() + 2 * section.outputs.size());
    }
    fields.insert(fields.end(), repeats.begin(), repeats.end());
    return fields;
  }

  MatmulBody body_;
  Target target_;
  std::map<int, MatmulKernel> kernels_;  // By form.
};

}  // namespace

std::unique_ptr<Lowering> lower_fused_matmul(const Node& node, const LoweringContext& context) {
  return std::make_unique<FusedMatmulLowering>(*node.as<Fusion>()->body, context.options);
}

}  // namespace fuseline::cuda
