#include "serialization/import/import.h"

#include <algorithm>

#include "ops/builder.h"
#include "serialization/arrays/arrays.h"
#include "serialization/import/scope.h"
#include "serialization/model_source.h"

namespace fuseline {
namespace {

Type input_type(const DeclaredInput& input, const InputFacts& facts) {
  if (const auto value = facts.values.find(input.name); value != facts.values.end()) {
    return type_of(value->second);
  }
  if (const auto shape = facts.shapes.find(input.name); shape != facts.shapes.end()) {
    return {input.element, shape_of(shape->second)};
  }
  if (!input.shape) throw UnknownSize(absl::StrCat("input '", input.name, "' has no stated rank"));
  Shape shape = *input.shape;
  for (std::size_t axis = 0; facts.size_names_differ && axis < shape.size(); ++axis) {
    if (!shape[axis].is_constant()) shape[axis] = unnamed_size(input.name, axis);
  }
  return {input.element, std::move(shape)};
}

// Puts `size` for `symbol` in the inputs' shapes, if it is one and they can hold that size.
bool bind_symbol(const Dim& symbol, const Dim& size, Types& inputs) {
  const bool is_plain = size.is_constant() ? size.is_nonnegative() : size.as_symbol().has_value();
  if (!symbol.as_symbol() || !is_plain) return false;
  bool found = false;
  for (Type& type : inputs) {
    for (Dim& axis : type.shape) {
      if (axis != symbol) continue;
      axis = size;
      found = true;
    }
  }
  return found;
}

// Takes two sizes to be equal in the next attempt. False if no symbol can be given up for that.
bool resolve_conflict(const SizeConflict& conflict, ComputedSizes& computed, Types& inputs) {
  const Dim& a = conflict.first;
  const Dim& b = conflict.second;
  if (computed.is_computed(a) || computed.is_computed(b)) {
    return computed.guess_equal(a, b) || computed.guess_bounds_lie_inside();
  }
  return bind_symbol(b, a, inputs) || bind_symbol(a, b, inputs);
}

// What has been imported so far, as a graph that asks for the computed sizes which may get import
// past `need`. Throws if facts about the inputs should come first.
Graph ask_for_sizes(Region& region, const InputFacts& facts, const UnknownSize& need) {
  const ComputedSizes& computed = region.computed_sizes();
  std::set<std::string> symbols = computed.data_symbols(need.size);
  const auto is_fixed = [](const Value* input) { return is_static(input->shape()); };
  if (symbols.empty() && std::ranges::all_of(region.graph().inputs(), is_fixed)) {
    symbols = computed.data_symbols();
  }
  if (symbols.empty() && facts.shapes.size() == region.graph().inputs().size()) {
    invalid(need.what());  // Nothing is left open.
  }
  if (symbols.empty()) throw UnknownSize(need.what());
  std::vector<std::string> settings;
  for (const std::string& symbol : symbols) {
    std::ranges::copy(computed.origin_of(symbol).settings, std::back_inserter(settings));
  }
  if (!settings.empty()) throw UnknownValues(need.what(), settings);
  for (const std::string& symbol : symbols) {
    region.graph().assume_nonnegative(-1 - Dim::symbol(symbol));
  }
  return region.finish();
}

Graph import_with_types(const OnnxModel& model, const Types& types, const Tensors& values,
                        Region& region) {
  Graph& graph = region.graph();
  Values inputs;
  for (const OnnxPort& port : model.graph.inputs) {
    Value* input = graph.add_input(port.name, types[inputs.size()]);
    const auto value = values.find(port.name);
    inputs.push_back(value != values.end()
                         ? Builder(graph).constant(converted(value->second, input->element()))
                         : input);
  }
  const Values outputs = Scope::import_model(model, region, inputs);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    graph.add_output(model.graph.outputs[i].name, outputs[i]);
  }
  return region.finish();
}

}  // namespace

const std::vector<DeclaredInput>& declared_inputs(const Model& model) {
  return ModelAccess::source(model).inputs;
}

const std::vector<DeclaredInput>& optional_inputs(const Model& model) {
  return ModelAccess::source(model).optional_inputs;
}

Model with_inputs_fed(const Model& model, const std::vector<std::string>& names) {
  OnnxModel onnx = ModelAccess::source(model).onnx;
  OnnxGraph& graph = onnx.graph;
  for (const std::string& name : names) {
    const auto port = std::ranges::find(graph.optional_inputs, name, &OnnxPort::name);
    graph.inputs.push_back(std::move(*port));
    graph.optional_inputs.erase(port);
    graph.initializers.erase(name);
  }
  return ModelAccess::create(std::move(onnx));
}

Graph import_graph(const Model& model, const InputFacts& facts) {
  Types types;
  for (const DeclaredInput& input : declared_inputs(model)) {
    types.push_back(input_type(input, facts));
  }
  ComputedSizes computed(facts.sizes);
  // Each round has one symbol fewer than the last, or no clamped bounds.
  for (bool has_guessed = false;; has_guessed = true) {
    computed.restart(types);
    Region region(computed);
    try {
      return import_with_types(ModelAccess::source(model).onnx, types, facts.values, region);
    } catch (const SizeConflict& conflict) {
      if (!resolve_conflict(conflict, computed, types))
        return ask_for_sizes(region, facts, conflict);
    } catch (const UnknownSize& need) {
      return ask_for_sizes(region, facts, need);
    } catch (const Error& error) {
      // Sizes that were taken to be equal may broadcast instead.
      if (!has_guessed || error.code() != absl::StatusCode::kInvalidArgument) throw;
      return ask_for_sizes(region, facts, UnknownSize(error.what()));
    }
  }
}

}  // namespace fuseline
