#include "ops/strided_view.h"

#include <algorithm>

#include "ops/index_map.h"
#include "ops/movement.h"

namespace fuseline {
namespace {

bool is_rearrangement(const Node* node) {
  return node->as<Reshape>() != nullptr || node->as<Transpose>() != nullptr;
}

// The node that leads one step further from `value`, or null.
Node* next_movement(const Value* value, bool is_reading) {
  if (!is_reading) {
    const bool goes_on = value->has_one_use() && !value->is_output();
    return goes_on && is_rearrangement(value->users()[0]) ? value->users()[0] : nullptr;
  }
  Node* node = value->producer();
  return node != nullptr && (is_rearrangement(node) || node->as<Slice>() != nullptr ||
                             node->as<Broadcast>() != nullptr)
             ? node
             : nullptr;
}

StridedView furthest_view(Value* value, const ViewFilter& accepts, bool is_reading) {
  IndexSpace space(value->shape());
  IndexMap map = space.identity();
  StridedView view = {.base = value, .strides = value->shape()};
  StridedView furthest;
  while (true) {
    view.offset = map.offset.start;
    for (int axis = 0; axis < value->rank(); ++axis) view.strides[axis] = map.offset.stride(axis);
    if (view.base == value || (space.is_strided(map.offset) && (!accepts || accepts(view)))) {
      furthest = view;
    }
    Node* node = next_movement(view.base, is_reading);
    if (node == nullptr) return furthest;
    map = is_reading ? space.of_operand(*node, 0, map) : space.of_result(*node, map);
    view.base = is_reading ? node->operand(0) : node->result();
    view.nodes.insert(is_reading ? view.nodes.begin() : view.nodes.end(), node);
  }
}

}  // namespace

StridedView view_for_reading(Value* value, const ViewFilter& accepts) {
  return furthest_view(value, accepts, true);
}

StridedView view_for_writing(Value* value, const ViewFilter& accepts) {
  return furthest_view(value, accepts, false);
}

}  // namespace fuseline
