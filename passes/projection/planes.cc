#include "ops/fused/planes.h"

#include <algorithm>
#include <array>

#include "ops/movement.h"
#include "passes/projection/projection.h"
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
  const std::int64_t width = channels / possible_groups(channels, context.channel_groups,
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

// The permutation that moves the last axis to the front.
std::vector<int> channels_first(int rank) {
  std::vector<int> permutation = identity_permutation(rank);
  std::ranges::rotate(permutation, permutation.end() - 1);
  return permutation;
}

Value* expand_to_planes(Value* root, Builder& builder, PassContext& /*context*/) {
  if (root->defined_by<ToPlanes>() == nullptr) return nullptr;
  Value* planes = builder.transpose(root->source(), channels_first(root->rank()));
  for (const int axis : {root->rank() - 2, root->rank() - 1}) {
    Shape padding = planes->shape();
    padding[axis] = root->shape()[axis] - padding[axis];
    if (padding[axis] == 0) continue;
    planes = builder.concat(
        {planes, builder.broadcast(builder.scalar(root->element(), 0), padding)}, axis);
  }
  return planes;
}

Value* expand_from_planes(Value* root, Builder& builder, PassContext& /*context*/) {
  if (root->defined_by<FromPlanes>() == nullptr) return nullptr;
  Value* planes = root->source();
  for (const int axis : {root->rank() - 2, root->rank() - 1}) {
    const Dim& size = root->shape()[axis - 1];
    if (planes->shape()[axis] != size) planes = builder.emit(Slice{axis, 0, size}, {planes});
  }
  return builder.transpose(planes, inverse_permutation(channels_first(root->rank())));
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
  if (context.channel_groups > 1) simplify(graph, context);  // Splits the weights.
}

void expand_planes(Graph& graph, PassContext& context) {
  apply_rules(std::array<Rule, 2>{expand_to_planes, expand_from_planes}, graph, context);
}

}  // namespace fuseline
