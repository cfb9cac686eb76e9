#include "ops/strided_view.h"

#include "ops/index_map.h"
#include "ops/movement.h"

namespace fuseline {
namespace {

// The node that leads one step further from `value`, or null.
Node* next_movement(const Value* value, bool is_reading) {
  if (!is_reading && (!value->has_one_use() || value->is_output())) return nullptr;
  Node* node = is_reading ? value->producer() : value->users()[0];
  if (node == nullptr || !only_moves(*node) || node->as<Concat>() != nullptr) return nullptr;
  return is_reading || node->as<Reshape>() != nullptr || node->as<Transpose>() != nullptr ? node
                                                                                          : nullptr;
}

StridedView furthest_view(Value* value, const ViewFilter& accepts, bool is_reading) {
  IndexSpace space(value->shape());
  IndexMap map = space.identity();
  StridedView view = {value, 0, space.strides_of(map.offset)};
  StridedView furthest = view;
  while (Node* node = next_movement(view.base, is_reading)) {
    map = is_reading ? space.of_operand(*node, 0, map) : space.of_result(*node, map);
    view.base = is_reading ? node->operand(0) : node->result();
    view.nodes.insert(is_reading ? view.nodes.begin() : view.nodes.end(), node);
    if (!space.is_strided(map.offset)) continue;
    view.offset = map.offset.start;
    view.strides = space.strides_of(map.offset);
    if (!accepts || accepts(view)) furthest = view;
  }
  return furthest;
}

}  // namespace

StridedView view_for_reading(Value* value, const ViewFilter& accepts) {
  return furthest_view(value, accepts, true);
}

StridedView view_for_writing(Value* value, const ViewFilter& accepts) {
  return furthest_view(value, accepts, false);
}

}  // namespace fuseline
