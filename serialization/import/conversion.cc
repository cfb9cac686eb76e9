#include "serialization/import/conversion.h"

#include <algorithm>

#include "graph/host_tensor.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "serialization/import/scope.h"

namespace fuseline {

Conversion::Conversion(Scope& scope, const OnnxNode& node, Values inputs)
    : Builder(scope.region().graph(), node.label()),
      scope_(scope),
      node_(node),
      inputs_(std::move(inputs)) {}

int Conversion::opset() const { return scope_.opset(); }

Value* Conversion::input(int index) const {
  Value* value = optional_input(index);
  if (value == nullptr) invalid("input ", index, " is missing");
  return value;
}

Value* Conversion::optional_input(int index) const {
  return index < std::ssize(inputs_) ? inputs_[index] : nullptr;
}

Values Conversion::inputs_from(int first) const {
  Values values;
  for (int index = first; index < std::ssize(inputs_); ++index) values.push_back(input(index));
  return values;
}

bool Conversion::wants_output(int index) const {
  return index < output_count() && !node_.outputs[index].empty();
}

Tensor Conversion::known(Value* value) const { return scope_.region().known(value); }

Extents Conversion::known_integers(Value* value) const { return integers_of(known(value)); }

double Conversion::known_scalar(Value* value) const {
  const Tensor tensor = known(value);
  if (tensor.size() != 1) invalid("expected one element, got ", value->type().to_string());
  return real_at(tensor, 0);
}

Shape Conversion::known_sizes(Value* value) const {
  return scope_.region().known_sizes(value, name());
}

Dim Conversion::known_size(Value* value) const {
  const Shape sizes = known_sizes(value);
  if (sizes.size() != 1) invalid("expected one element, got ", value->type().to_string());
  return sizes[0];
}

const OnnxAttribute* Conversion::find_attribute(const std::string& name) const {
  const auto found = node_.attributes.find(name);
  return found != node_.attributes.end() ? scope_.resolve(found->second) : nullptr;
}

std::int64_t Conversion::integer(const std::string& name, std::int64_t fallback) const {
  return find<std::int64_t>(name).value_or(fallback);
}

bool Conversion::flag(const std::string& name, bool fallback) const {
  return integer(name, fallback ? 1 : 0) != 0;
}

float Conversion::real(const std::string& name, float fallback) const {
  return find<float>(name).value_or(fallback);
}

std::string Conversion::text(const std::string& name, const std::string& fallback) const {
  return find<std::string>(name).value_or(fallback);
}

std::optional<Shape> Conversion::list(const std::string& name, int input_index) const {
  if (Value* value = optional_input(input_index)) return known_sizes(value);
  if (const std::optional<Extents> values = find<Extents>(name)) return shape_of(*values);
  return std::nullopt;
}

std::optional<std::vector<int>> Conversion::axes(int input_index, int rank) const {
  const std::optional<Shape> given = list("axes", input_index);
  if (!given) return std::nullopt;
  if (given->size() > kMostAxes) unsupported(given->size(), " axes pass the limit of ", kMostAxes);
  std::vector<int> resolved;
  for (const Dim& axis : *given) {
    const int next = resolve_axis(axis.constant(), rank);
    if (std::ranges::count(resolved, next) > 0) invalid("axis ", next, " is given twice");
    resolved.push_back(next);
  }
  return resolved;
}

Value* Conversion::filled(ElementType type, Shape shape, double value) {
  return broadcast(scalar(type, value), std::move(shape));
}

Value* Conversion::widened(Value* x) {
  return is_half(x->element()) ? cast(x, ElementType::kFloat32) : x;
}

Value* Conversion::select(Value* condition, Value* a, Value* b) {
  return pointwise(PointwiseKind::kSelect, {condition, a, b});
}

Value* Conversion::clamp(Value* x, double lowest, double highest) {
  x = pointwise(PointwiseKind::kMax, {x, number(x, lowest)});
  return pointwise(PointwiseKind::kMin, {x, number(x, highest)});
}

Value* Conversion::iota(const Dim& size, int axis, int rank) {
  return along(emit(Iota{size}, {}), axis, rank);
}

Value* Conversion::along(Value* x, int axis, int rank) {
  require_axis(axis, rank);
  Shape shape(rank, 1);
  shape[axis] = element_count(x->shape());
  return reshape(x, std::move(shape));
}

Value* Conversion::insert_axis(Value* x, int axis) {
  require_axis(axis, x->rank() + 1);
  Shape shape = x->shape();
  shape.insert(shape.begin() + axis, 1);
  return reshape(x, std::move(shape));
}

Value* Conversion::remove_axis(Value* x, int axis) {
  require_axis(axis, x->rank());
  Shape shape = x->shape();
  require_equal(shape[axis], 1, "the size of an axis to remove and the size it must have");
  shape.erase(shape.begin() + axis);
  return reshape(x, std::move(shape));
}

// Only the model's own graph has its large weights read in place.
Value* Conversion::reorder_axes(Value* x, std::vector<int> permutation) {
  constexpr std::int64_t kFewestElements = 1 << 16;
  const Tensor* constant = constant_of(x);
  if (constant == nullptr || constant->size() < kFewestElements || !is_real(x->element()) ||
      permutation != std::vector{1, 0} || !scope_.region().is_outermost()) {
    return transpose(x, std::move(permutation));
  }
  return graph().add(Transpose{std::move(permutation)}, {x}, name())->result();
}

Value* Conversion::move_axis(Value* x, int from, int to) {
  require_axis(from, x->rank());
  require_axis(to, x->rank());
  std::vector<int> permutation = identity_permutation(x->rank());
  permutation.erase(permutation.begin() + from);
  permutation.insert(permutation.begin() + to, from);
  return reorder_axes(x, std::move(permutation));
}

Value* Conversion::reverse(Value* x, int axis) {
  require_axis(axis, x->rank());
  const Dim size = x->shape()[axis];
  return size == 0 || size == 1 ? x : slice(x, axis, size - 1, size, -1);
}

int resolve_axis(std::int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) invalid("axis ", axis, " is out of range for rank ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Dim size_between(const Value* x, int first, int end) {
  return element_count(std::span(x->shape()).subspan(first, end - first));
}

std::vector<int> axes_between(int first, int end) {
  std::vector<int> axes;
  for (int axis = first; axis < end; ++axis) axes.push_back(axis);
  return axes;
}

void require_rank(const Value* x, int least, int most) {
  if (x->rank() >= least && x->rank() <= most) return;
  invalid("expected ", x->rank() < least ? "at least " : "at most ",
          x->rank() < least ? least : most, " axes, got ", x->type().to_string());
}

}  // namespace fuseline
