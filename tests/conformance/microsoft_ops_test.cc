// The ops of com.microsoft reach the fusions, for all sizes. tests/python/test_microsoft_*.py check
// the lowerings themselves.
#include "backends/device.h"
#include "ops/fused/fusion.h"
#include "tests/serialization/support.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

using enum ElementType;

OnnxNode microsoft_node(std::string op, std::vector<std::string> inputs,
                        std::vector<std::string> outputs, OnnxAttributes attributes = {}) {
  return {.op = std::move(op),
          .inputs = std::move(inputs),
          .outputs = std::move(outputs),
          .attributes = std::move(attributes),
          .domain = "com.microsoft"};
}

void expect_one_fused_attention(const Model& model) {
  for (const Target& target : {Target::h100(), Target::a100(), find_target(Device::kCpu)}) {
    Graph graph = import_graph(model);
    optimize(graph, {.target = target});
    const auto is_attention = [](const Node* node) {
      return node->as<Fusion>() != nullptr && node->op().attributes() == "attention";
    };
    EXPECT_EQ(std::ranges::count_if(graph.nodes(), is_attention), 1) << target.name;
  }
}

CONFORMANCE_TEST(MicrosoftOps, AnEncoderLayer) {
  for (const ElementType type : {kFloat32, kFloat16}) {
    const Model model = model_of(
        {.inputs = {{"ids", kInt32, {{"n", "m"}}}, {"mask", kInt32, {{"n", "m"}}}},
         .outputs = {{"y"}},
         .initializers = {{"words", random_tensor(type, {2, 64}, 1)},
                          {"places", random_tensor(type, {80, 64}, 2)},
                          {"scale", random_tensor(type, {64}, 3, 0.5)},
                          {"shift", random_tensor(type, {64}, 4, 0.5)},
                          {"qkv", random_tensor(type, {64, 192}, 5, 0.1)},
                          {"bias", random_tensor(type, {192}, 6, 0.1)}},
         .nodes = {microsoft_node("EmbedLayerNormalization",
                                  {"ids", "", "words", "places", "", "scale", "shift", "mask"},
                                  {"x", "ends"}),
                   microsoft_node("Attention", {"x", "qkv", "bias", "ends"}, {"seen"},
                                  {{"num_heads", std::int64_t{2}}}),
                   microsoft_node("BiasGelu", {"seen", "shift"}, {"active"}),
                   microsoft_node("SkipLayerNormalization", {"active", "x", "scale"}, {"y"})}});
    expect_one_fused_attention(model);
    expect_conforms(model, {{.sizes = {{"n", 2}, {"m", 70}}}, {.sizes = {{"n", 1}, {"m", 19}}}});
  }
}

CONFORMANCE_TEST(MicrosoftOps, CausalHeadsAfterAPast) {
  const Model model = model_of(
      {.inputs = {float_port("x", {"n", "m", 64}), float_port("past", {"n", 2, "p", 32})},
       .outputs = {{"y"}, {"keys"}},
       .nodes = {microsoft_node(
           "MultiHeadAttention", {"x", "x", "x", "", "", "", "past", "past"}, {"y", "keys"},
           {{"num_heads", std::int64_t{2}}, {"unidirectional", std::int64_t{1}}})}});
  expect_one_fused_attention(model);
  expect_conforms(model, {{.sizes = {{"n", 2}, {"m", 70}, {"p", 0}}},
                          {.sizes = {{"n", 1}, {"m", 3}, {"p", 67}}}});
}

// The total length is the size of a mask, as in the models of ONNX Runtime's builder.
CONFORMANCE_TEST(MicrosoftOps, ADecoderLayerOfFourBitWeights) {
  Tensor steps = host_tensor(kUInt8, {256, 2, 16});
  for (std::int64_t i = 0; i < steps.size(); ++i) set_integer(steps, i, i * i / 7);
  const auto integer = [](std::int64_t value) { return OnnxAttribute(value); };
  const Model model = model_of(
      {.inputs = {float_port("x", {2, "m", 64}),
                  float_port("past", {2, 2, "p", 32}),
                  float_port("mask", {"t"}),
                  {"last", kInt32, {{2}}}},
       .outputs = {{"y"}, {"keys"}, {"values"}},
       .initializers = {{"steps", steps},
                        {"scales", random_tensor(kFloat32, {256, 2}, 1, 0.02)},
                        {"table", random_tensor(kFloat32, {80, 16}, 2, 0.5)}},
       .nodes = {
           {"Size", {"mask"}, {"size"}},
           {"Cast", {"size"}, {"total"}, {{"to", integer(6)}}},
           microsoft_node("MatMulNBits", {"x", "steps", "scales"}, {"qkv"},
                          {{"K", integer(64)}, {"N", integer(256)}, {"block_size", integer(32)}}),
           microsoft_node("GroupQueryAttention",
                          {"qkv", "", "", "past", "past", "last", "total", "table", "table"},
                          {"y", "keys", "values"},
                          {{"num_heads", integer(4)},
                           {"kv_num_heads", integer(2)},
                           {"do_rotary", integer(1)}})}});
  expect_one_fused_attention(model);
  const auto call = [](int tokens, int past, int total) {
    return InputSpec{
        .sizes = {{"m", tokens}, {"p", past}, {"t", total}},
        .values = {{"last", tensor_of_integers(kInt32, {2}, Extents{total - 1, total - 3})}}};
  };
  expect_conforms(model, {call(70, 0, 70), call(1, 70, 71), call(1, 79, 9)});
}

}  // namespace
}  // namespace fuseline
