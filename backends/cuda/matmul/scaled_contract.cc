#include "absl/strings/substitute.h"
#include "backends/cuda/dispatch.h"
#include "backends/cuda/plan/program.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "ops/fused/scaled.h"

namespace fuseline::cuda {
namespace {

constexpr std::int64_t kJudgedLines = 16;  // By one block, with a warp for each.

// A graph with the node's operands, which gives its first result as if no line were odd.
std::shared_ptr<const Graph> ordinary_matmul_of(const Node& node) {
  const ScaledContract& op = *node.as<ScaledContract>();
  auto graph = std::make_shared<Graph>();
  for (const Value* operand : node.operands()) graph->add_input("", operand->type());
  const Contract matmul = op.ordinary_matmul(node.operand(1)->shape()[op.summed_axis(0)]);
  graph->add_output(
      "", graph->add(matmul, {graph->inputs()[0], graph->inputs()[2]}, node.name())->result());
  return graph;
}

std::shared_ptr<const Kernel> repair_kernel(const Node& node) {
  using Op = ScaledContract;
  return configured_kernel(
      "repair_sums",
      absl::Substitute("constexpr int kBlocks = $0, kTypicalExponent = $1, kLeastExponent = $2, "
                       "kFaintExponent = $3, kRowsPerFaintRow = $4, kLoudExponent = $5;\n",
                       node.operand(1)->shape().back().constant(), Op::kTypicalExponent,
                       Op::kLeastExponent, Op::kFaintExponent, Op::kRowsPerFaintRow,
                       Op::kLoudExponent));
}

// The elements of one matrix of some planes.
std::int64_t plane_size(const Extents& planes) { return element_count(std::span(planes).last(2)); }

class ScaledContractLowering final : public Lowering {
 public:
  ScaledContractLowering(const Node& node, const LoweringContext& context)
      : op_(*node.as<ScaledContract>()),
        matmul_(lower_as(ordinary_matmul_of(node), context)),
        repair_(repair_kernel(node)) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    std::vector<std::shared_ptr<const Kernel>> all = matmul_->kernels();
    all.push_back(repair_);
    return all;
  }
  void load_libraries() const override { matmul_->load_libraries(); }
  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return matmul_->scratch_bytes(sizes);
  }

  void plan(const NodePlanner& planner) const override {
    const Extents sums = extents_of(planner.node.result(ScaledContract::kSums), planner.sizes);
    if (element_count(sums) == 0) return;
    matmul_->plan(planner);

    Locations tensors;
    Extents sizes;
    std::int64_t groups = 0;
    for (const int side : {0, 1}) {
      tensors.insert(tensors.end(), {planner.operand(2 * side), planner.operand(2 * side + 1),
                                     planner.result(ScaledContract::kOddLhs + side)});
      const Extents own = side_sizes(planner, side);
      sizes.insert(sizes.end(), own.begin(), own.end());
      groups += ceil_div(own.front(), kJudgedLines);
    }
    const std::int64_t channel_stride = element_count(sums) / sums.front();
    tensors.insert(tensors.end(),
                   {planner.result(ScaledContract::kSums), planner.result(ScaledContract::kUnits)});
    sizes.insert(sizes.end(), {plane_size(sums), channel_stride});
    planner.add(
        KernelLaunch{.kernel = repair_,
                     .grid = {static_cast<int>(groups * channel_stride / plane_size(sums)), 1, 1},
                     .threads = 32 * kJudgedLines,
                     .is_dependent_launch = true,
                     .arguments = {tensors, sizes}});
  }

 private:
  // The kernel's SideSizes. Planes have the channels first, and so each axis one further on.
  [[nodiscard]] Extents side_sizes(const NodePlanner& planner, int side) const {
    const auto extents = [&](const Value* value) { return extents_of(value, planner.sizes); };
    const Extents planes = extents(planner.node.operand(2 * side));
    Extents rows = extents(planner.node.operand(2 * side + 1));
    rows.pop_back();
    const Extents plane_strides = dense_strides(planes);
    const Extents row_strides = dense_strides(rows);
    const int line = op_.line_axis(side);
    const int k = op_.summed_axis(side);
    const int axis = op_.result_axis(side);
    return {rows[line],
            rows[k],
            plane_strides[line + 1],
            plane_strides[k + 1],
            plane_size(planes),
            plane_strides.front(),
            row_strides[line],
            row_strides[k],
            plane_size(rows),
            dense_strides(extents(planner.node.result(ScaledContract::kSums)))[axis + 1],
            dense_strides(extents(planner.node.result(ScaledContract::kUnits)))[axis]};
  }

  const ScaledContract& op_;
  std::unique_ptr<Lowering> matmul_;
  std::shared_ptr<const Kernel> repair_;
};

}  // namespace

std::unique_ptr<Lowering> lower_scaled_contract(const Node& node, const LoweringContext& context) {
  return std::make_unique<ScaledContractLowering>(node, context);
}

}  // namespace fuseline::cuda
