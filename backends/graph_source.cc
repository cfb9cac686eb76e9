#include "backends/graph_source.h"

#include <algorithm>
#include <memory>

#include "absl/strings/str_join.h"

namespace fuseline {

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

std::size_t input_position(std::span<const DeclaredInput> inputs, const std::string& name) {
  const auto found = std::ranges::find(inputs, name, &DeclaredInput::name);
  if (found != inputs.end()) return found - inputs.begin();
  const auto append = [](std::string* text, const DeclaredInput& input) {
    absl::StrAppend(text, "'", input.name, "' ", describe_type(input));
  };
  invalid("the model has no input '", name, "'; it takes ",
          inputs.empty() ? "none" : absl::StrJoin(inputs, ", ", append));
}

void bind_shape(const DeclaredInput& input, const Extents& extents, Sizes& sizes) {
  const auto refuse = [&](const auto&... why) {
    invalid("input '", input.name, "' has shape ", to_string(extents), ", but the model expects ",
            describe_type(input), why...);
  };
  if (std::ranges::any_of(extents, [](std::int64_t extent) { return extent < 0; })) refuse();
  if (!input.shape) return;
  if (input.shape->size() != extents.size()) refuse();
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    const Dim& declared = (*input.shape)[axis];
    if (const std::optional<std::string> symbol = declared.as_symbol()) {
      const std::int64_t bound = sizes.try_emplace(*symbol, extents[axis]).first->second;
      if (bound != extents[axis]) refuse(", and ", *symbol, " is ", bound, " elsewhere");
    } else if (declared != extents[axis]) {
      refuse();
    }
  }
}

}  // namespace fuseline
