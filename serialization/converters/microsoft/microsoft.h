// The ops of the domain com.microsoft, which ONNX Runtime's optimizer and quantizer write. Where
// their documentation leaves something open, they do what its CPU kernels do.
#pragma once

#include "serialization/converters/converters.h"

namespace fuseline {

constexpr const char* kMicrosoftDomain = "com.microsoft";

OpFamily microsoft_attention_ops();
OpFamily microsoft_fused_ops();
OpFamily microsoft_group_query_ops();
OpFamily microsoft_normalization_ops();
OpFamily microsoft_quantized_ops();

// The results of a standard op, as part of `node`.
Values lower_standard_op(Conversion& node, const std::string& op, Values inputs,
                         OnnxAttributes attributes = {});

// `x` plus that input, if it is given.
Value* add_optional(Conversion& node, Value* x, int input);

// These throw if the input is given, or the attribute is not zero.
void refuse_input(const Conversion& node, int input, const char* name);
void refuse_flag(const Conversion& node, const char* attribute);

// The attribute "scale" of an attention op, where zero stands for the default.
std::optional<float> stated_attention_scale(const Conversion& node);

// The inputs of a product of quantized matrices. A zero point may be null.
struct QuantizedMatrix {
  Value* steps;
  Value* scale;
  Value* zero_point;
};
Value* lower_scaled_integer_matmul(Conversion& node, const QuantizedMatrix& a,
                                   const QuantizedMatrix& b);

}  // namespace fuseline
