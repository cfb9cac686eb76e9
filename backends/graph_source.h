#pragma once

#include <functional>
#include <span>
#include <vector>

#include "serialization/import.h"

namespace fuseline {

// Where an Engine gets its graphs: a Model, or in tests a graph built by hand.
struct GraphSource {
  std::vector<DeclaredInput> inputs;
  // With the contract of `import_graph`.
  std::function<Graph(const InputFacts&)> import;
};

inline GraphSource source_of(const Model& model) {
  return {declared_inputs(model),
          [model](const InputFacts& facts) { return import_graph(model, facts); }};
}

// Gives a copy of `graph`, whatever the facts.
GraphSource source_of(const Graph& graph);

// The inputs of `graph`, each axis of which must be a constant or one symbol.
std::vector<DeclaredInput> inputs_of(const Graph& graph);

// "float32[batch,n,128]", or "float32 of any shape".
std::string describe_type(const DeclaredInput& input);

// The position of the input called `name`. Throws, listing the inputs, if there is none.
std::size_t input_position(std::span<const DeclaredInput> inputs, const std::string& name);

// Adds the sizes that `extents` gives to the symbols of `input`. Throws, saying what was expected,
// if it contradicts the declared shape or the sizes so far.
void bind_shape(const DeclaredInput& input, const Extents& extents, Sizes& sizes);

}  // namespace fuseline
