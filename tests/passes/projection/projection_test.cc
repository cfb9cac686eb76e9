#include <algorithm>
#include <array>

#include "backends/device.h"
#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "graph/print.h"
#include "ops/contract.h"
#include "ops/fused/fusion.h"
#include "ops/fused/scaled.h"
#include "passes/memory_plan.h"
#include "passes/projection/body.h"
#include "passes/projection/stages.h"
#include "tests/passes/projection/support.h"
#include "tests/support/conformance.h"
#include "tests/support/pair_blocks.h"

namespace fuseline {
namespace {

using enum ElementType;
using enum TriangleForm::Projections;

const std::vector<TriangleForm> kTriangleForms = {
    {.mask = kInt64},
    {.width = 64, .hidden = 96, .mask = kBool, .incoming = true, .by_matmul = true},
    {.width = 96,
     .hidden = 64,
     .mask = std::nullopt,
     .by_matmul = true,
     .biases = true,
     .gate_last = true},
    {.projections = kHalves, .incoming = true, .gate_last = true},
    {.projections = kInterleaved, .biases = true, .gate_last = true},
    {.type = kFloat16, .mask = kFloat16, .projections = kHalves, .gate_last = true},
    {.type = kBFloat16, .width = 64, .mask = kBFloat16, .incoming = true, .gate_last = true}};

std::int64_t arena_bytes_at(const Graph& graph, std::int64_t n) {
  return plan_memory(
             graph, {{"batch", 1}, {"n", n}},
             [](const Value&) { return Location{Space::kConstant}; }, [](const Node&) { return 0; })
      .arena_bytes;
}

std::string remarks_for_h100(Graph graph, Precision precision = Precision::kFast) {
  std::string text;
  for (const Remark& remark : optimize(graph, {.target = Target::h100(), .precision = precision})) {
    text += remark.text + "\n";
  }
  return text;
}

TEST(Projection, EveryTriangleFormIsTwoFusionsAroundAContraction) {
  for (const TriangleForm& form : kTriangleForms) {
    const Graph graph = optimized_for_h100(triangle_graph(form));
    EXPECT_EQ(projection_fusions(graph), 2) << to_string(graph);
    EXPECT_EQ(launches(graph), 3) << to_string(graph);
  }
}

CONFORMANCE_TEST(Projection, TriangleForms) {
  for (const TriangleForm& form : kTriangleForms) {
    expect_conforms(triangle_graph(form), {pairs_of(2, 5), pairs_of(1, 1)});
  }
}

CONFORMANCE_TEST(Projection, PlanesSpanSeveralTiles) {
  expect_conforms(triangle_graph({.incoming = true}),
                  {pairs_of(1, 17), pairs_of(0, 3), pairs_of(1, 0)});
}

CONFORMANCE_TEST(Projection, ScalesKeepHugeAndTinyWeightsInRange) {
  for (const double scale : {3e4, 1e-3}) {
    const Graph graph = triangle_graph({.weight_scale = scale});
    EXPECT_EQ(launches(optimized_for_h100(graph)), 3);
    expect_conforms(graph, {pairs_of(1, 6)});
  }
}

// One scale for the whole mask would flush every line but the heavy one to zero.
CONFORMANCE_TEST(Projection, OneHeavyMaskEntryDoesNotDrownTheOtherLines) {
  constexpr std::int64_t kSide = 6;
  std::vector<double> mask(kSide * kSide, 1);
  mask[1] = 1e8;
  std::fill_n(mask.end() - kSide, kSide, 0);
  for (const bool incoming : {false, true}) {
    expect_conforms(triangle_graph({.incoming = incoming}),
                    {{.values = {{"mask", tensor_of_reals(kFloat32, {1, kSide, kSide}, mask)}}}});
  }
}

// Without a LayerNorm's bias, the block's result is as small as its input and its gates make it.
CONFORMANCE_TEST(Projection, TinyInputsClosedGatesAndSteepMasksKeepTheirPrecision) {
  const auto block = [](double gate_bias, double value_scale) {
    PairBlocks blocks({});
    Builder& builder = blocks.builder();
    Value* z = builder.emit(Normalize{1e-5F}, {blocks.x()});
    Value* mask = builder.graph().inputs()[1];
    mask = builder.reshape(mask, {mask->shape()[0], mask->shape()[1], mask->shape()[2], 1});
    const auto side = [&] {
      Value* logit = builder.add(blocks.linear(z, 32), builder.scalar(kFloat32, gate_bias));
      Value* gate = builder.pointwise(PointwiseKind::kSigmoid, {logit});
      return builder.mul(builder.mul(blocks.linear(z, 32, value_scale), gate), mask);
    };
    Value* t = builder.emit(Contract{"bikc", "bjkc", "bijc"}, {side(), side()});
    return blocks.finish(blocks.linear(builder.emit(Normalize{1e-5F}, {t}), 32));
  };
  constexpr std::int64_t kSide = 7;
  std::vector<double> nearness(kSide * kSide);
  for (std::int64_t i = 0; i < std::ssize(nearness); ++i) {
    nearness[i] = 1 / (static_cast<double>(std::abs(i / kSide - i % kSide)) + 1e-8);
  }
  InputSpec tiny = pairs_of(1, kSide);
  tiny.values["x"] = random_tensor(kFloat32, {1, kSide, kSide, 32}, 1, 1e-9);
  expect_conforms(block(0, 1), {tiny});
  expect_conforms(block(-20, 1e8), {pairs_of(1, kSide)});
  expect_conforms(block(0, 1),
                  {{.values = {{"mask", tensor_of_reals(kFloat32, {1, kSide, kSide}, nearness)}}}});
}

// The gate is stored without its bias, and here both are far past float16's range.
CONFORMANCE_TEST(Projection, AStoredGateWeighsAHugeMatmulAgainstAHugeBias) {
  PairBlocks blocks({.mask = std::nullopt});
  Builder& builder = blocks.builder();
  Value* z = blocks.layer_norm(blocks.x());
  // One weight in each column, and signs for rows, keep every logit far from zero.
  std::vector<double> diagonal(32L * 64);
  std::vector<double> biases(64);
  for (std::size_t column = 0; column < biases.size(); ++column) {
    diagonal[column % 32 * 64 + column] = 1e6;
    biases[column] = column % 2 == 0 ? -5e5 : -2e6;
  }
  Value* signs =
      builder.emit(Normalize{1e-5F, false}, {builder.pointwise(PointwiseKind::kSign, {z})});
  Value* logit = builder.add(
      builder.project(signs, builder.constant(tensor_of_reals(kFloat32, {32, 64}, diagonal))),
      builder.constant(tensor_of_reals(kFloat32, {64}, biases)));
  Value* gate = builder.pointwise(PointwiseKind::kSigmoid, {logit});
  Value* other = blocks.layer_norm(blocks.linear(z, 64));
  const Graph graph = blocks.finish(blocks.linear(builder.mul(other, gate), 32));
  const Graph fused = optimized_for_h100(graph);
  EXPECT_TRUE(std::ranges::any_of(fused.nodes(), [](const Node* node) {
    return node->results().size() == 1 && node->result()->element() == kFloat16;
  })) << to_string(fused);
  expect_conforms(graph, {pairs_of(1, 6)});
}

// A repair takes many times as long as the block.
TEST(Projection, OrdinaryDataHasNoOddLines) {
  for (const TriangleForm& form : {TriangleForm{.mask = kInt64, .biases = true},
                                   TriangleForm{.width = 384, .weight_scale = 1e4}}) {
    const Graph graph = triangle_graph(form);
    Graph fused = optimized_for_h100(graph);
    const Node* contraction = *std::ranges::find_if(fused.nodes(), &Node::as<ScaledContract>);
    fused.keep_outputs({});
    fused.add_output("lhs", contraction->result(ScaledContract::kOddLhs));
    fused.add_output("rhs", contraction->result(ScaledContract::kOddRhs));
    fused.tidy();
    const InputSpec spec = pairs_of(1, 32);
    const Tensors inputs = make_inputs(source_of(graph), spec);
    for (const Tensor& odd :
         interpret(fused, std::array{inputs.at("x"), inputs.at("mask")}, spec.sizes)) {
      EXPECT_EQ(integers_of(odd), Extents(32, 0));
    }
  }
}

// The sides end inside the tiles that sum odd lines again, and only some lines of each side are
// odd.
CONFORMANCE_TEST(Projection, OddLinesAreSummedAgain) {
  constexpr std::int64_t kSide = 21;
  std::vector<double> mask(2 * kSide * kSide, 1);
  for (std::int64_t k = 0; k < kSide; ++k) {
    mask[3 * kSide + k] = mask[(kSide + k) * kSide + 17] = 1e-6;
  }
  mask[18 * kSide + 2] = 1e5;
  const InputSpec spec = {.values = {{"mask", tensor_of_reals(kFloat32, {2, kSide, kSide}, mask)}}};
  for (const bool incoming : {false, true}) {
    const Graph graph = triangle_graph({.hidden = 64, .incoming = incoming, .weight_scale = 1e3});
    const GraphSource source = source_of(graph);
    std::vector<Configuration> configurations = configurations_of_test();
    for (Configuration& configuration : configurations) {
      configuration.options.backend.passes.slicing.count = incoming ? 2 : 1;
    }
    const std::vector<DataSet> data = {{.inputs = make_inputs(source, spec)}};
    expect_passed(check_case(source, data, configurations));
  }
}

// Five products do not fit in registers, so no fusion takes the scaling of their sum.
CONFORMANCE_TEST(Projection, ScalingAlsoRunsOutsideFusions) {
  PairBlocks blocks({.mask = std::nullopt});
  Builder& builder = blocks.builder();
  Value* z = blocks.layer_norm(blocks.x());
  Value* sum = blocks.linear(z, 64, 1e9);
  for (int term = 0; term < 4; ++term) sum = builder.add(sum, blocks.linear(z, 64, 1e9));
  const Graph graph = blocks.finish(blocks.linear(sum, 32));
  EXPECT_EQ(projection_fusions(optimized_for_h100(graph)), 1);
  expect_conforms(graph, {pairs_of(1, 5)});
}

CONFORMANCE_TEST(Projection, ValuesInsideTheFusionMayAlsoBeOutputs) {
  PairBlocks blocks({.mask = std::nullopt});
  Builder& builder = blocks.builder();
  Value* z = blocks.layer_norm(blocks.x());
  Value* product = blocks.linear(z, 32);
  builder.graph().add_output("z", z);
  builder.graph().add_output("product", product);
  Value* gated =
      builder.mul(product, builder.pointwise(PointwiseKind::kTanh, {blocks.linear(z, 32)}));
  expect_conforms(blocks.finish(builder.add(gated, z)), {pairs_of(2, 5)});
}

CONFORMANCE_TEST(Projection, TakesInputsThatAreBroadcastAlongRows) {
  PairBlocks blocks({.mask = std::nullopt});
  Builder& builder = blocks.builder();
  const Dim n = Dim::symbol("n");
  Value* by_column = builder.graph().add_input("by_column", {kFloat32, {1, 1, n, 64}});
  Value* by_line =
      builder.graph().add_input("by_line", {kFloat32, {Dim::symbol("batch"), n, 1, 1}});
  Value* product = blocks.linear(builder.emit(Normalize{1e-6F, false}, {blocks.x()}), 64);
  const Graph graph = blocks.finish(builder.mul(builder.add(product, by_column), by_line));
  EXPECT_EQ(launches(optimized_for_h100(graph)), 1);
  expect_conforms(graph, {pairs_of(3, 5)});
}

CONFORMANCE_TEST(Projection, ContractionMayAlsoBeAnOutput) {
  PairBlocks blocks({.mask = std::nullopt});
  Value* z = blocks.layer_norm(blocks.x());
  Value* t = blocks.builder().emit(Contract{"bikc", "bkjc", "bjic"},
                                   {blocks.linear(z, 32), blocks.linear(z, 32)});
  expect_conforms(blocks.finish(t), {pairs_of(2, 5)});
}

CONFORMANCE_TEST(Projection, ChannelGroupsGiveTheSameResult) {
  const Graph graph = triangle_graph({.hidden = 64, .projections = kHalves});
  const GraphSource source = source_of(graph);
  const std::vector<DataSet> data = {{.inputs = make_inputs(source, pairs_of(2, 5))}};
  std::vector<Configuration> configurations = configurations_of_test();
  for (Configuration& configuration : configurations) {
    configuration.options.backend.passes.slicing.count = 2;
  }
  expect_passed(check_case(source, data, configurations));
}

TEST(Projection, WorkspaceIsEightBytesAChannelAndShrinksInGroups) {
  constexpr std::int64_t kSide = 1024;
  constexpr std::int64_t kPlanes = kSide * kSide * 128 * 2;
  constexpr std::int64_t kSmall = 24 * kSide * kSide;  // Exponents and units.
  const Graph graph = triangle_graph({.width = 128, .hidden = 128});
  EXPECT_LE(arena_bytes_at(optimized_for_h100(graph), kSide), 4 * kPlanes + kSmall);
  EXPECT_LE(arena_bytes_at(optimized_for_h100(graph, 4), kSide),
            2 * kPlanes + kPlanes / 2 + kSmall);
}

TEST(Projection, EightBlocksNeedOneWorkspaceAndTwoPairTensors) {
  constexpr std::int64_t kSide = 256;
  const TriangleForm form = {.gate_last = true};
  PairBlocks blocks(form);
  Value* x = blocks.x();
  for (int block = 0; block < 8; ++block) x = blocks.triangle(x);
  const Graph stack = optimized_for_h100(blocks.finish(x));
  EXPECT_EQ(projection_fusions(stack), 16);
  EXPECT_LE(arena_bytes_at(stack, kSide),
            arena_bytes_at(optimized_for_h100(triangle_graph(form)), kSide) +
                2 * kSide * kSide * form.width * 4);
}

// A block holds one tile of the product, so it cannot write a larger result.
TEST(Projection, AProductThatIsBroadcastEndsItsFusion) {
  PairBlocks blocks({.mask = std::nullopt}, kFloat32, 1);
  Builder& builder = blocks.builder();
  Value* copies = builder.graph().add_input("copies", {kFloat32, {1, 3, 1, 64}});
  Value* product = blocks.linear(builder.emit(Normalize{1e-6F, false}, {blocks.x()}), 64);
  const Graph fused = optimized_for_h100(blocks.finish(builder.mul(product, copies)));
  EXPECT_EQ(projection_fusions(fused), 1) << to_string(fused);
  EXPECT_EQ(launches(fused), 2) << to_string(fused);
}

TEST(Projection, PlanesNeedTheChannelsLastInEveryTensor) {
  const auto is_pairwise = [](const Contract& op) {
    Graph graph;
    Value* x = graph.add_input("x", {kFloat32, {2, 32, 32, 32}});
    return is_pairwise_contraction(*Builder(graph).emit(op, {x, x})->producer());
  };
  EXPECT_TRUE(is_pairwise({"bikc", "bjkc", "bijc"}));
  EXPECT_FALSE(is_pairwise({"bick", "bjkc", "bijc"}));
  EXPECT_FALSE(is_pairwise({"bikc", "bjck", "bijc"}));
  EXPECT_FALSE(is_pairwise({"bikc", "bjkc", "bicj"}));
}

TEST(Projection, SaysWhyANearMissIsNotFused) {
  const auto contains = [](const std::string& text, const char* part) {
    return text.find(part) != std::string::npos;
  };
  EXPECT_PRED2(contains, remarks_for_h100(triangle_graph({.width = 40})),
               "is not in multiples of 32");
  EXPECT_PRED2(contains, remarks_for_h100(triangle_graph({}), Precision::kStrict),
               "strict precision");
  EXPECT_EQ(remarks_for_h100(triangle_graph({})), "");

  PairBlocks variable({});
  Value* weight = variable.builder().graph().add_input("weight", {kFloat32, {32, 32}});
  EXPECT_PRED2(contains,
               remarks_for_h100(variable.finish(
                   variable.builder().project(variable.layer_norm(variable.x()), weight))),
               "the matrix is not a weight");
}

CONFORMANCE_TEST(Projection, OddWidthsTakeTheGeneralPath) {
  expect_conforms(triangle_graph({.width = 20, .hidden = 12, .gate_last = true}), {pairs_of(2, 5)});
}

}  // namespace
}  // namespace fuseline
