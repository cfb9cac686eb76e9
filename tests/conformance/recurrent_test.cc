#include <array>
#include <cmath>
#include <limits>

#include "graph/host_tensor.h"
#include "runtime/engine.h"
#include "tests/support/conformance.h"
#include "tests/support/recurrent_models.h"

namespace fuseline {
namespace {

using enum ElementType;

void expect_stack_conforms(const StackModel& model,
                           std::vector<InputSpec> specs = {sequences(3, 5), sequences(10, 1)},
                           std::source_location where = std::source_location::current()) {
  expect_conforms(model.build(), std::move(specs), {}, where);
}

InputSpec ragged(std::int64_t steps, const Extents& lengths) {
  InputSpec spec = sequences(std::ssize(lengths), steps);
  spec.values["lengths"] = tensor_of_integers(kInt32, {std::ssize(lengths)}, lengths);
  return spec;
}

// Two steps of one unit on x = 1, -2, where every input weight is 1 and every state weight 0.5.
std::vector<double> run_one_unit(const std::string& op, std::int64_t gates,
                                 const std::vector<GraphBuilder::Attribute>& attributes) {
  GraphBuilder graph;
  const auto filled = [&](double value) {
    return graph.constant(tensor_of_reals(kFloat32, {1, gates, 1}, std::vector(gates, value)));
  };
  graph.output("y", graph.node(op, {graph.input("x", kFloat32, {2, 1, 1}), filled(1), filled(0.5)},
                               attributes));
  Engine engine(source_of(value_or_throw(graph.build())), CheckOptions().baseline);
  return reals_of(
      engine.run({{"x", tensor_of_reals(kFloat32, {2, 1, 1}, std::array{1.0, -2.0})}}).at("y"));
}

TEST(Recurrent, ActivationsTakeTheirParametersInTurn) {
  // f = x / 4 + 1 / 2 and g = max(x, x / 8), so the first state is 1/4 and the second sum is -15/8.
  const std::vector<double> y = run_one_unit("GRU", 3,
                                             {{"activations", {"Affine", "LeakyRelu"}},
                                              {"activation_alpha", {0.25, 0.125}},
                                              {"activation_beta", {0.5}}});
  const double gate = -1.875 / 4 + 0.5;
  EXPECT_DOUBLE_EQ(y[0], 0.25);
  EXPECT_NEAR(y[1], (1 - gate) * (-2 + gate * 0.125) / 8 + gate * 0.25, 1e-7);
}

TEST(Recurrent, ClipsAndRunsInReverse) {
  const std::vector<double> y = run_one_unit("RNN", 1, {{"clip", 1.5}, {"direction", "reverse"}});
  EXPECT_NEAR(y[1], std::tanh(-1.5), 1e-7);
  EXPECT_NEAR(y[0], std::tanh(1 + 0.5 * std::tanh(-1.5)), 1e-7);
}

TEST(Recurrent, NamesWhatIsWrong) {
  const auto message = [](const GraphBuilder::Attribute& attribute) {
    return std::string(guarded([&] {
                         run_one_unit("LSTM", 4, {attribute});
                         return absl::OkStatus();
                       }).message());
  };
  EXPECT_NE(message({"direction", "up"}).find("unknown direction 'up'"), std::string::npos);
  EXPECT_NE(message({"activations", {"Tanh"}}).find("expected 3 activations"), std::string::npos);
  EXPECT_NE(message({"activations", {"Swish"}}).find("'Swish'"), std::string::npos);
  EXPECT_NE(message({"hidden_size", 2}).find("hidden_size"), std::string::npos);
  EXPECT_NE(message({"clip", -1.0}).find("clip must be positive"), std::string::npos);
}

// Their sequences share warps on the stepwise path, whose last block is not full.
CONFORMANCE_TEST(Recurrent, NarrowLayersAtAHugeBatch) {
  for (const auto& [op, hidden] : {std::pair("GRU", 5), {"LSTM", 2}}) {
    expect_stack_conforms({.op = op, .layers = 1, .inputs = 3, .hidden = hidden, .head = 0},
                          {sequences(3, 4), sequences(16'003, 2)});
  }
  expect_stack_conforms(
      {.hidden = 11, .direction = "bidirectional", .has_lengths = true, .has_peepholes = true},
      {ragged(4, {4, 0, 2, 1, 3, 4, 4, 2, 3})});
}

CONFORMANCE_TEST(Recurrent, Lstm) { expect_stack_conforms({.layers = 3}); }

CONFORMANCE_TEST(Recurrent, GruWithOddSizes) {
  expect_stack_conforms({.op = "GRU", .inputs = 7, .hidden = 69, .batch_first = false});
}

CONFORMANCE_TEST(Recurrent, ReversedRnnFromZeros) {
  expect_stack_conforms(
      {.op = "RNN", .direction = "reverse", .has_states = false, .has_bias = false});
}

CONFORMANCE_TEST(Recurrent, RaggedBidirectionalLstm) {
  expect_stack_conforms({.direction = "bidirectional", .has_lengths = true},
                        {ragged(6, {5, 0, 6, 1, 2, 3, 4, 6, 2})});
}

CONFORMANCE_TEST(Recurrent, RaggedReversedGruStack) {
  expect_stack_conforms({.op = "GRU", .direction = "reverse", .has_lengths = true},
                        {ragged(6, {5, 0, 6, 1})});
}

CONFORMANCE_TEST(Recurrent, NoStepsOrNoSequences) {
  expect_stack_conforms({.head = 0}, {sequences(3, 0), sequences(0, 3)});
}

CONFORMANCE_TEST(Recurrent, HalfPrecision) {
  expect_stack_conforms({.layers = 1, .element = kFloat16});
  expect_stack_conforms({.op = "GRU", .element = kBFloat16});
}

CONFORMANCE_TEST(Recurrent, DoublePrecision) { expect_stack_conforms({.element = kFloat64}); }

CONFORMANCE_TEST(Recurrent, LstmWithEveryAttribute) {
  expect_stack_conforms(
      {.direction = "bidirectional",
       .has_lengths = true,
       .has_peepholes = true,
       .attributes = {{"clip", 1.5},
                      {"input_forget", 1},
                      {"activations",
                       {"HardSigmoid", "Elu", "Softsign", "Sigmoid", "ScaledTanh", "Softplus"}},
                      {"activation_alpha", {0.3, 0.7, 1.2}},
                      {"activation_beta", {0.4, 0.8}}}},
      {ragged(4, {3, 0, 4})});
}

CONFORMANCE_TEST(Recurrent, GruThatResetsFirst) {
  expect_stack_conforms({.op = "GRU",
                         .hidden = 13,
                         .direction = "bidirectional",
                         .attributes = {{"linear_before_reset", 0}}});
}

CONFORMANCE_TEST(Recurrent, WeightsThatAreNotConstant) {
  expect_stack_conforms({.weights_are_inputs = true});
}

CONFORMANCE_TEST(Recurrent, InputsAndStatesOutsideFloat16) {
  for (const char* op : {"LSTM", "GRU"}) {
    InputSpec tiny = sequences(3, 4);
    tiny.values["x"] = random_tensor(kFloat32, {3, 4, 12}, 1, 1e-7);
    expect_stack_conforms({.op = op, .has_states = false, .has_bias = false, .head = 0}, {tiny});

    // One large element a sequence, so that no sum of two cancels.
    InputSpec large = sequences(2, 4);
    large.values = {{"x", random_tensor(kFloat32, {2, 4, 12}, 2)},
                    {"h0", random_tensor(kFloat32, {2, 2, 20}, 3)}};
    set_real(large.values["x"], 5, 1e12);
    set_real(large.values["h0"], 27, 1e6);
    expect_stack_conforms({.op = op}, {large});
  }
}

// A time stamp that the model ignores must not drown the other features of its frame.
CONFORMANCE_TEST(Recurrent, AHugeFeatureWithoutWeight) {
  for (const auto& [op, gates] : {std::pair("LSTM", 4), std::pair("GRU", 3)}) {
    GraphBuilder graph;
    const Tensor input_weights = random_tensor(kFloat32, {1, gates * 8, 6}, 1);
    // The harness also reverses x, which swaps features 2 and 3.
    for (int row = 0; row < gates * 8; ++row) {
      for (const int feature : {2, 3}) set_real(input_weights, row * 6 + feature, 0);
    }
    std::vector<GraphBuilder::Attribute> attributes;
    if (gates == 3) attributes.emplace_back("linear_before_reset", 1);
    graph.output("y",
                 graph.node(op,
                            {graph.input("x", kFloat32, {4, 2, 6}), graph.constant(input_weights),
                             graph.constant(random_tensor(kFloat32, {1, gates * 8, 8}, 2, 0.3))},
                            attributes));
    const Tensor x = random_tensor(kFloat32, {4, 2, 6}, 3);
    for (int frame = 0; frame < 8; ++frame) set_real(x, frame * 6 + 2, 1.7e18);
    expect_conforms(value_or_throw(graph.build()), {{.values = {{"x", x}}}});
  }
}

// The output gate is all but shut, and the sequence is as small as it is.
CONFORMANCE_TEST(Recurrent, AClosedGateKeepsItsPrecision) {
  GraphBuilder graph;
  const Tensor bias = random_tensor(kFloat32, {1, 64}, 1, 0.1);
  for (int unit = 0; unit < 8; ++unit) set_real(bias, 8 + unit, -18);
  graph.output("y", graph.node("LSTM", {graph.input("x", kFloat32, {4, 2, 6}),
                                        graph.constant(random_tensor(kFloat32, {1, 32, 6}, 2, 0.4)),
                                        graph.constant(random_tensor(kFloat32, {1, 32, 8}, 3)),
                                        graph.constant(bias)}));
  expect_conforms(value_or_throw(graph.build()));
}

CONFORMANCE_TEST(Recurrent, ALengthOutOfRangeFailsTheCall) {
  const GraphSource source = source_of(StackModel{.has_lengths = true}.build());
  for (const Configuration& configuration : configurations_of_test()) {
    Engine engine(source, configuration.options);
    const auto status_with = [&](std::int64_t length) {
      return guarded([&] {
        engine.run(make_inputs(source, ragged(3, {2, length})));
        return absl::OkStatus();
      });
    };
    for (const std::int64_t length : {-1, 4}) {
      EXPECT_NE(status_with(length).message().find("sequence length"), std::string::npos)
          << configuration.name << ": " << status_with(length);
    }
    EXPECT_TRUE(status_with(3).ok()) << configuration.name;
  }
}

// As from the logarithm of silence. One in a frame or a state makes every sum infinite, not NaN.
CONFORMANCE_TEST(Recurrent, AnInfinitySaturatesTheGates) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  InputSpec spec = sequences(2, 4);
  spec.values["x"] = random_tensor(kFloat32, {2, 4, 12}, 1);
  set_real(spec.values["x"], 17, -kInfinity);
  expect_stack_conforms({.op = "GRU"}, {spec});

  spec.values["h0"] = random_tensor(kFloat32, {2, 2, 20}, 2);
  set_real(spec.values["h0"], 27, kInfinity);
  expect_stack_conforms({.op = "LSTM"}, {spec});
}

TEST(RecurrentOnGpu, FullClusters) {
  REQUIRE_GPU();
  expect_stack_conforms({.layers = 3, .inputs = 128, .hidden = 256}, {sequences(10, 6)});
}

TEST(RecurrentOnGpu, WideInputs) {
  REQUIRE_GPU();
  expect_stack_conforms({.inputs = 601, .hidden = 70}, {sequences(11, 7)});
  expect_stack_conforms({.op = "GRU", .hidden = 256, .direction = "bidirectional"},
                        {sequences(3, 7)});
}

TEST(RecurrentOnGpu, LargeClusters) {
  REQUIRE_GPU();
  expect_stack_conforms({.inputs = 200, .hidden = 500}, {sequences(3, 4)});
  expect_stack_conforms({.op = "GRU", .hidden = 330}, {sequences(3, 4)});
}

TEST(RecurrentOnGpu, MoreClustersThanFit) {
  REQUIRE_GPU();
  expect_stack_conforms({.layers = 18, .hidden = 8}, {sequences(77, 5), sequences(250, 3)});
}

// On the general path, these batches are past what the wide kernel takes.
TEST(RecurrentOnGpu, FusedLayersStepByStep) {
  REQUIRE_GPU();
  Extents lengths(2200);
  for (std::size_t i = 0; i < lengths.size(); ++i) lengths[i] = static_cast<std::int64_t>(i % 4);
  InputSpec spec = ragged(3, lengths);
  for (const char* op : {"LSTM", "GRU"}) {
    const StackModel model = {
        .op = op, .layers = 1, .direction = "bidirectional", .has_lengths = true};
    expect_stack_conforms(model, {spec});
  }
  spec.values["h0"] = random_tensor(kFloat32, {1, 2200, 20}, 1);
  set_real(spec.values["h0"], 3 * 20, 1e6);
  expect_stack_conforms({.layers = 1, .direction = "reverse", .has_lengths = true}, {spec});
}

// The hidden size is no whole number of the product's steps, and no batch fills its last tile.
TEST(RecurrentOnGpu, TiledSteps) {
  REQUIRE_GPU();
  Extents lengths(70);
  for (std::size_t i = 0; i < lengths.size(); ++i) lengths[i] = static_cast<std::int64_t>(i % 4);
  expect_stack_conforms(
      {.op = "GRU", .layers = 1, .hidden = 528, .direction = "bidirectional", .has_lengths = true},
      {ragged(3, lengths)});
  expect_stack_conforms({.layers = 1, .hidden = 528, .element = kFloat16}, {sequences(131, 2)});
}

TEST(RecurrentOnGpu, WideLayers) {
  REQUIRE_GPU();
  expect_stack_conforms({.layers = 1, .hidden = 1024}, {sequences(17, 3)});
  expect_stack_conforms(
      {.op = "GRU", .layers = 1, .hidden = 601, .direction = "bidirectional", .has_lengths = true},
      {ragged(4, {4, 0, 2})});
}

}  // namespace
}  // namespace fuseline
