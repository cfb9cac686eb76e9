// From a Model to the IR.
//
// Import is a function of what is known about the inputs. With nothing known it gives one graph for
// all sizes. A model whose structure depends on a size or on a small input (an If on a shape, axes
// given as data), and a call that the general graph's types or assumptions do not cover, is
// imported again with those facts. A size that the data decides is a symbol that the graph itself
// computes. Where the graph does not cover its value, that too becomes a fact.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/model.h"
#include "graph/graph.h"

namespace fuseline {

// An input as the model declares it. An axis without a name has a symbol of its own.
struct DeclaredInput {
  std::string name;
  ElementType element;
  std::optional<Shape> shape;  // Unset where even the rank is open.
};

// What a call has found of the sizes that a graph computes, by their symbols: a value, or only that
// it is negative. The graph still computes each, as the bits that differ from that value or from
// -1, and so shows whether the fact holds for another call.
class SizeFacts {
 public:
  using Entries = std::map<std::string, std::optional<std::int64_t>>;

  // The graph for these facts has computed `computed` for `symbol`, and does not cover it.
  void learn(const std::string& symbol, std::int64_t computed);
  [[nodiscard]] const Entries& entries() const { return entries_; }
  // "NonZero#0 = 0, Slice#1 < 0"
  [[nodiscard]] std::string to_string() const;

 private:
  Entries entries_;
};

struct InputFacts {
  std::map<std::string, Extents> shapes;
  Tensors values;  // On the host.
  // The model gives one name to sizes that differ, so that only its ops can say which are equal.
  bool size_names_differ = false;
  SizeFacts sizes;
};

// Import needs the data of these inputs among its facts.
class UnknownValues : public Error {
 public:
  UnknownValues(const std::string& message, std::vector<std::string> names)
      : Error(absl::StatusCode::kFailedPrecondition, message), inputs(std::move(names)) {}

  std::vector<std::string> inputs;
};

// The inputs that every call gives.
const std::vector<DeclaredInput>& declared_inputs(const Model& model);
// The inputs that have an initializer. Import takes them as constants.
const std::vector<DeclaredInput>& optional_inputs(const Model& model);
// `model`, in which these of its optional inputs have no initializer and follow the other inputs.
Model with_inputs_fed(const Model& model, const std::vector<std::string>& names);

// A tidy graph with all of the model's inputs and outputs, in order. Each axis of an input is a
// constant or one symbol. Throws UnknownSize if it needs the inputs' shapes, UnknownValues if it
// needs their data, and otherwise an Error that names the node at fault. If it needs the value of a
// computed size, the graph has no outputs: it computes that size, and covers no value of it.
Graph import_graph(const Model& model, const InputFacts& facts = {});

}  // namespace fuseline
