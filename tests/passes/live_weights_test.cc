#include "tests/support/live_weights.h"

#include <algorithm>

#include "graph/print.h"
#include "ops/contract.h"
#include "ops/fused/fusion.h"
#include "ops/movement.h"
#include "ops/weights.h"
#include "passes/memory_plan.h"
#include "tests/support/pair_blocks.h"
#include "tests/support/recurrent_models.h"
#include "tests/support/sketch.h"

namespace fuseline {
namespace {

using enum ElementType;

// What runs, by op or kind of fusion.
std::vector<std::string> running_ops(const Graph& graph, const Target& target = Target::h100()) {
  Graph copy = graph.clone();
  optimize(copy, {.target = target});
  std::vector<std::string> ops;
  for (const Node* node : copy.nodes()) {
    if (is_free(*node)) continue;
    ops.push_back(node->as<Fusion>() != nullptr ? node->op().attributes() : node->op().name());
  }
  return ops;
}

std::vector<InputSpec> small_pairs() { return {{.sizes = {{"batch", 2}, {"n", 7}}}}; }

const std::vector<TriangleForm> kLiveForms = {
    {.mask = kInt64},
    {.width = 64, .projections = TriangleForm::Projections::kInterleaved, .biases = true},
    {.type = kFloat16, .mask = kFloat16, .gate_last = true},
    {.type = kBFloat16,
     .width = 96,
     .mask = kBFloat16,
     .projections = TriangleForm::Projections::kHalves,
     .incoming = true,
     .biases = true,
     .gate_last = true}};

// A triangle update and a transition as PyTorch runs them under autocast, with float32 parameters.
Graph autocast_blocks(ElementType stream, ElementType mask_type) {
  Sketch sketch;
  const Dim n = sketch.n;
  Value* x = sketch.input(stream, {1, n, n, 32});
  Value* mask = sketch.input(mask_type, {1, n, n, 1});
  std::uint64_t seed = 0;
  const auto parameter = [&](const Extents& shape, double scale) {
    return sketch.constant(random_tensor(kFloat32, shape, ++seed, scale));
  };
  const auto low = [&](Value* value) { return sketch.cast(value, kBFloat16); };
  const auto promoted = [&](PointwiseKind kind, Value* a, Value* b) {
    const ElementType type = a->element() == b->element() ? a->element() : kFloat32;
    return sketch.pointwise(kind, {sketch.cast(a, type), sketch.cast(b, type)});
  };
  const auto norm = [&](Value* value) {
    Value* normalized = sketch.emit(Normalize{1e-5}, {sketch.cast(value, kFloat32)});
    Value* scaled = sketch.mul(normalized, parameter({32}, 1));
    return sketch.add(scaled, parameter({32}, 1));
  };
  const auto linear = [&](Value* value, std::int64_t width) {
    const std::int64_t depth = value->shape().back().constant();
    Value* product =
        sketch.project(low(value), low(parameter({depth, width}, 0.7 / std::sqrt(depth))));
    return sketch.add(product, low(parameter({width}, 0.1)));
  };
  const auto gated = [&](Value* value, Value* z, PointwiseKind gate) {
    return sketch.mul(value, sketch.apply(gate, linear(z, value->shape().back().constant())));
  };

  Value* z = norm(x);
  Value* both = sketch.cast(
      promoted(PointwiseKind::kMul, gated(linear(z, 64), z, PointwiseKind::kSigmoid), mask),
      kFloat32);
  Value* t = sketch.emit(Contract{"bikc", "bjkc", "bijc"},
                         {low(sketch.slice(both, 3, 0, 32)), low(sketch.slice(both, 3, 32, 32))});
  x = promoted(PointwiseKind::kAdd, x, gated(linear(norm(t), 32), z, PointwiseKind::kSigmoid));
  z = norm(x);
  x = promoted(PointwiseKind::kAdd, x, linear(gated(linear(z, 64), z, PointwiseKind::kSilu), 32));
  sketch.output(low(x));
  sketch.graph().tidy();
  return sketch.graph().clone();
}

TEST(LiveWeights, AWeightDependsOnNothingElse) {
  Sketch sketch;
  Value* weight = sketch.graph().add_weight("w", {kFloat32, {8, 4}});
  Value* formula = sketch.cast(sketch.transpose(sketch.slice(weight, 0, 2, 4), {1, 0}), kFloat16);
  EXPECT_TRUE(is_live_weight(formula));
  EXPECT_FALSE(is_weight(sketch.add(weight, sketch.input(kFloat32, {8, 4}))));
  EXPECT_FALSE(is_weight(sketch.slice(weight, 0, sketch.n, 1)));
  EXPECT_FALSE(is_weight(sketch.mul(weight, sketch.cast(sketch.size(sketch.n), kFloat32))));
}

TEST(LiveWeights, BlocksFuseAsWithConstants) {
  for (const TriangleForm& form : kLiveForms) {
    for (const Graph& graph :
         {triangle_graph(form), transition_graph(form, PointwiseKind::kSilu)}) {
      for (const Target& target : {Target::h100(), Target()}) {
        // The CPU takes interleaved columns apart first.
        if (target.device == Device::kCpu && form.biases) continue;
        EXPECT_EQ(running_ops(LiveGraph(graph).graph, target), running_ops(graph, target));
      }
    }
  }
}

CONFORMANCE_TEST(LiveWeights, Blocks) {
  for (const TriangleForm& form : kLiveForms) {
    expect_conforms_live(triangle_graph(form), small_pairs());
  }
  expect_conforms_live(triangle_graph({}), small_pairs(), {.as_torch = false});
  expect_conforms_live(transition_graph({.hidden = 96, .biases = true}, PointwiseKind::kSilu),
                       small_pairs());
}

CONFORMANCE_TEST(LiveWeights, AutocastFusesFully) {
  const std::vector<std::string> fused = {"projection", "Contract", "projection", "projection"};
  for (const auto& [stream, mask] : {std::pair(kFloat32, kFloat32), std::pair(kBFloat16, kFloat32),
                                     std::pair(kBFloat16, kBFloat16)}) {
    const Graph graph = autocast_blocks(stream, mask);
    EXPECT_EQ(running_ops(graph), fused);
    EXPECT_EQ(running_ops(LiveGraph(graph, {.is_mixed = true}).graph), fused);
    expect_conforms_live(graph, {{.sizes = {{"n", 9}}}}, {.is_mixed = true});
  }
}

// A gain for all channels, a table for each row, and a matrix that is a formula.
CONFORMANCE_TEST(LiveWeights, OfEveryShapeJoinAFusion) {
  Sketch sketch;
  const auto weight = [&](const Shape& shape) {
    return sketch.graph().add_weight(absl::StrCat("w", sketch.graph().inputs().size()),
                                     {kBFloat16, shape});
  };
  Value* halves = sketch.concat({weight({32, 40}), weight({32, 24})}, 1);
  Value* peaks = peaks_along(sketch, halves, 1);
  Value* product = sketch.project(sketch.input(kBFloat16, {sketch.n, 5, 32}),
                                  sketch.div(sketch.slice(halves, 1, 63, 64, -1), peaks));
  Value* shifted = sketch.add(product, sketch.transpose(weight({64, 5}), {1, 0}));
  Value* gained = sketch.mul(shifted, sketch.apply(PointwiseKind::kTanh, weight({})));
  sketch.output(sketch.mul(gained, weight({5, 1})));
  EXPECT_EQ(running_ops(sketch.graph()), std::vector<std::string>{"projection"});
  sketch.check({{7, 0}});
}

TEST(LiveWeights, ALibraryReadsALargeMatrixInPlace) {
  for (const bool is_transposed : {true, false}) {
    Sketch sketch;
    Value* matrix =
        is_transposed
            ? sketch.transpose(sketch.graph().add_weight("w", {kFloat16, {3072, 1024}}), {1, 0})
            : sketch.graph().add_weight("w", {kFloat16, {1024, 3072}});
    Value* packed = sketch.project(sketch.input(kFloat16, {sketch.n, 1024}), matrix);
    for (int part = 0; part < 3; ++part) sketch.output(sketch.slice(packed, 1, 1024 * part, 1024));
    for (const Target& target : {Target::h100(), Target()}) {
      const Graph graph = sketch.optimized(target);
      for (const Node* node : graph.nodes()) {
        EXPECT_TRUE(is_free(*node) || !is_weight(node->result())) << to_string(graph);
      }
    }
  }
}

// Past 64 rows the CPU packs the matrix. The sides end inside its vectors and its blocks.
CONFORMANCE_TEST(LiveWeights, LinearOfFewAndManyRows) {
  for (const ElementType type : {kFloat32, kBFloat16}) {
    Sketch sketch;
    Value* matrix = sketch.constant(random_tensor(type, {1061, 83}, 1, 0.03));
    Value* product = sketch.project(sketch.input(type, {sketch.n, 1061}), matrix);
    Value* sum = sketch.add(product, sketch.constant(random_tensor(type, {83}, 2)));
    sketch.output(sketch.apply(PointwiseKind::kRelu, sum));
    for (const bool as_torch : {true, false}) {
      expect_conforms_live(sketch.graph(),
                           {{.sizes = {{"n", 1}}}, {.sizes = {{"n", 5}}}, {.sizes = {{"n", 67}}}},
                           {.as_torch = as_torch});
    }
  }
}

TEST(LiveWeights, AStackWithItsHeadIsOneFusion) {
  for (const char* op : {"LSTM", "GRU", "RNN"}) {
    const Graph graph =
        import_graph(StackModel{.op = op, .layers = 3, .hidden = 24, .element = kFloat16}.build());
    EXPECT_EQ(running_ops(LiveGraph(graph, {.is_mixed = true}).graph),
              std::vector<std::string>{"recurrent"});
  }
}

TEST(LiveWeights, TheCpuCopiesNoMatrixOfAStack) {
  Graph graph = LiveGraph(import_graph(StackModel().build())).graph;
  optimize(graph, {});
  for (const Node* node : graph.nodes()) {
    if (is_free(*node) || !is_weight(node->result())) continue;
    EXPECT_EQ(element_count(node->result()->shape()), 2 * 4 * 20) << "only biases are joined";
  }
}

CONFORMANCE_TEST(LiveWeights, RecurrentStacks) {
  for (const StackModel& model : std::vector<StackModel>{
           {.layers = 3},
           {.op = "GRU", .inputs = 131, .hidden = 69},
           {.op = "RNN", .has_states = false, .has_bias = false},
           {.layers = 1, .inputs = 130, .direction = "bidirectional"},
           {.op = "GRU", .layers = 1, .attributes = {{"linear_before_reset", 0}}},
           {.layers = 1, .has_peepholes = true}}) {
    expect_conforms_live(import_graph(model.build()), {sequences(1, 1), sequences(9, 8)});
  }
  expect_conforms_live(import_graph(StackModel{.element = kBFloat16}.build()), {sequences(3, 4)},
                       {.is_mixed = true});
}

TEST(LiveWeightsOnGpu, LayersTooWideForAClusterOrForTheWideKernel) {
  REQUIRE_GPU();
  expect_conforms_live(import_graph(StackModel{.layers = 1, .hidden = 600}.build()),
                       {sequences(3, 3)});
  expect_conforms_live(import_graph(StackModel{.op = "GRU", .layers = 1}.build()),
                       {sequences(2200, 2)});
}

}  // namespace
}  // namespace fuseline
