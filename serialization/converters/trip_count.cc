#include "serialization/converters/trip_count.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "ops/control_flow.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "serialization/import/scope.h"

namespace fuseline {
namespace {

// Converters from TensorFlow compare their counters as float32.
constexpr std::int64_t kMostCounted = 1 << 24;

// `value` before the reshapes and casts that keep any count up to kMostCounted.
Value* before_recasting(Value* value) {
  const auto keeps_counts = [](const Value* x) { return size_of(x->element()) >= 4; };
  while (value->defined_by<Reshape>() != nullptr ||
         (value->defined_by<Cast>() != nullptr && keeps_counts(value) &&
          is_signed_integer(value->source()->element()))) {
    value = value->source();
  }
  return value;
}

// The one size in `value`, which may also be a whole real constant.
std::optional<Dim> count_in(Region& region, Value* value) {
  value = before_recasting(value);
  if (const std::optional<double> number = scalar_of(value)) {
    if (std::fabs(*number) > kMostCounted || *number != std::floor(*number)) return std::nullopt;
    return static_cast<std::int64_t>(*number);
  }
  const std::optional<Shape> sizes = region.find_sizes(value);
  return sizes && sizes->size() == 1 ? std::optional(sizes->front()) : std::nullopt;
}

// The input of a body to which `value` adds one, or null.
Value* incremented_input(Value* value) {
  value = before_recasting(value);
  if (!is_pointwise(value, PointwiseKind::kAdd) || size_of(value->element()) < 4) return nullptr;
  for (const int side : {0, 1}) {
    Value* counter = before_recasting(value->source(side));
    if (counter->producer() == nullptr && scalar_of(value->source(1 - side)) == 1) return counter;
  }
  return nullptr;
}

// The operands of the comparison `a < b` that `condition` is.
std::optional<std::pair<Value*, Value*>> compared_in(Value* condition) {
  condition = before_recasting(condition);
  if (!is_pointwise(condition, PointwiseKind::kLess)) return std::nullopt;
  return std::pair(condition->source(0), condition->source(1));
}

// Which inputs of `body` its condition depends on, in this trip or through later ones.
std::vector<bool> inputs_that_decide(const Graph& body, int carried) {
  std::vector<bool> decides(body.inputs().size());
  std::unordered_set<const Value*> seen;
  Values pending = {body.outputs()[0]};
  while (!pending.empty()) {
    const Value* value = pending.back();
    pending.pop_back();
    if (!seen.insert(value).second) continue;
    if (const Node* producer = value->producer()) {
      pending.insert(pending.end(), producer->operands().begin(), producer->operands().end());
      continue;
    }
    decides[value->index()] = true;
    if (value->index() <= carried) pending.push_back(body.outputs()[value->index()]);
  }
  return decides;
}

}  // namespace

std::optional<Dim> counted_trips(Conversion& node, Value* go, const Values& initial, Region& body,
                                 const Values& next) {
  Region& outer = node.scope().region();
  const auto test = compared_in(next[0]);
  const Value* counter = test ? incremented_input(test->first) : nullptr;
  if (counter == nullptr || counter->index() >= std::ssize(next)) return std::nullopt;
  const int position = counter->index();  // The trip's number comes first.
  if (position > 0 && incremented_input(next[position]) != counter) return std::nullopt;
  const std::optional<Dim> first = position > 0 ? count_in(outer, initial[position - 1]) : 0;
  const std::optional<Dim> end = count_in(body, test->second);
  if (!first || !end || !first->is_nonnegative()) return std::nullopt;

  const auto entry = compared_in(go);
  const bool enters_alike =
      entry && count_in(outer, entry->first) == first && count_in(outer, entry->second) == end;
  if (!enters_alike && !scalar_of(go)) return std::nullopt;
  node.graph().assume_nonnegative(kMostCounted - *first);
  node.graph().assume_nonnegative(kMostCounted - *end);
  if (enters_alike) return max(*end - *first, 0);
  return scalar_of(go) == 0 ? 0 : max(*end - *first, 1);
}

Value* count_trips_by_running(Conversion& node, const Graph& body, const Values& operands,
                              int carried) {
  const std::vector<bool> decides = inputs_that_decide(body, carried);
  const auto is_carried = [&](int input) { return input <= carried && decides[input]; };
  std::vector<int> order = axes_between(1, static_cast<int>(decides.size()));
  const auto invariant = std::ranges::partition(order, is_carried);

  // It carries the count, and then the values that decide. The others stay as they start.
  Graph counting;
  Builder builder(counting);
  Values arguments(decides.size(), counting.add_input("trip", {ElementType::kInt64, {}}));
  counting.add_input("count", {ElementType::kInt64, {}});
  Values given = {operands[0], operands[1], node.size(0)};
  for (const int input : order) {
    arguments[input] = counting.add_input(body.input_names()[input], body.inputs()[input]->type());
    given.push_back(operands[input + 1]);
  }
  const Values outputs = counting.inline_graph(body, arguments);
  counting.add_output("go", outputs[0]);
  counting.add_output("count", builder.add(arguments[0], builder.size(1)));
  order.erase(invariant.begin(), invariant.end());
  for (const int input : order) counting.add_output(body.output_names()[input], outputs[input]);
  counting.tidy();
  return node.emit(
      Loop{std::make_shared<const Graph>(std::move(counting)), 1 + static_cast<int>(order.size())},
      given);
}

}  // namespace fuseline
