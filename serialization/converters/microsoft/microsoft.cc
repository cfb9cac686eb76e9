#include "serialization/converters/microsoft/microsoft.h"

namespace fuseline {

Values lower_standard_op(Conversion& node, const std::string& op, Values inputs,
                         OnnxAttributes attributes) {
  const OnnxNode standard = {.op = op, .attributes = std::move(attributes), .name = node.name()};
  Conversion conversion(node.scope(), standard, std::move(inputs));
  return supported_ops().at(op).convert(conversion);
}

Value* add_optional(Conversion& node, Value* x, int input) {
  Value* term = node.optional_input(input);
  return term != nullptr ? node.add(x, term) : x;
}

void refuse_input(const Conversion& node, int input, const char* name) {
  if (node.optional_input(input) != nullptr) unsupported("the input ", name, " is not supported");
}

void refuse_flag(const Conversion& node, const char* attribute) {
  if (node.flag(attribute)) unsupported("attribute '", attribute, "' is supported only as 0");
}

std::optional<float> stated_attention_scale(const Conversion& node) {
  const float scale = node.real("scale", 0);
  return scale != 0 ? std::optional(scale) : std::nullopt;
}

}  // namespace fuseline
