// Ops that stand for a few standard ones. They are taken apart, for the passes to fuse anew.
#include <algorithm>

#include "serialization/converters/lowerings.h"
#include "serialization/converters/microsoft/microsoft.h"

namespace fuseline {
namespace {

Values convert_biased_gelu(Conversion& node) {
  return lower_standard_op(node, "Gelu", {add_optional(node, node.input(0), 1)},
                           {{"approximate", node.op() == "FastGelu" ? "tanh" : "none"}});
}

Values convert_quick_gelu(Conversion& node) {
  return lower_standard_op(node, "Swish", {node.input(0)}, {{"alpha", node.real("alpha", 1.702F)}});
}

// The attributes of the standard op that "activation" names, in the order of "activation_params".
std::vector<std::string> activation_parameters(const std::string& activation) {
  const std::map<std::string, std::vector<std::string>> parameters = {
      {"Clip", {"min", "max"}},
      {"Elu", {"alpha"}},
      {"HardSigmoid", {"alpha", "beta"}},
      {"HardSwish", {}},
      {"LeakyRelu", {"alpha"}},
      {"Relu", {}},
      {"Selu", {"alpha", "gamma"}},
      {"Sigmoid", {}},
      {"Softplus", {}},
      {"Softsign", {}},
      {"Tanh", {}},
      {"ThresholdedRelu", {"alpha"}}};
  const auto found = parameters.find(activation);
  if (found == parameters.end()) unsupported("unsupported activation '", activation, "'");
  return found->second;
}

// Input 3 is added before the activation.
Values convert_fused_conv(Conversion& node) {
  Value* y = add_optional(node, supported_ops().at("Conv").convert(node)[0], 3);
  const std::string activation = node.text("activation", "");
  if (activation.empty()) return {y};
  const std::vector<std::string> names = activation_parameters(activation);
  const auto values =
      node.find<std::vector<float>>("activation_params").value_or(std::vector<float>());
  if (values.size() != names.size()) {
    invalid(activation, " takes ", names.size(), " activation_params, got ", values.size());
  }
  OnnxAttributes attributes;
  for (std::size_t i = 0; i < names.size(); ++i) attributes[names[i]] = values[i];
  return lower_standard_op(node, activation, {y}, std::move(attributes));
}

Values convert_fused_gemm(Conversion& node) {
  const auto activation = node.required<std::string>("activation");
  const std::vector<std::string> names = activation_parameters(activation);
  OnnxAttributes attributes;
  for (const std::string name : {"alpha", "beta", "gamma"}) {
    const std::optional<float> value = node.find<float>("activation_" + name);
    if (!value) continue;
    if (std::ranges::count(names, name) == 0) invalid(activation, " takes no ", name);
    attributes[name] = *value;
  }
  return lower_standard_op(node, activation, supported_ops().at("Gemm").convert(node),
                           std::move(attributes));
}

// Transposing the batch makes the first axis that of the rows.
Values convert_fused_matmul(Conversion& node) {
  const auto operand = [&](int input, const std::string& letter) {
    Value* x = node.input(input);
    const int last = x->rank() - 1;
    if (node.flag("transBatch" + letter)) x = node.move_axis(x, 0, last - 1);
    return node.flag("trans" + letter) && last > 0 ? node.move_axis(x, last, last - 1) : x;
  };
  Value* left = operand(0, "A");
  Value* product = lower_matmul(node, left, operand(1, "B"));
  require_real(product->type());
  const float alpha = node.real("alpha", 1);
  return {alpha == 1 ? product : node.mul(product, node.number(product, alpha))};
}

}  // namespace

OpFamily microsoft_fused_ops() {
  return {
      {"BiasGelu", convert_biased_gelu, 2},
      {"FastGelu", convert_biased_gelu, 2},
      {"FusedConv", convert_fused_conv, 4,
       "activation activation_params auto_pad dilations group kernel_shape pads strides",
       "at most 3 spatial axes"},
      {"FusedGemm", convert_fused_gemm, 3,
       "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
       "no ScaledTanh or ParametricSoftplus"},
      {"FusedMatMul", convert_fused_matmul, 2, "alpha transA transB transBatchA transBatchB"},
      {"Gelu", convert_biased_gelu},
      {"QuickGelu", convert_quick_gelu, 1, "alpha"},
  };
}

}  // namespace fuseline
