#include "serialization/import/size_tracker.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "ops/builder.h"
#include "ops/division.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/source.h"

namespace fuseline {
namespace {

bool may_hold_sizes(const Type& type) {
  constexpr std::int64_t kMostElements = 64;
  using enum ElementType;
  return (type.element == kInt64 || type.element == kInt32 || type.element == kBool) &&
         is_static(type.shape) && element_count(type.shape).constant() <= kMostElements;
}

// Whether `a < b`, where that is the same for all sizes.
std::optional<bool> decide_less(const Dim& a, const Dim& b) {
  if ((b - a - 1).is_nonnegative()) return true;
  if ((a - b).is_nonnegative()) return false;
  return std::nullopt;
}

// Exporters compare sizes with -1, which stands for "the rest"; a real size is assumed not to be.
std::optional<bool> decide_equal(Graph& graph, const Dim& a, const Dim& b) {
  if (a == b) return true;
  if (decide_less(a, b) == true || decide_less(b, a) == true) return false;
  if (a != -1 && b != -1) return std::nullopt;
  graph.assume_nonnegative(a == -1 ? b : a);
  return false;
}

std::optional<Dim> size_of_truth(std::optional<bool> truth) {
  if (!truth) return std::nullopt;
  return *truth ? 1 : 0;
}

// ONNX's division truncates, which is the floor where neither side is negative.
std::optional<Dim> size_quotient(Graph& graph, const Dim& a, const Dim& b) {
  if (b == 0) return std::nullopt;
  if (a.is_constant() && b.is_constant()) return scalar::div(a.constant(), b.constant());
  if (decide_less(a, 0) == true || decide_less(b, 1) == true) return std::nullopt;
  graph.assume_nonnegative(a);
  graph.assume_nonnegative(b - 1);
  return floor_div(a, b);
}

// A tracked bool is always a constant.
std::optional<Dim> apply_to_sizes(Graph& graph, PointwiseKind kind, const Shape& x) {
  switch (kind) {
    case PointwiseKind::kAdd:
      return x[0] + x[1];
    case PointwiseKind::kSub:
      return x[0] - x[1];
    case PointwiseKind::kMul:
      return x[0] * x[1];
    case PointwiseKind::kNeg:
      return 0 - x[0];
    case PointwiseKind::kMin:
      return min(x[0], x[1]);
    case PointwiseKind::kMax:
      return max(x[0], x[1]);
    case PointwiseKind::kAbs:
      return max(x[0], 0 - x[0]);
    case PointwiseKind::kDiv:
      return size_quotient(graph, x[0], x[1]);
    case PointwiseKind::kMod:
      if (!x[1].is_constant() || x[1] == 0) return std::nullopt;
      return x[0] - floor_div(x[0], x[1]) * x[1];
    case PointwiseKind::kEqual:
      return size_of_truth(decide_equal(graph, x[0], x[1]));
    case PointwiseKind::kLess:
      return size_of_truth(decide_less(x[0], x[1]));
    case PointwiseKind::kLessOrEqual:
      return size_of_truth(decide_less(x[0], x[1] + 1));
    case PointwiseKind::kNot:
      return 1 - x[0];
    case PointwiseKind::kSelect:
      return x[0] != 0 ? x[1] : x[2];
    default:
      return std::nullopt;
  }
}

std::optional<Shape> pointwise_sizes(Graph& graph, const Node& node,
                                     const std::vector<Shape>& operands) {
  const Extents extents = evaluate(node.result()->shape(), {});
  std::vector<Shape> arguments(element_count(extents));
  for (int k = 0; k < std::ssize(operands); ++k) {
    const auto offsets =
        strided_offsets(extents, broadcast_strides(evaluate(node.operand(k)->shape(), {})));
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      arguments[i].push_back(operands[k][offsets[i]]);
    }
  }
  Shape result;
  for (const Shape& x : arguments) {
    const std::optional<Dim> element = apply_to_sizes(graph, node.as<Pointwise>()->kind, x);
    if (!element) return std::nullopt;
    result.push_back(*element);
  }
  return result;
}

// Runs an op that only moves elements on their positions in place of their values.
Shape moved_sizes(const Node& node, const std::vector<Shape>& operands) {
  Shape pool;
  std::vector<Tensor> positions;
  for (int k = 0; k < std::ssize(operands); ++k) {
    Extents places(operands[k].size());
    std::iota(places.begin(), places.end(), std::ssize(pool));
    if (node.as<Gather>() != nullptr && k == 1) places = evaluate(operands[k], {});
    pool.insert(pool.end(), operands[k].begin(), operands[k].end());
    positions.push_back(
        tensor_of_integers(ElementType::kInt64, evaluate(node.operand(k)->shape(), {}), places));
  }
  const Types types = {{ElementType::kInt64, node.result()->shape()}};
  Shape result;
  for (const std::int64_t place : integers_of(interpret(node.op(), positions, types, {})[0])) {
    result.push_back(pool[place]);
  }
  return result;
}

// Sizes are assumed to fit an int32.
std::optional<Shape> cast_sizes(Graph& graph, Shape elements, ElementType to) {
  for (Dim& element : elements) {
    if (to == ElementType::kBool) {
      const std::optional<bool> is_zero = decide_equal(graph, element, 0);
      if (!is_zero) return std::nullopt;
      element = *is_zero ? 0 : 1;
    } else if (to == ElementType::kInt32 && element.is_constant()) {
      element = static_cast<std::int32_t>(element.constant());
    } else if (to == ElementType::kInt32) {
      graph.assume_nonnegative(std::numeric_limits<std::int32_t>::max() - element);
    }
  }
  return elements;
}

// Whether it is worth finding the elements of the node's operands in order to find its own. It is
// not for a node that drops most of them.
bool passes_sizes_on(const Node& node) {
  const bool is_arithmetic =
      is_elementwise(node) || only_moves(node) || node.as<CheckedDivisor>() != nullptr;
  const auto count = [](const Value* value) { return element_count(value->shape()).constant(); };
  return is_arithmetic && std::ranges::all_of(node.operands(), [&](const Value* operand) {
           return may_hold_sizes(operand->type()) && count(operand) <= count(node.result());
         });
}

}  // namespace

Shape SizeTracker::resolve(Value* value, const std::function<Shape(Value*)>& read) {
  if (std::optional<Shape> elements = find(value)) return *std::move(elements);
  std::optional<Shape> elements = follow(value, read, 0);
  return elements ? *std::move(elements) : read(value);
}

// A bool is never read, since a tracked one is a constant.
std::optional<Shape> SizeTracker::follow(Value* value, const std::function<Shape(Value*)>& read,
                                         int depth) {
  constexpr int kMostDepth = 64;
  if (!may_hold_sizes(value->type())) return std::nullopt;
  std::optional<Shape> elements = contents_of(value);
  const Node* node = value->producer();
  const auto is_found = [&](Value* x) { return follow(x, read, depth + 1).has_value(); };
  const bool is_bool = value->element() == ElementType::kBool;
  if (!elements && node != nullptr && depth < kMostDepth && passes_sizes_on(*node) &&
      (!is_bool || is_pointwise(value, PointwiseKind::kEqual)) &&
      std::ranges::all_of(node->operands(), is_found)) {
    elements = compute(*node);
  }
  if (!elements && !is_bool) elements = read(value);
  if (elements) contents_[value] = *elements;
  return elements;
}

std::optional<Shape> SizeTracker::find(const Value* value) {
  for (; nodes_seen_ < graph_.nodes().size(); ++nodes_seen_) {
    const Node& node = *graph_.nodes()[nodes_seen_];
    if (node.results().size() != 1 || !may_hold_sizes(node.result()->type())) continue;
    if (std::optional<Shape> contents = compute(node)) {
      contents_[node.result()] = *std::move(contents);
    }
  }
  return contents_of(value);
}

std::optional<Shape> SizeTracker::contents_of(const Value* value) const {
  if (const Tensor* tensor = constant_of(value);
      tensor != nullptr && may_hold_sizes(value->type())) {
    return shape_of(integers_of(*tensor));
  }
  const auto found = contents_.find(value);
  return found != contents_.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<Shape> SizeTracker::compute(const Node& node) {
  if (const auto* size = node.as<SizeValue>()) return Shape{size->size};
  std::vector<Shape> operands;
  for (const Value* operand : node.operands()) {
    std::optional<Shape> contents = contents_of(operand);
    if (!contents) return std::nullopt;
    operands.push_back(*std::move(contents));
  }
  if (node.as<Pointwise>() != nullptr) return pointwise_sizes(graph_, node, operands);
  if (node.as<CheckedDivisor>() != nullptr) return operands[0];
  if (const auto* cast = node.as<Cast>()) return cast_sizes(graph_, operands[0], cast->to);
  if (const auto* reduce = node.as<Reduce>();
      reduce != nullptr && element_count(node.result()->shape()) == 1) {
    if (reduce->kind == ReduceKind::kProduct) return Shape{element_count(operands[0])};
  }
  const auto* slice = node.as<Slice>();
  const bool moves = (only_moves(node) && (slice == nullptr || slice->start.is_constant())) ||
                     (node.as<Gather>() != nullptr && is_static(operands[1]));
  return moves ? std::optional(moved_sizes(node, operands)) : std::nullopt;
}

Value* materialize_sizes(Graph& graph, const Shape& elements, const Type& type) {
  Builder builder(graph);
  if (is_static(elements)) {
    return builder.constant(
        tensor_of_integers(type.element, evaluate(type.shape, {}), evaluate(elements, {})));
  }
  if (type.rank() == 0) return builder.cast(builder.size(elements[0]), type.element);
  Values parts;
  for (const Dim& element : elements) parts.push_back(builder.reshape(builder.size(element), {1}));
  return builder.cast(builder.reshape(builder.concat(parts, 0), type.shape), type.element);
}

}  // namespace fuseline
