// An ONNX model as plain structs, so that only the reader and the writer see protobuf.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "fuseline/tensor.h"

namespace fuseline {

struct OnnxGraph;

// In a function's body: the attribute of the call that has this name.
struct AttributeReference {
  std::string name;
};

using OnnxAttribute =
    std::variant<std::int64_t, float, std::string, Tensor, std::shared_ptr<const OnnxGraph>,
                 std::vector<std::int64_t>, std::vector<float>, std::vector<std::string>,
                 AttributeReference>;
using OnnxAttributes = std::map<std::string, OnnxAttribute>;

struct OnnxNode {
  std::string op;
  std::vector<std::string> inputs;  // An empty name leaves an optional one out.
  std::vector<std::string> outputs;
  OnnxAttributes attributes;
  std::string name;
  std::string domain;  // Empty for the standard ops.
  std::string overload;
};

// A fixed size, or a name, which may be empty.
using OnnxSize = std::variant<std::int64_t, std::string>;

// An input or output as it is declared.
struct OnnxPort {
  std::string name;
  std::optional<ElementType> element;
  std::optional<std::vector<OnnxSize>> shape;
};

struct OnnxGraph {
  std::vector<OnnxPort> inputs;  // Without those that have an initializer.
  std::vector<OnnxPort> outputs;
  Tensors initializers;
  std::vector<OnnxNode> nodes;
};

struct OnnxFunction {
  std::string domain;
  std::string name;
  std::string overload;
  OnnxGraph body;
  std::vector<std::string> required_attributes;
  OnnxAttributes default_attributes;
  std::map<std::string, std::int64_t> opsets;  // By domain.
};

struct OnnxModel {
  OnnxGraph graph;
  std::vector<OnnxFunction> functions;
  std::map<std::string, std::int64_t> opsets;  // By domain.
  std::map<std::string, std::string> metadata;
};

// The element type that ONNX gives this number; throws, naming the type, if there is none.
ElementType element_type_from_onnx(std::int64_t code);
int onnx_code_of(ElementType type);

}  // namespace fuseline
