#include "passes/projection/narrow.h"

#include <algorithm>

#include "ops/fused/planes.h"
#include "ops/movement.h"
#include "ops/weights.h"
#include "passes/projection/body.h"
#include "passes/projection/stages.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

// Such a value with further channels, whose weights are zero.
Value* with_width(Value* value, const Dim& width, Builder& builder) {
  if (is_projection(value)) {
    return builder.emit(value->producer()->op(),
                        {value->source(), with_width(value->source(1), width, builder)});
  }
  if (is_weight(value)) {
    Shape padding = value->shape();
    padding.back() = padding.back() == 1 ? 0 : width - padding.back();
    if (padding.back() == 0) return value;
    return builder.concat({value, builder.broadcast(builder.scalar(value->element(), 0), padding)},
                          value->rank() - 1);
  }
  Values operands = value->producer()->operands();
  for (Value*& operand : operands) operand = with_width(operand, width, builder);
  return builder.emit(value->producer()->op(), operands);
}

}  // namespace

const Node* projection_under(const Value* value) {
  while (!is_projection(value)) {
    if (!is_tile_arithmetic(value)) return nullptr;
    Values rest = value->producer()->operands();
    rest.erase(std::ranges::remove_if(rest, is_channel_weight).begin(), rest.end());
    if (rest.size() != 1) return nullptr;
    value = rest.front();
  }
  return value->producer();
}

bool joins_next_projection(const Value* gate, const Value* gated,
                           const Capabilities& capabilities) {
  const Node* first = projection_under(gate);
  // A chain cannot share its columns among blocks, so it needs the many rows of a pair tensor.
  if (first == nullptr || gate->rank() < 4 || !is_half(gate->element()) || !gated->has_one_use() ||
      gated->is_output() || projection_obstacle(*first, capabilities)) {
    return false;
  }
  const Node& second = *gated->users().front();
  const auto& limits = capabilities.projection.value().hidden_chain;
  const auto width = [](const Value* value) { return value->shape().back().constant(); };
  return limits && is_row_matmul(second) && second.operand(0) == gated &&
         !projection_obstacle(second, capabilities) &&
         width(first->operand(0)) <= std::min(width(gate), limits->most_operand_width) &&
         width(second.result()) <= limits->most_result_width;
}

Value* project_into_planes(Value* value, Builder& builder, const Capabilities& capabilities) {
  if (value->rank() < 3 || projection_under(value) == nullptr) return nullptr;
  Shape shape = value->shape();
  Value* wide = with_width(
      value, round_up(shape.back(), capabilities.projection.value().width_step), builder);
  if (projection_obstacle(*projection_under(wide), capabilities)) {
    builder.graph().release_if_unused(wide->producer());
    return nullptr;
  }
  Value* planes = builder.emit(ToPlanes{(wide->shape().back() - shape.back()).constant()}, {wide});
  std::ranges::rotate(shape, shape.end() - 1);
  for (const int axis : {value->rank() - 2, value->rank() - 1}) {
    if (planes->shape()[axis] == shape[axis]) continue;
    planes = builder.emit(Slice{axis, 0, shape[axis]}, {planes});
  }
  return planes;
}

}  // namespace fuseline
