#include "ops/fused/planes.h"

#include <algorithm>

#include "passes/passes.h"
#include "passes/projection/stages.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

// The most groups, up to `wanted`, into which the channels divide evenly for the kernel.
std::int64_t possible_groups(std::int64_t channels, std::int64_t wanted,
                             const ProjectionLimits& limits) {
  const std::int64_t step = std::max<std::int64_t>(limits.width_step, 2);
  while (wanted > 1 && channels % (wanted * step) != 0) --wanted;
  return wanted;
}

Value* contract_planes(Builder& builder, const Node& node, const PassContext& context) {
  Contract op = *node.as<Contract>();
  for (std::string* letters : {&op.lhs, &op.rhs, &op.result}) {
    std::ranges::rotate(*letters, letters->end() - 1);
  }
  const Shape& shape = node.result()->shape();
  const std::int64_t channels = shape.back().constant();
  const std::int64_t width = channels / possible_groups(channels, context.slicing.count,
                                                        context.capabilities.projection.value());

  Values groups;
  for (std::int64_t start = 0; start < channels; start += width) {
    Values planes;
    for (Value* operand : node.operands()) {
      planes.push_back(
          builder.emit(ToPlanes{}, {builder.slice(operand, operand->rank() - 1, start, width)}));
    }
    groups.push_back(builder.emit(op, planes));
  }
  return builder.emit(FromPlanes{shape}, {builder.concat(groups, 0)});
}

}  // namespace

void contract_in_planes(Graph& graph, PassContext& context) {
  const Stages stages(graph, context);
  const auto is_projected = [&](const Value* operand) {
    return stages.is_open(operand) &&
           (!context.capabilities.projection->needs_half_operands || is_half(operand->element()) ||
            context.precision == Precision::kFast);
  };
  std::vector<Node*> contractions = graph.nodes();
  std::erase_if(contractions, [&](const Node* node) {
    return !is_pairwise_contraction(*node) || !std::ranges::all_of(node->operands(), is_projected);
  });
  for (const Node* node : contractions) {
    Builder builder(graph, node->name());
    graph.replace_uses(node->result(), contract_planes(builder, *node, context));
  }
  graph.tidy();
  if (context.slicing.count > 1) simplify(graph, context);  // Splits the weights.
}

}  // namespace fuseline
