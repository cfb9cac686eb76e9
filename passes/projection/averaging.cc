// Averages of projected rows under weights that each head has for each pair of positions:
//
//   result[r, i, h, d] = sum over j of weights[h, i, j] * values[r, j, h, d]
//
// With the values as planes [h, d, r, j] that is one matrix product for each head, and its result
// is planes too.
#include <algorithm>
#include <optional>
#include <ranges>

#include "ops/fused/planes.h"
#include "ops/movement.h"
#include "ops/weights.h"
#include "passes/passes.h"
#include "passes/projection/body.h"
#include "passes/projection/narrow.h"
#include "passes/projection/stages.h"

namespace fuseline {
namespace {

struct Averaging {
  Contract op;  // With the values on the left, as [batch..., r, j, h, d].
  Value* values;
  Value* weights;
};

std::optional<Averaging> as_averaging(const Node& node, int values_side, const Stages& stages) {
  Averaging found = {*node.as<Contract>(), node.operand(values_side),
                     node.operand(1 - values_side)};
  Contract& op = found.op;
  if (values_side == 1) std::swap(op.lhs, op.rhs);
  if (op.lhs.size() < 4 || found.values->defined_by<Reshape>() == nullptr) return std::nullopt;
  const Value* projected = found.values->source();
  Shape merged = found.values->shape();
  merged.rbegin()[1] = merged.rbegin()[1] * merged.back();
  merged.pop_back();
  const std::string last = op.lhs.substr(op.lhs.size() - 4);
  const Dim& rows = found.values->shape().rbegin()[3];
  const bool fits =
      stages.is_open(projected) && projected->shape() == merged && is_half(projected->element()) &&
      node.result()->element() == projected->element() && op.summed() == last.substr(1, 1) &&
      op.rhs_free().size() == 1 && !is_weight(found.weights) &&
      !(rows.is_constant() && rows.constant() < kPlanePadding) &&
      std::ranges::is_permutation(op.lhs_free(), std::string{last.front(), last.back()});
  return fits ? std::optional(found) : std::nullopt;
}

Value* average_planes(const Averaging& averaging, const Shape& result_shape, Builder& builder) {
  const Contract& op = averaging.op;
  const std::string batch = op.lhs.substr(0, op.lhs.size() - 4);
  const auto letter = [&](std::size_t axis) { return op.lhs.substr(batch.size() + axis, 1); };
  const std::string r = letter(0);
  const std::string j = letter(1);
  const std::string h = letter(2);
  const std::string d = letter(3);
  const std::string i = op.rhs_free();

  Value* values = builder.emit(ToPlanes{}, {averaging.values->source()});
  Shape split = values->shape();
  split.front() = averaging.values->shape().back();
  split.insert(split.begin(), averaging.values->shape().rbegin()[1]);
  Value* weights =
      builder.transpose(averaging.weights, permutation_between(op.rhs, batch + i + j + h));
  Contract planar = op;
  planar.lhs = h + d + batch + r + j;
  planar.rhs = h + batch + i + j;
  planar.result = h + d + batch + r + i;
  Value* sums = builder.emit(
      planar, {builder.reshape(values, split), ToPlanes{}.expand(builder, {weights}).front()});

  const std::string by_rows = batch + r + i + h + d;
  const Shape heads = permuted(result_shape, permutation_between(op.result, by_rows));
  Shape rows(heads.begin(), heads.end() - 1);
  rows.back() = values->shape().front();
  Value* result = builder.emit(FromPlanes{rows}, {builder.reshape(sums, planes_shape(rows))});
  return builder.transpose(builder.reshape(result, heads), permutation_between(by_rows, op.result));
}

// Whether elementwise ops lead from `value` to a Transpose that moves its channels, and to no more.
bool loses_channel_axis(const Value* value) {
  while (value->has_one_use() && !value->is_output()) {
    const Node& user = *value->users().front();
    if (const auto* transpose = user.as<Transpose>()) {
      return transpose->permutation.back() != value->rank() - 1;
    }
    if (!is_elementwise(user) || user.result()->shape() != value->shape()) return false;
    value = user.result();
  }
  return false;
}

// The logits of such weights are a projection of pairs to a few heads, which then go first.
void project_logits_into_planes(Value* logits, Builder& builder, const Capabilities& capabilities) {
  if (logits->rank() < 4 || !is_half(logits->element()) || !loses_channel_axis(logits) ||
      logits->shape().back().constant() >= capabilities.projection.value().width_step) {
    return;
  }
  if (Value* planes = project_into_planes(logits, builder, capabilities)) {
    std::vector<int> channels_last = identity_permutation(logits->rank());
    std::ranges::rotate(channels_last, channels_last.begin() + 1);
    builder.graph().replace_uses(logits, builder.transpose(planes, channels_last));
  }
}

}  // namespace

void average_in_planes(Graph& graph, PassContext& context) {
  const Stages stages(graph, context);
  std::vector<std::pair<const Node*, Averaging>> found;
  std::vector<Value*> projections;
  for (const Node* node : graph.nodes()) {
    if (node->as<Contract>() == nullptr) continue;
    if (is_projection(node->result())) projections.push_back(node->result());
    for (const int side : {0, 1}) {
      if (const auto averaging = as_averaging(*node, side, stages)) {
        found.emplace_back(node, *averaging);
        break;
      }
    }
  }
  const std::int64_t edits = graph.edits();
  // From the last, so that no operand in hand has been replaced.
  for (const auto& [node, averaging] : found | std::views::reverse) {
    Builder builder(graph, node->name());
    graph.replace_uses(node->result(), average_planes(averaging, node->result()->shape(), builder));
  }
  for (Value* projection : projections) {
    Builder builder(graph, projection->producer()->name());
    project_logits_into_planes(projection, builder, context.capabilities);
  }
  if (graph.edits() == edits) return;
  graph.tidy();
  simplify(graph, context);  // Cancels the new Reshapes and Transposes against the model's.
}

}  // namespace fuseline
