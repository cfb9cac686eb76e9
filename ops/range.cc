#include "ops/range.h"

#include "ops/index_map.h"
#include "ops/movement.h"
#include "ops/weights.h"

namespace fuseline {

Range RangeFinder::range_of(Value* value) {
  constexpr int kDeepest = 8;
  if (is_channel_weight(value)) return {.center = cast(value, ElementType::kFloat32)};
  const Node* node = value->producer();
  if (node == nullptr || depth_ > kDeepest) return {};
  ++depth_;
  const Range range = only_moves(*node) ? moved(*node) : node->op().range(*node, *this);
  --depth_;
  return range;
}

// A move that mixes the channels leaves each as large as the largest.
Range RangeFinder::moved(const Node& node) {
  if (node.operands().size() > 1 || node.operand(0)->rank() * node.result()->rank() == 0) return {};
  Value* channels = magnitude(range_of(node.operand(0)));
  if (channels == nullptr) return {};
  channels = reshape(channels, {element_count(channels->shape())});
  IndexSpace space(node.result()->shape());
  const bool keeps_channels = node.operand(0)->shape().back() == node.result()->shape().back() &&
                              space.of_operand(node, 0, space.identity()).coordinates.back() ==
                                  space.identity().coordinates.back();
  return {.spread = keeps_channels ? channels : reduce(ReduceKind::kMax, channels, {0})};
}

Value* RangeFinder::magnitude(const Range& range) {
  Value* offset =
      range.center != nullptr ? pointwise(PointwiseKind::kAbs, {range.center}) : nullptr;
  return joined(PointwiseKind::kAdd, offset, range.spread);
}

Value* RangeFinder::joined(PointwiseKind kind, Value* a, Value* b) {
  if (a == nullptr || b == nullptr) return a != nullptr ? a : b;
  return pointwise(kind, {a, b});
}

Value* typical_magnitudes(Builder& builder, Value* value) {
  RangeFinder finder(builder);
  Value* magnitude = finder.magnitude(finder.range_of(value));
  return magnitude != nullptr ? magnitude : builder.scalar(ElementType::kFloat32, 1);
}

}  // namespace fuseline
