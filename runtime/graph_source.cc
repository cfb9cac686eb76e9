#include "runtime/graph_source.h"

#include <algorithm>
#include <memory>

#include "absl/strings/str_join.h"

namespace fuseline {
namespace {

[[noreturn]] void refuse_shape(const DeclaredInput& input, const Extents& extents,
                               const std::string& why = "") {
  invalid("input '", input.name, "' has shape ", to_string(extents), ", but the model expects ",
          describe_type(input), why);
}

}  // namespace

GraphSource source_of(const Model& model) {
  return {declared_inputs(model),
          [model](const InputFacts& facts) { return import_graph(model, facts); },
          optional_inputs(model),
          [model](const std::vector<std::string>& names) {
            return source_of(with_inputs_fed(model, names));
          }};
}

GraphSource source_of(const Graph& graph) {
  const auto copy = std::make_shared<Graph>(graph.clone());
  copy->tidy();
  return {inputs_of(graph), [copy](const InputFacts&) { return copy->clone(); }};
}

std::vector<DeclaredInput> inputs_of(const Graph& graph) {
  std::vector<DeclaredInput> inputs;
  for (const Value* input : graph.inputs()) {
    inputs.push_back({graph.input_names()[input->index()], input->element(), input->shape()});
  }
  return inputs;
}

std::string describe_type(const DeclaredInput& input) {
  return name_of(input.element) + (input.shape ? to_string(*input.shape) : " of any shape");
}

const DeclaredInput* find_input(const GraphSource& source, const std::string& name) {
  for (const std::vector<DeclaredInput>* inputs : {&source.inputs, &source.optional_inputs}) {
    const auto found = std::ranges::find(*inputs, name, &DeclaredInput::name);
    if (found != inputs->end()) return &*found;
  }
  return nullptr;
}

const DeclaredInput& input_named(const GraphSource& source, const std::string& name) {
  if (const DeclaredInput* input = find_input(source, name)) return *input;
  const auto append = [](std::string* text, const DeclaredInput& input) {
    absl::StrAppend(text, "'", input.name, "' ", describe_type(input));
  };
  invalid("the model has no input '", name, "'; it takes ",
          source.inputs.empty() ? "none" : absl::StrJoin(source.inputs, ", ", append));
}

std::vector<std::string> fed_optional_inputs(const GraphSource& source, const Tensors& given) {
  std::vector<std::string> names;
  for (const DeclaredInput& input : source.optional_inputs) {
    if (given.contains(input.name) && std::ranges::count(names, input.name) == 0) {
      names.push_back(input.name);
    }
  }
  return names;
}

void require_fixed_sizes(const DeclaredInput& input, const Extents& extents) {
  const auto suits = [](const Dim& declared, std::int64_t extent) {
    return !declared.is_constant() || declared == extent;
  };
  if (std::ranges::any_of(extents, [](std::int64_t extent) { return extent < 0; }) ||
      (input.shape && !std::ranges::equal(*input.shape, extents, suits))) {
    refuse_shape(input, extents);
  }
}

void bind_shape(const DeclaredInput& input, const Extents& extents, Sizes& sizes) {
  require_fixed_sizes(input, extents);
  for (std::size_t axis = 0; input.shape && axis < extents.size(); ++axis) {
    const std::optional<std::string> symbol = (*input.shape)[axis].as_symbol();
    if (!symbol) continue;
    const std::int64_t bound = sizes.try_emplace(*symbol, extents[axis]).first->second;
    if (bound != extents[axis]) {
      refuse_shape(input, extents, absl::StrCat(", and ", *symbol, " is ", bound, " elsewhere"));
    }
  }
}

}  // namespace fuseline
