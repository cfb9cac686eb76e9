// An ONNX model as plain structs, so that only the reader and the writer see protobuf.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graph/type.h"

namespace fuseline {

struct OnnxGraph;

// In a function's body: the attribute of the call that has this name.
struct AttributeReference {
  std::string name;
  int type = 0;  // As AttributeProto numbers it.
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
  std::string scopes;  // The modules that it ran in, as PyTorch's exporter lists them.

  // What messages call the node: its name, or else that of an output.
  [[nodiscard]] std::string label() const {
    return name.empty() && !outputs.empty() ? outputs[0] : name;
  }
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
  std::vector<OnnxPort> optional_inputs;  // Those that have one.
};

// The version of each domain.
using Opsets = std::map<std::string, std::int64_t>;

struct OnnxFunction {
  OnnxGraph body;
  std::vector<std::string> attributes;  // Those without a default.
  OnnxAttributes defaults;
  Opsets opsets;
};

struct OnnxModel {
  OnnxGraph graph;
  std::map<std::array<std::string, 3>, OnnxFunction> functions;  // By domain, name and overload.
  Opsets opsets;
  std::map<std::string, std::string> metadata;
  std::vector<std::filesystem::path> external_files;  // That its tensors were read from.

  // Null unless the node calls one of the model's own functions.
  [[nodiscard]] const OnnxFunction* function_called_by(const OnnxNode& node) const;
};

// The element type that ONNX gives this number; throws, naming the type, if there is none.
ElementType element_type_from_onnx(std::int64_t code);
int onnx_code_of(ElementType type);

OnnxPort port_of(std::string name, const Type& type);

}  // namespace fuseline
