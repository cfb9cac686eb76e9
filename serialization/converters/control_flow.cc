// If, Loop and Scan. What is known at import is resolved there, so that it fuses like any graph.
#include "ops/control_flow.h"

#include <algorithm>
#include <functional>
#include <ranges>

#include "ops/indexing.h"
#include "ops/source.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/trip_count.h"
#include "serialization/import/scope.h"

namespace fuseline {
namespace {

constexpr std::int64_t kNoTripLimit = std::numeric_limits<std::int64_t>::max();

const OnnxGraph& subgraph_of(const Conversion& node, const char* attribute) {
  return *node.required<std::shared_ptr<const OnnxGraph>>(attribute);
}

Value* as_scalar(Builder& builder, Value* x, ElementType type) {
  if (x->element() != type) {
    invalid("expected one ", name_of(type), ", got ", x->type().to_string());
  }
  return builder.reshape(x, {});
}

std::shared_ptr<const Graph> finish_region(Region& region, const Values& outputs) {
  for (Value* output : outputs) {
    region.graph().add_output(absl::StrCat("result", region.graph().outputs().size()), output);
  }
  return std::make_shared<const Graph>(region.finish());
}

// Runs `attempt`. Gives nothing if it meets something that only more knowledge can get past.
template <class Attempt>
std::optional<Values> unless_unsupported(Attempt attempt) {
  try {
    return attempt();
  } catch (const Error& error) {
    if (error.code() != absl::StatusCode::kUnimplemented) throw;
    return std::nullopt;
  }
}

// A number that the graph's structure follows from. Where the data decides it, there is a graph for
// each value, which a call picks once it has computed the number.
std::int64_t decided(Conversion& node, Value* scalar) {
  if (node.scope().region().is_setting(scalar)) return node.known_integers(scalar)[0];
  return node.known_size(node.cast(scalar, ElementType::kInt64)).constant();
}

// Both branches must take the same inputs, so each captures all that either does.
std::optional<Values> branch_at_run_time(Conversion& node, Value* condition) {
  Region& outer = node.scope().region();
  Region then_region(&outer);
  Region else_region(&outer);
  const Values then_outputs =
      node.scope().import_subgraph(subgraph_of(node, "then_branch"), {}, then_region);
  for (Value* value : then_region.captured()) else_region.capture(value, outer);
  const Values else_outputs =
      node.scope().import_subgraph(subgraph_of(node, "else_branch"), {}, else_region);
  for (Value* value : else_region.captured()) then_region.capture(value, outer);
  if (types_of(then_outputs) != types_of(else_outputs)) return std::nullopt;

  Values operands = then_region.captured();
  operands.insert(operands.begin(), condition);
  return node.emit_all(
      If{finish_region(then_region, then_outputs), finish_region(else_region, else_outputs)},
      operands);
}

Values convert_if(Conversion& node) {
  Region& region = node.scope().region();
  Value* condition = as_scalar(node, node.input(0), ElementType::kBool);
  if (!region.is_setting(condition)) {
    if (auto results = unless_unsupported([&] { return branch_at_run_time(node, condition); })) {
      return *results;
    }
  }
  const char* branch = decided(node, condition) != 0 ? "then_branch" : "else_branch";
  return node.scope().import_subgraph(subgraph_of(node, branch), {}, region);
}

// One trip of a Loop or a Scan.
struct Trip {
  Value* go;
  Values carried;
  Values rows;
};

// A Loop or a Scan. Its results are the carried values, then the stacked rows.
struct Iteration {
  Value* limit;
  Value* go;
  Values carried;
  std::int64_t wanted_stacks;
  std::function<Trip(Region& region, Value* number, const Values& carried)> add_trip;
};

// Splits the outputs of a body that follow its condition.
Trip trip_of(Value* go, std::span<Value* const> outputs, std::size_t carried) {
  if (outputs.size() < carried) invalid("the body has fewer outputs than it has carried values");
  const auto rows = outputs.subspan(carried);
  return {go, {outputs.begin(), rows.begin()}, {rows.begin(), rows.end()}};
}

// Makes `region` the body of any trip: its inputs are the trip's number and the carried values.
Trip add_any_trip(const Iteration& loop, Region& region) {
  Value* number = region.graph().add_input("trip", {ElementType::kInt64, {}});
  Values carried;
  for (const Value* value : loop.carried) {
    carried.push_back(
        region.graph().add_input(absl::StrCat("carried", carried.size()), value->type()));
  }
  return loop.add_trip(region, number, carried);
}

// Unset unless the model states the whole of it.
std::optional<Type> stated_type_of(const OnnxPort& port) {
  if (!port.element || !port.shape) return std::nullopt;
  Type type = {*port.element, {}};
  for (const OnnxSize& size : *port.shape) {
    if (!std::holds_alternative<std::int64_t>(size)) return std::nullopt;
    type.shape.emplace_back(std::get<std::int64_t>(size));
  }
  return type;
}

// For a loop that makes no trip. The values that a first trip would start with may make no sense to
// the body, like an index into an empty tensor, so they are the last resort.
Types row_types_without_trips(Conversion& node, const Iteration& loop) {
  Region unused(&node.scope().region());
  if (const auto rows = unless_unsupported([&] { return add_any_trip(loop, unused).rows; })) {
    return types_of(*rows);
  }
  const std::vector<OnnxPort>& outputs = subgraph_of(node, "body").outputs;
  const auto count = static_cast<std::size_t>(loop.wanted_stacks);
  Types stated;
  for (const OnnxPort& port : std::span(outputs).last(std::min(count, outputs.size()))) {
    if (const std::optional<Type> type = stated_type_of(port)) stated.push_back(*type);
  }
  if (stated.size() == count) return stated;
  return types_of(loop.add_trip(node.scope().region(), node.size(0), loop.carried).rows);
}

Values empty_stacks(Conversion& node, const Iteration& loop) {
  Values stacks;
  for (Type& row : row_types_without_trips(node, loop)) {
    row.shape.insert(row.shape.begin(), 0);
    stacks.push_back(node.filled(row.element, row.shape, 0));
  }
  return stacks;
}

// Repeats the body in place. Gives nothing if `goes_on`, which reads a condition, cannot tell.
std::optional<Values> unrolled(Conversion& node, const Iteration& loop, std::int64_t limit,
                               const std::function<std::optional<double>(Value*)>& goes_on) {
  Trip trip = {loop.go, loop.carried};
  std::vector<Values> stacks;
  std::int64_t number = 0;
  for (; number < limit; ++number) {
    const std::optional<double> go = goes_on(trip.go);
    if (!go) return std::nullopt;
    if (*go == 0) break;
    trip = loop.add_trip(node.scope().region(), node.size(number), trip.carried);
    stacks.resize(trip.rows.size());
    for (std::size_t i = 0; i < stacks.size(); ++i) {
      stacks[i].push_back(node.insert_axis(trip.rows[i], 0));
    }
  }
  Values results = trip.carried;
  for (const Values& rows : stacks) results.push_back(node.concat(rows, 0));
  if (number == 0 && loop.wanted_stacks > 0) {
    std::ranges::copy(empty_stacks(node, loop), std::back_inserter(results));
  }
  return results;
}

// `body`, but it always goes on.
std::shared_ptr<const Graph> without_condition(const Graph& body) {
  const auto copy = std::make_shared<Graph>(body.clone());
  const int count = static_cast<int>(body.outputs().size());
  copy->add_output("go", Builder(*copy).scalar(ElementType::kBool, 1));
  std::vector<int> kept = axes_between(0, count);
  kept[0] = count;
  copy->keep_outputs(kept);
  copy->tidy();
  return copy;
}

// One Loop op. Gives nothing if the carried values change shape.
std::optional<Values> rolled(Conversion& node, const Iteration& loop) {
  const auto joined = [](Values first, const Values& second, const Values& third = {}) {
    first.insert(first.end(), second.begin(), second.end());
    first.insert(first.end(), third.begin(), third.end());
    return first;
  };
  Region region(&node.scope().region());
  const Trip trip = add_any_trip(loop, region);
  if (types_of(trip.carried) != types_of(loop.carried)) return std::nullopt;
  const auto carried = static_cast<int>(loop.carried.size());
  std::optional<Dim> trips =
      counted_trips(node, loop.go, loop.carried, region, joined({trip.go}, trip.carried));
  const bool runs_to_limit = scalar_of(trip.go) == 1 && scalar_of(loop.go) == 1;
  const auto body = finish_region(region, joined({trip.go}, trip.carried, trip.rows));
  Values operands = joined({loop.limit, loop.go}, loop.carried, region.captured());

  const auto limit = [&] { return max(node.known_size(loop.limit), 0); };
  if (trips) {
    if (scalar_of(loop.limit) != static_cast<double>(kNoTripLimit)) trips = min(*trips, limit());
  } else if (trip.rows.empty()) {
    return node.emit_all(Loop{body, carried}, operands);
  } else {
    trips = runs_to_limit ? limit()
                          : node.known_size(count_trips_by_running(node, *body, operands, carried));
  }
  operands[0] = node.size(*trips);
  operands[1] = node.scalar(ElementType::kBool, 1);
  return node.emit_all(Loop{without_condition(*body), carried, *trips}, operands);
}

// A short loop is unrolled and a longer one is not, unless nothing else can serve it.
Values lower_iteration(Conversion& node, const Iteration& loop) {
  constexpr double kShort = 16;
  constexpr std::int64_t kMostUnrolled = 4096;
  if (const std::optional<double> limit = scalar_of(loop.limit); limit && *limit <= kShort) {
    if (auto results = unrolled(node, loop, static_cast<std::int64_t>(*limit), scalar_of)) {
      return *results;
    }
  }
  if (auto results = unless_unsupported([&] { return rolled(node, loop); })) return *results;
  std::int64_t trips = 0;
  const auto results = unrolled(node, loop, decided(node, loop.limit), [&](Value* go) {
    return ++trips <= kMostUnrolled ? std::optional(node.known_scalar(go)) : std::nullopt;
  });
  if (!results) unsupported("it must be unrolled, but runs more than ", kMostUnrolled, " times");
  return *results;
}

// Whether the body's output is its input, unchanged.
bool passes_through(const OnnxGraph& body, std::size_t input, std::size_t output) {
  if (input >= body.inputs.size() || output >= body.outputs.size()) return false;
  std::string name = body.outputs[output].name;
  for (const OnnxNode& node : std::views::reverse(body.nodes)) {
    const bool is_copy = node.op == "Identity" && node.domain.empty() && node.inputs.size() == 1;
    if (is_copy && node.outputs == std::vector{name}) name = node.inputs[0];
  }
  return name == body.inputs[input].name;
}

// Without a condition among the inputs, the body's own is ignored. Exporters carry weights and
// sizes through a loop unchanged; the body gets those as what they are outside.
Values convert_loop(Conversion& node) {
  Value* limit = node.optional_input(0);
  Value* go = node.optional_input(1);
  if (limit == nullptr && go == nullptr) invalid("the loop never ends");
  const OnnxGraph& body = subgraph_of(node, "body");
  Values results = node.inputs_from(2);
  std::vector<std::size_t> changing;
  Values carried;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (passes_through(body, 2 + i, 1 + i)) continue;
    changing.push_back(i);
    carried.push_back(results[i]);
  }
  const auto add_trip = [&](Region& region, Value* number, const Values& state) {
    Builder builder(region.graph());
    Value* yes = builder.scalar(ElementType::kBool, 1);
    Values arguments = {number, yes};
    for (std::size_t i = 0, next = 0; i < results.size(); ++i) {
      const bool changes = next < changing.size() && changing[next] == i;
      arguments.push_back(changes ? state[next++]
                                  : region.capture(results[i], node.scope().region()));
    }
    const Values outputs = node.scope().import_subgraph(body, arguments, region);
    if (outputs.empty()) invalid("the body has no outputs");
    Trip trip = trip_of(go != nullptr ? as_scalar(builder, outputs[0], ElementType::kBool) : yes,
                        std::span(outputs).subspan(1), results.size());
    trip.carried.clear();
    for (const std::size_t i : changing) trip.carried.push_back(outputs[1 + i]);
    return trip;
  };
  const Values ends = lower_iteration(
      node,
      {limit != nullptr ? as_scalar(node, limit, ElementType::kInt64) : node.size(kNoTripLimit),
       go != nullptr ? as_scalar(node, go, ElementType::kBool) : node.scalar(ElementType::kBool, 1),
       carried, node.output_count() - std::ssize(results), add_trip});
  for (std::size_t i = 0; i < changing.size(); ++i) results[changing[i]] = ends[i];
  results.insert(results.end(), ends.begin() + std::ssize(changing), ends.end());
  return results;
}

std::int64_t scan_setting(const Conversion& node, const char* attribute, std::size_t index) {
  const Extents values = node.find<Extents>(attribute).value_or(Extents());
  return index < values.size() ? values[index] : 0;
}

Value* row_at(Builder builder, Value* sequence, Value* number) {
  const std::optional<double> known = scalar_of(number);
  Value* row =
      known && sequence->shape()[0] != 0
          ? builder.slice(sequence, 0, static_cast<std::int64_t>(*known), 1)
          : builder.emit(Gather{0}, {sequence, builder.with_rank(number, sequence->rank())});
  return builder.reshape(row, {row->shape().begin() + 1, row->shape().end()});
}

// The scanned inputs, each to be read forward along its first axis.
Values scanned_sequences(Conversion& node, int first) {
  Values sequences;
  for (Value* x : node.inputs_from(first)) {
    const int axis =
        resolve_axis(scan_setting(node, "scan_input_axes", sequences.size()), x->rank());
    x = node.move_axis(x, axis, 0);
    const bool backward = scan_setting(node, "scan_input_directions", sequences.size()) != 0;
    sequences.push_back(backward ? node.reverse(x, 0) : x);
    require_equal(sequences[0]->shape()[0], x->shape()[0], "the lengths of the scanned inputs");
  }
  return sequences;
}

Values convert_scan(Conversion& node) {
  if (node.opset() < 9) unsupported("the batched Scan of opset 8 is not supported");
  const auto scanned = node.required<std::int64_t>("num_scan_inputs");
  Values states = node.inputs_from(0);
  if (scanned < 1 || scanned > std::ssize(states)) invalid("num_scan_inputs is not possible");
  states.resize(states.size() - scanned);
  const Values sequences = scanned_sequences(node, static_cast<int>(states.size()));
  const auto add_trip = [&](Region& region, Value* number, Values arguments) {
    Builder builder(region.graph());
    for (Value* sequence : sequences) {
      arguments.push_back(row_at(builder, region.capture(sequence, node.scope().region()), number));
    }
    return trip_of(builder.scalar(ElementType::kBool, 1),
                   node.scope().import_subgraph(subgraph_of(node, "body"), arguments, region),
                   states.size());
  };
  Values results = lower_iteration(
      node, {node.size(sequences[0]->shape()[0]), node.scalar(ElementType::kBool, 1), states,
             node.output_count() - std::ssize(states), add_trip});
  for (std::size_t i = 0; states.size() + i < results.size(); ++i) {
    Value*& stack = results[states.size() + i];
    if (scan_setting(node, "scan_output_directions", i) != 0) stack = node.reverse(stack, 0);
    stack = node.move_axis(stack, 0,
                           resolve_axis(scan_setting(node, "scan_output_axes", i), stack->rank()));
  }
  return results;
}

}  // namespace

OpFamily control_flow_ops() {
  return {
      {"If", convert_if, 1, "else_branch then_branch"},
      {"Loop", convert_loop, kAnyCount, "body",
       "if the data decides when it ends, no shapes that change from trip to trip"},
      {"Scan", convert_scan, kAnyCount,
       "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes "
       "scan_output_directions",
       "from opset 9"},
  };
}

}  // namespace fuseline
