#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "serialization/onnx/onnx_model.h"

namespace fuseline {

// The name of an ONNX value.
using ValueName = std::string;
using ValueNames = std::vector<ValueName>;

// Writes one ONNX graph, subgraph or function body.
class BodyWriter {
 public:
  static constexpr int kOpset = 21;

  // The whole model, with the contract of `export_onnx`.
  static OnnxModel write_model(const Graph& graph, const Tensors& values);

  ValueName add(const std::string& op, ValueNames inputs, OnnxAttributes attributes = {});
  ValueNames add_with_outputs(int count, const std::string& op, ValueNames inputs,
                              OnnxAttributes attributes = {});
  ValueName constant(const Tensor& value);
  ValueName scalar(ElementType type, double value);
  ValueName cast(const ValueName& x, ElementType to);
  // An int64 vector.
  ValueName sizes(const Shape& elements);
  // An int64 scalar.
  ValueName size(const Dim& size);
  ValueName reshape(const ValueName& x, const Shape& shape);

  // Makes `body` a function of the model, and calls it.
  ValueNames call(const std::string& function, const Graph& body, ValueNames arguments);
  // `body` as a graph attribute. Its inputs are `arguments`: names of this body, and `parameters`.
  OnnxAttribute subgraph(const Graph& body, std::vector<OnnxPort> parameters,
                         const ValueNames& arguments);
  ValueName new_name();

 private:
  // What all bodies of one model share.
  struct Shared {
    OnnxModel model;
    std::string prefix;  // No input or output of the model starts with it.
    std::int64_t names = 0;
  };
  enum class Kind : std::uint8_t { kModel, kSubgraph, kFunction };

  BodyWriter(Shared& shared, Kind kind, BodyWriter* outer)
      : shared_(shared), kind_(kind), outer_(outer) {}

  // Writes the nodes, and gives the outputs these names.
  void write(const Graph& graph, const ValueNames& arguments, const ValueNames& output_names,
             const Tensors& values = {});
  // An int64 scalar: how many of the conditions fail under which `graph` is right. Empty if it has
  // none.
  ValueName count_broken_conditions(const Graph& graph, const Tensors& values);
  ValueName failing_if_broken(const ValueName& x);
  ValueNames new_names(std::size_t count);
  // An int64 vector of one element.
  ValueName one_size(const Dim& size);
  ValueName compute_size(const Dim& size);
  ValueName find_symbol(const Dim& symbol);

  Shared& shared_;
  Kind kind_;
  BodyWriter* outer_;
  OnnxGraph body_;
  ValueName broken_conditions_;
  std::map<std::string, ValueName> sizes_;                  // By their text.
  std::map<std::string, const ValueName*> computed_sizes_;  // Valid while `write` runs.
  ValueNames size_arguments_;  // What a function's caller passes for its symbols.
};

// Adds the ONNX nodes that compute `node` from `operands`, and returns its results.
ValueNames write_node(BodyWriter& writer, const Node& node, const ValueNames& operands);

// The type in which an exported `node` takes an operand of type `element`. ONNX defines many ops
// for fewer types than Fuseline does, and runtimes implement fewer still, so it may be a wider one
// that gives the same result once that is cast back.
ElementType working_type(const Node& node, ElementType element);

}  // namespace fuseline
