#pragma once

#include <functional>
#include <vector>

#include "serialization/import/import.h"

namespace fuseline {

// Where an Engine gets its graphs: a Model, or in tests a graph built by hand.
struct GraphSource {
  std::vector<DeclaredInput> inputs;
  // With the contract of `import_graph`.
  std::function<Graph(const InputFacts&)> import;
  // Those that a call may leave out, and the source of which some of them are plain inputs.
  std::vector<DeclaredInput> optional_inputs;
  std::function<GraphSource(const std::vector<std::string>& names)> feeding;
};

GraphSource source_of(const Model& model);

// Gives a copy of `graph`, whatever the facts.
GraphSource source_of(const Graph& graph);

// The inputs of `graph`, each axis of which must be a constant or one symbol.
std::vector<DeclaredInput> inputs_of(const Graph& graph);

// "float32[batch,n,128]", or "float32 of any shape".
std::string describe_type(const DeclaredInput& input);

// The input, plain or optional, that is called `name`. Null if there is none.
const DeclaredInput* find_input(const GraphSource& source, const std::string& name);
// The same, but it throws, listing the inputs, if there is none.
const DeclaredInput& input_named(const GraphSource& source, const std::string& name);

// The names of the optional inputs that are among `given`, in the model's order.
std::vector<std::string> fed_optional_inputs(const GraphSource& source, const Tensors& given);

// Throws, saying what was expected, if `extents` contradicts the rank or a fixed size of `input`.
void require_fixed_sizes(const DeclaredInput& input, const Extents& extents);

// Adds the sizes that `extents` gives to the symbols of `input`. Throws as above, and also if
// it contradicts the sizes so far.
void bind_shape(const DeclaredInput& input, const Extents& extents, Sizes& sizes);

}  // namespace fuseline
