#include "serialization/import/scope.h"

#include <algorithm>

#include "serialization/converters/converters.h"
#include "serialization/import/import.h"
#include "serialization/import/import_limits.h"

namespace fuseline {
namespace {

int standard_opset(const Opsets& opsets, int fallback) {
  const auto found = opsets.find("");
  return found != opsets.end() ? static_cast<int>(found->second) : fallback;
}

// Throws the exception in flight again, with the node named in its message. Where `graph` has
// assumed something of its sizes, a fault may be the assumption's, and only real sizes can tell.
[[noreturn]] void rethrow_naming(const OnnxNode& node, const Graph& graph) {
  const auto message = [&](const Error& error) {
    return absl::StrCat(node.op, " '", node.label(), "': ", error.what());
  };
  try {
    throw;
  } catch (const SizeConflict& error) {
    throw SizeConflict(message(error), error.first, error.second);
  } catch (const UnknownSize& error) {
    throw UnknownSize(message(error), error.size);
  } catch (const UnknownValues& error) {
    throw UnknownValues(message(error), error.inputs);
  } catch (const Error& error) {
    if (error.code() == absl::StatusCode::kInvalidArgument &&
        !std::ranges::all_of(graph.assumptions(), &Dim::is_constant)) {
      throw UnknownSize(message(error));
    }
    throw Error(error.code(), message(error));
  }
}

void require_possible_type(const Type& type) {
  if (type.rank() > kMostAxes) unsupported(type.rank(), " axes pass the limit of ", kMostAxes);
  Dim span = size_of(type.element);  // Throws on overflow, which an empty axis does not excuse.
  for (const Dim& size : type.shape) {
    if (size.is_constant() && size.constant() < 0) {
      invalid(to_string(type.shape), " is not a possible shape");
    }
    if (size != 0) span = span * size;
  }
}

}  // namespace

Scope::Scope(Shared& shared, Region& region, int opset, int depth)
    : shared_(shared), region_(region), opset_(opset), depth_(depth) {
  if (depth > kMostNesting) {
    exhausted("subgraphs and functions nest deeper than the limit of ", kMostNesting);
  }
}

Values Scope::import_model(const OnnxModel& model, Region& region, const Values& inputs) {
  for (const Value* input : inputs) require_possible_type(input->type());
  Shared shared = {model};
  return Scope(shared, region, standard_opset(model.opsets, 0), 0).import_body(model.graph, inputs);
}

Values Scope::import_subgraph(const OnnxGraph& subgraph, const Values& arguments,
                              Region& region) const {
  Scope inner(shared_, region, opset_, depth_ + 1);
  inner.outer_ = this;
  inner.call_attributes_ = call_attributes_;
  return inner.import_body(subgraph, arguments);
}

const OnnxAttribute* Scope::resolve(const OnnxAttribute& attribute) const {
  const auto* reference = std::get_if<AttributeReference>(&attribute);
  if (reference == nullptr) return &attribute;
  const auto found = call_attributes_.find(reference->name);
  return found != call_attributes_.end() ? &found->second : nullptr;
}

void Scope::require_within_limits() const { shared_.budget.add_nodes(region_.take_new_nodes()); }

std::uint64_t Scope::number_for(const std::string& label) const {
  return std::hash<std::string>()(label) + shared_.numbers_given[label]++;
}

Values Scope::import_body(const OnnxGraph& body, const Values& arguments) {
  if (arguments.size() != body.inputs.size()) {
    invalid("the body takes ", body.inputs.size(), " inputs, but is given ", arguments.size());
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) values_[body.inputs[i].name] = arguments[i];
  for (const auto& [name, tensor] : body.initializers) {
    shared_.budget.note_stored(tensor);
    values_[name] = Builder(region_.graph()).constant(tensor);
  }
  require_within_limits();
  for (const OnnxNode& node : body.nodes) {
    try {
      import_node(node);
    } catch (const Error&) {
      rethrow_naming(node, region_.graph());
    }
  }
  Values outputs;
  for (const OnnxPort& output : body.outputs) {
    outputs.push_back(look_up(output.name));
    if (outputs.back() == nullptr) invalid("output '", output.name, "' has no value");
  }
  return outputs;
}

void Scope::import_node(const OnnxNode& node) {
  shared_.budget.add_onnx_node();
  for (const auto& [name, attribute] : node.attributes) {
    if (const auto* tensor = std::get_if<Tensor>(resolve(attribute))) {
      shared_.budget.note_stored(*tensor);
    }
  }
  Values inputs;
  for (const std::string& name : node.inputs) inputs.push_back(look_up(name));
  Values results;
  if (const OnnxFunction* function = shared_.model.function_called_by(node)) {
    results = call(*function, node, std::move(inputs));
  } else {
    if (opset_ == 0) invalid("the model names no version of the standard opset");
    Conversion conversion(*this, node, std::move(inputs));
    results = find_support(node)->convert(conversion);
  }
  results.resize(node.outputs.size());
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (node.outputs[i].empty()) continue;
    if (results[i] == nullptr) unsupported("output ", i, " is not supported");
    require_possible_type(results[i]->type());
    values_[node.outputs[i]] = region_.simplified(results[i]);
  }
  require_within_limits();
}

Values Scope::call(const OnnxFunction& function, const OnnxNode& node, Values arguments) const {
  Scope inner(shared_, region_, standard_opset(function.opsets, opset_), depth_ + 1);
  inner.call_attributes_ = function.defaults;
  for (const auto& [name, attribute] : node.attributes) {
    if (const OnnxAttribute* value = resolve(attribute)) inner.call_attributes_[name] = *value;
  }
  arguments.resize(std::max(arguments.size(), function.body.inputs.size()));
  return inner.import_body(function.body, arguments);
}

Value* Scope::look_up(const std::string& name) const {
  if (name.empty()) return nullptr;
  for (const Scope* scope = this; scope != nullptr; scope = scope->outer_) {
    const auto found = scope->values_.find(name);
    if (found == scope->values_.end()) continue;
    return found->second != nullptr ? region_.capture(found->second, scope->region_) : nullptr;
  }
  invalid("'", name, "' is used but never defined");
}

}  // namespace fuseline
