#include <algorithm>
#include <bit>
#include <unordered_map>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/projection/packing.h"
#include "backends/cuda/projection/source.h"
#include "ops/fused/fusion.h"
#include "ops/fused/planes.h"
#include "ops/source.h"
#include "ops/weights.h"

namespace fuseline::cuda {
namespace {

// The RowSpace of kernels/projection/rows.cuh.
Extents row_space(const Extents& sizes, const Extents& walked) {
  Extents space;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    const std::uint64_t reciprocal = (1ULL << 63) / walked[axis] + 1;
    space.insert(space.end(), {sizes[axis], walked[axis], static_cast<std::int64_t>(reciprocal)});
  }
  return space;
}

// The Cuts of kernels/projection/consumer.cuh, which has room for `count`.
Extents cuts_argument(const std::vector<ColumnCut>& cuts, std::size_t count) {
  Extents words;
  for (const ColumnCut& cut : cuts) words.push_back(std::bit_cast<std::int64_t>(cut));
  words.resize(count);
  return words;
}

class ProjectionLowering final : public Lowering {
 public:
  ProjectionLowering(const Node& node, const LoweringContext& context)
      : flow_(*node.as<Fusion>()->body),
        config_(choose_projection_config(flow_, context.options.target)),
        processors_(context.options.target.processors),
        weights_(pack_matrices(node, flow_, config_, *context.packer)),
        channels_(pack_channel_weights(node, flow_, *context.packer)) {
    config_.has_live_weights =
        weights_.space != Space::kConstant || channels_.space != Space::kConstant;
    ProjectionSource source = write_projection(flow_, config_, context.options.precision);
    kernel_ = std::make_shared<const Kernel>(std::move(source.kernel));
    parameters_ = std::move(source.parameters);
    for (const Value* value : parameters_) {
      if (value->producer() != nullptr && is_weight(value) && !scalar_of(value)) {
        kept_[value] = context.packer->keep(node, value);
      }
    }
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return {kernel_};
  }

  void plan(const NodePlanner& planner) const override {
    const Extents walked = walked_extents(planner.sizes);
    const std::int64_t rows = element_count(walked);
    const std::int64_t tiles = ceil_div(rows, kTileRows);
    const std::vector<ColumnCut> cuts =
        divide_columns(config_, processors_ / std::clamp<std::int64_t>(tiles, 1, processors_));
    KernelLaunch launch = {
        .kernel = kernel_,
        .grid = {static_cast<int>(std::min<std::int64_t>(tiles, processors_)),
                 static_cast<int>(cuts.size()) - 1, 1},
        .threads = config_.threads(),
        .shared_bytes = config_.shared_bytes,
        .is_dependent_launch = true,
        .arguments = {planner.packed(weights_), planner.packed(channels_), TicketCounter(),
                      static_cast<std::int32_t>(tiles), cuts_argument(cuts, config_.cuts.size()),
                      row_space(evaluate(flow_.parts.rows, planner.sizes), walked)}};
    for (const Value* value : parameters_) {
      launch.arguments.push_back(argument(value, rows, planner));
    }
    planner.add(std::move(launch));
  }

 private:
  // The rows that tiles cover, with the padding of planes.
  [[nodiscard]] Extents walked_extents(const Sizes& sizes) const {
    // Row numbers are 31 bits, with room to look one round of tiles ahead. Addresses are 64.
    constexpr std::int64_t kMostRows = (1LL << 31) - (1 << 20);
    Shape shape = flow_.parts.rows;
    if (flow_.parts.has_planes) {
      shape.emplace_back(1);
      shape = planes_shape(shape);
      shape.erase(shape.begin());
    }
    Extents walked = evaluate(shape, sizes);
    if (const std::int64_t rows = element_count(walked); rows > kMostRows) {
      unsupported("a fused projection takes at most ", kMostRows, " rows, got ", rows);
    }
    return walked;
  }

  [[nodiscard]] Argument argument(const Value* value, std::int64_t rows,
                                  const NodePlanner& planner) const {
    const auto planes = [&](Location base, int channels, int box_channels) -> Argument {
      if (!config_.is_hopper) return base;
      return TensorMap{base,      2, {rows, channels}, {2 * rows}, {kTileRows, box_channels},
                       kLineBytes};
    };
    if (value->producer() == nullptr) return planner.operand(value->index());
    if (const auto factor = scalar_of(value)) return static_cast<float>(*factor);
    if (kept_.contains(value)) return planner.packed(kept_.at(value));
    if (const auto* size = value->defined_by<SizeValue>()) {
      return size->size.evaluate(planner.sizes);
    }
    if (value->defined_by<FromPlanes>() != nullptr) {
      return planes(planner.operand(value->source()->index()), width_of(value), kSlabChannels);
    }
    const Values& outputs = flow_.body.outputs();
    const Location result =
        planner.result(static_cast<int>(std::ranges::find(outputs, value) - outputs.begin()));
    for (std::size_t s = 0; s < flow_.sections.size(); ++s) {
      if (std::ranges::count(flow_.sections[s].plane_outputs, value) > 0) {
        return planes(result, static_cast<int>(value->shape()[0].constant()), config_.chunk[s]);
      }
    }
    return result;
  }

  ProjectionDataflow flow_;
  ProjectionConfig config_;
  int processors_;
  Location weights_;
  Location channels_;
  std::shared_ptr<const Kernel> kernel_;
  std::vector<const Value*> parameters_;
  std::unordered_map<const Value*, Location> kept_;  // The weights among the parameters.
};

}  // namespace

std::unique_ptr<Lowering> lower_projection(const Node& node, const LoweringContext& context) {
  return std::make_unique<ProjectionLowering>(node, context);
}

}  // namespace fuseline::cuda
