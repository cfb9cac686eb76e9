#include "serialization/onnx/onnx_model.h"

#include <algorithm>
#include <array>

#include "graph/error.h"

namespace fuseline {
namespace {

using enum ElementType;

// By TensorProto.DataType: the element type, or the name of a type that Fuseline lacks.
constexpr auto kOnnxTypes = std::to_array<std::variant<ElementType, const char*>>({"undefined",
                                                                                   kFloat32,
                                                                                   kUInt8,
                                                                                   kInt8,
                                                                                   kUInt16,
                                                                                   kInt16,
                                                                                   kInt32,
                                                                                   kInt64,
                                                                                   "string",
                                                                                   kBool,
                                                                                   kFloat16,
                                                                                   kFloat64,
                                                                                   kUInt32,
                                                                                   kUInt64,
                                                                                   "complex64",
                                                                                   "complex128",
                                                                                   kBFloat16,
                                                                                   "float8e4m3fn",
                                                                                   "float8e4m3fnuz",
                                                                                   "float8e5m2",
                                                                                   "float8e5m2fnuz",
                                                                                   "uint4",
                                                                                   "int4",
                                                                                   "float4e2m1",
                                                                                   "float8e8m0",
                                                                                   "uint2",
                                                                                   "int2"});

}  // namespace

ElementType element_type_from_onnx(std::int64_t code) {
  if (code < 0 || code >= std::ssize(kOnnxTypes)) unsupported("unsupported type number ", code);
  if (const auto* type = std::get_if<ElementType>(&kOnnxTypes[code])) return *type;
  unsupported("unsupported type ", std::get<const char*>(kOnnxTypes[code]));
}

int onnx_code_of(ElementType type) {
  return static_cast<int>(std::ranges::find(kOnnxTypes, decltype(kOnnxTypes)::value_type(type)) -
                          kOnnxTypes.begin());
}

OnnxPort port_of(std::string name, const Type& type) {
  std::vector<OnnxSize> shape;
  shape.reserve(type.shape.size());
  for (const Dim& size : type.shape) {
    shape.push_back(size.is_constant() ? OnnxSize(size.constant()) : OnnxSize(size.to_string()));
  }
  return {std::move(name), type.element, std::move(shape)};
}

const OnnxFunction* OnnxModel::function_called_by(const OnnxNode& node) const {
  const auto found = functions.find({node.domain, node.op, node.overload});
  return found != functions.end() ? &found->second : nullptr;
}

}  // namespace fuseline
