#include <algorithm>
#include <limits>
#include <unordered_map>

#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/emitter.h"
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/dispatch.h"
#include "backends/cuda/kernels/outer_product/layout.cuh"
#include "backends/cuda/simple/simple_kernel.h"
#include "backends/cuda/weights/packer.h"
#include "passes/outer_product/body.h"

namespace fuseline::cuda::outer_product {
namespace {

int channels_of(const Value* value) { return static_cast<int>(value->shape().back().constant()); }

std::shared_ptr<const Kernel> kernel_for(const OuterProductBody& parts, Precision precision) {
  std::string members;
  std::string parameters;
  std::string loads;
  for (int i = 0; const Value* side : parts.sides) {
    const char* type = storage_type_name(side->element());
    members += absl::Substitute(" $0 side$1;", type, i);
    parameters += absl::Substitute(
        ",\n    const $0* side$1, const __grid_constant__ SideStrides strides$1", type, i);
    loads += absl::Substitute("side$0[strides$0.at(at)$1], ", i++,
                              channels_of(side) == 1 ? "" : " + at.channel");
  }
  const auto leaves = [&](const Value* value) -> std::optional<std::string> {
    if (value == parts.sums) return "sum";
    const auto* const side = std::ranges::find(parts.sides, value);
    if (side == parts.sides.end()) return std::nullopt;
    return absl::StrCat("widen(sides.side", side - parts.sides.begin(), ")");
  };
  const std::string declarations = absl::StrCat(
      declare_type("Element", parts.lhs->element()),
      declare_type("Result", parts.result->element()),
      absl::Substitute("constexpr int kLhsWidth = $0, kRhsWidth = $1, kChannels = $2;\n",
                       channels_of(parts.lhs), channels_of(parts.rhs), channels_of(parts.result)));
  return std::make_shared<const Kernel>(Kernel{
      "fused_outer_product", absl::Substitute(R"(#include "backends/cuda/kernels/element.cuh"
namespace fuseline::cuda::outer_product {
$0}
#include "backends/cuda/kernels/outer_product/kernel.cuh"
namespace fuseline::cuda::outer_product {

struct Sides {$1 };

extern "C" __global__ __launch_bounds__(kThreads, 1) void fused_outer_product(
    const __grid_constant__ ptx::TensorMap lhs, const __grid_constant__ ptx::TensorMap rhs,
    const char* weights, Result* result, int batches, int terms, int is, int js$2) {
  run({lhs, rhs, weights, result, batches, terms, is, js},
      [&]([[maybe_unused]] const Place& at) { return Sides{$3}; },
      []([[maybe_unused]] const Sides& sides, float sum) -> float {
$4});
}

}
)",
                                              declarations, members, parameters, loads,
                                              emit_function(parts.result, leaves, precision))});
}

// For each 128 channels, the panels of all their products.
Location pack_weight(const Node& node, const OuterProductBody& parts, WeightPacker& packer) {
  const int rhs_width = channels_of(parts.rhs);
  const int depth = channels_of(parts.lhs) * rhs_width;
  Offsets lines(round_up(channels_of(parts.result), kPassChannels));
  for (int channel = 0; channel < std::ssize(lines); ++channel) {
    lines[channel] =
        channel / kPassChannels * kPassChannels * depth + channel_line(channel) * kLineElements;
  }
  Offsets elements(depth);
  for (int product = 0; product < depth; ++product) {
    const int k = product_position(product / rhs_width, product % rhs_width, rhs_width);
    elements[product] = k / kLineElements * kPassChannels * kLineElements + k % kLineElements;
  }
  const std::int64_t bytes = 2 * std::ssize(lines) * depth;
  const PackJob job = {{.weight = parts.weight,
                        .type = parts.weight->element(),
                        .length = depth,
                        .by_columns = true,
                        .lines = std::move(lines),
                        .elements = std::move(elements),
                        .is_swizzled = true}};
  return packer.pack(node, bytes, {&job, 1});
}

// The batch as one axis, and the last three.
Extents with_one_batch_axis(const Value* value, const Sizes& sizes) {
  Extents extents = extents_of(value, sizes);
  const std::int64_t batches = element_count(std::span(extents).first(extents.size() - 3));
  extents.erase(extents.begin(), extents.end() - 3);
  extents.insert(extents.begin(), batches);
  return extents;
}

class OuterProductLowering final : public OneKernelLowering {
 public:
  OuterProductLowering(const Node& node, const OuterProductBody& parts,
                       const LoweringContext& context)
      : OneKernelLowering(kernel_for(parts, context.options.precision)),
        parts_(parts),
        processors_(context.options.target.processors),
        weights_(pack_weight(node, parts, *context.packer)) {
    for (const Values& values : {parts.sides, {parts.lhs, parts.rhs}}) {
      for (const Value* value : values) {
        if (value->producer() != nullptr) kept_[value] = context.packer->keep(node, value);
      }
    }
  }

  void plan(const NodePlanner& planner) const override {
    const Extents lhs = with_one_batch_axis(parts_.lhs, planner.sizes);
    const Extents rhs = with_one_batch_axis(parts_.rhs, planner.sizes);
    const std::int64_t tiles = lhs[0] * ceil_div(lhs[2] * lhs[3], kBlocks * kTileRows) *
                               ceil_div(rhs[2] * rhs[3], kTileColumns);
    constexpr std::int64_t kLongest = 1 << 30;
    if (std::max({tiles, lhs[1], lhs[2] * lhs[3], rhs[2] * rhs[3]}) > kLongest) {
      unsupported("the outer products of ", to_string(lhs), " and ", to_string(rhs),
                  " are too many for one kernel");
    }
    std::vector<Argument> arguments = {panels_of(parts_.lhs, planner),
                                       panels_of(parts_.rhs, planner), planner.packed(weights_),
                                       planner.result(0)};
    for (const std::int64_t size : {lhs[0], lhs[1], lhs[2], rhs[2]}) {
      arguments.emplace_back(static_cast<std::int32_t>(size));
    }
    for (const Value* side : parts_.sides) {
      const Extents extents = with_one_batch_axis(side, planner.sizes);
      Extents strides = dense_strides(extents);
      strides.pop_back();
      for (std::size_t axis = 0; axis < strides.size(); ++axis) {
        if (extents[axis] == 1) strides[axis] = 0;
      }
      arguments.emplace_back(location_of(side, planner));
      arguments.emplace_back(std::move(strides));
    }
    const auto clusters = static_cast<int>(std::min<std::int64_t>(tiles, processors_ / kBlocks));
    planner.add(KernelLaunch{.kernel = kernel(),
                             .grid = {clusters * kBlocks, 1, 1},
                             .threads = kThreads,
                             .cluster = kBlocks,
                             .shared_bytes = kSharedBytes,
                             .is_dependent_launch = true,
                             .arguments = std::move(arguments)});
  }

 private:
  [[nodiscard]] Location location_of(const Value* value, const NodePlanner& planner) const {
    return kept_.contains(value) ? planner.packed(kept_.at(value))
                                 : planner.operand(value->index());
  }

  [[nodiscard]] TensorMap panels_of(const Value* operand, const NodePlanner& planner) const {
    const Extents extents = with_one_batch_axis(operand, planner.sizes);
    const std::int64_t length = extents[2] * extents[3];
    // With no terms nothing is read, but a map still needs an address and a size.
    const std::int64_t terms = std::max<std::int64_t>(extents[1], 1);
    return {extents[1] > 0 ? location_of(operand, planner) : planner.result(0),
            2,
            {length, terms, extents[0], 1, 1},
            {2 * length, 2 * length * terms, 0, 0},
            {kLineElements, kStepTerms, 1, 1, 1},
            kLineBytes};
  }

  OuterProductBody parts_;
  int processors_;
  Location weights_;
  std::unordered_map<const Value*, Location> kept_;  // The constants among the operands.
};

}  // namespace
}  // namespace fuseline::cuda::outer_product

namespace fuseline::cuda {

std::unique_ptr<Lowering> lower_outer_product(const Node& node, const LoweringContext& context) {
  return std::make_unique<outer_product::OuterProductLowering>(
      node, OuterProductBody(*node.as<Fusion>()->body), context);
}

}  // namespace fuseline::cuda
