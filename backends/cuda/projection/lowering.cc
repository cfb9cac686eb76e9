#include "backends/cuda/projection/lowering.h"

#include <algorithm>
#include <unordered_map>

#include "backends/cuda/projection/packing.h"
#include "backends/cuda/projection/source.h"
#include "ops/fusion.h"
#include "ops/planes.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

class ProjectionLowering final : public Lowering {
 public:
  ProjectionLowering(const Graph& body, const LoweringContext& context)
      : body_(body),
        flow_(body),
        config_(choose_projection_config(flow_, context.options.target)),
        processors_(context.options.target.processors),
        weights_(context.add_constant(pack_weights(flow_, config_))),
        channels_(context.add_constant(pack_channel_constants(flow_))) {
    ProjectionSource source = write_projection(body, flow_, config_, context.options.precision);
    kernel_ = std::make_shared<const Kernel>(std::move(source.kernel));
    parameters_ = std::move(source.parameters);
    for (const Value* value : parameters_) {
      if (const Tensor* data = constant_of(value)) constants_[value] = context.add_constant(*data);
    }
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return {kernel_};
  }

  void plan(const NodePlanner& planner) const override {
    const std::int64_t rows = walked_rows(planner.sizes);
    const std::int64_t tiles = ceil_div(rows, kTileRows);
    const std::int64_t clusters =
        std::min<std::int64_t>(ceil_div(tiles, config_.cluster), processors_ / config_.cluster);
    KernelLaunch launch = {.kernel = kernel_,
                           .grid = {static_cast<int>(clusters) * config_.cluster, 1, 1},
                           .threads = config_.threads(),
                           .cluster = config_.cluster,
                           .shared_bytes = config_.shared_bytes,
                           .starts_early = true,
                           .arguments = {weights_, channels_, static_cast<std::int32_t>(tiles)}};
    for (const std::int64_t size : evaluate(flow_.parts.rows, planner.sizes)) {
      launch.arguments.emplace_back(static_cast<std::int32_t>(size));
    }
    for (const Value* value : parameters_)
      launch.arguments.push_back(argument(value, rows, planner));
    planner.add(std::move(launch));
  }

 private:
  // The rows that tiles cover, with the padding of planes.
  [[nodiscard]] std::int64_t walked_rows(const Sizes& sizes) const {
    // Row numbers are 32 bits, with room to look one round of tiles ahead. Addresses are 64.
    constexpr std::int64_t kMostRows = (1LL << 31) - (1 << 20);
    Shape shape = flow_.parts.rows;
    shape.emplace_back(1);
    const std::int64_t rows =
        element_count(flow_.parts.has_planes ? planes_shape(shape) : shape).evaluate(sizes);
    if (rows > kMostRows)
      unsupported("a fused projection takes at most ", kMostRows, " rows, got ", rows);
    return rows;
  }

  [[nodiscard]] Argument argument(const Value* value, std::int64_t rows,
                                  const NodePlanner& planner) const {
    const auto planes = [&](Location base, int channels, int box_channels) {
      return TensorMap{base,      2, {rows, channels}, {2 * rows}, {kTileRows, box_channels},
                       kLineBytes};
    };
    if (value->producer() == nullptr) return planner.operand(value->index());
    if (constant_of(value) != nullptr) return constants_.at(value);
    if (const auto* size = value->defined_by<SizeValue>())
      return size->size.evaluate(planner.sizes);
    if (value->defined_by<FromPlanes>() != nullptr) {
      return planes(planner.operand(value->source()->index()), width_of(value), kSlabChannels);
    }
    const Location result = planner.result(
        static_cast<int>(std::ranges::find(body_.outputs(), value) - body_.outputs().begin()));
    for (std::size_t s = 0; s < flow_.sections.size(); ++s) {
      if (std::ranges::count(flow_.sections[s].plane_outputs, value) > 0) {
        return planes(result, flow_.sections[s].width, config_.chunk[s]);
      }
    }
    return result;
  }

  const Graph& body_;
  ProjectionDataflow flow_;
  ProjectionConfig config_;
  int processors_;
  Location weights_;
  Location channels_;
  std::shared_ptr<const Kernel> kernel_;
  Values parameters_;
  std::unordered_map<const Value*, Location> constants_;
};

}  // namespace

std::unique_ptr<Lowering> lower_projection(const Node& node, const LoweringContext& context) {
  return std::make_unique<ProjectionLowering>(*node.as<Fusion>()->body, context);
}

}  // namespace fuseline::cuda
