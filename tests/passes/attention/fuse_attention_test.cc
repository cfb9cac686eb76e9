#include <gmock/gmock.h>

#include <algorithm>

#include "backends/device.h"
#include "graph/print.h"
#include "ops/contract.h"
#include "ops/source.h"
#include "passes/attention/body.h"
#include "passes/memory_plan.h"
#include "tests/support/attention_graphs.h"
#include "tests/support/live_weights.h"
#include "tests/support/pair_blocks.h"
#include "tests/support/sketch.h"

namespace fuseline {
namespace {

using enum ElementType;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

Graph fused_for(const Target& target, Graph graph) {
  optimize(graph, {.target = target});
  return graph;
}

// Each kind of fusion, or op, that runs something.
std::vector<std::string> kernels_of(const Graph& graph) {
  std::vector<std::string> names;
  for (const Node* node : graph.nodes()) {
    if (is_free(*node) || is_computed_ahead(*node)) continue;
    names.push_back(node->as<Fusion>() != nullptr ? node->op().attributes() : node->op().name());
  }
  return names;
}

AttentionBody only_attention(const Graph& graph) {
  EXPECT_THAT(kernels_of(graph), ElementsAre("attention")) << to_string(graph);
  for (const Node* node : graph.nodes()) {
    if (const Graph* body = fusion_body(*node, kAttentionFusion)) return analyze_attention(*body);
  }
  throw std::logic_error("no attention was fused");
}

// An attention of [n, 8] on [m, 8], with `weigh` in place of its Softmax.
template <class Weigh>
void sketch_attention(Sketch& graph, Weigh weigh) {
  Value* query = graph.input(kFloat32, {graph.n, 8});
  Value* key = graph.input(kFloat32, {graph.m, 8});
  Value* weights = weigh(graph.emit(Contract{"qd", "kd", "qk"}, {query, key}));
  graph.output(graph.emit(Contract{"qk", "kd", "qd"}, {weights, key}));
}

TEST(FuseAttention, TakesTheScaleFromAnyOfItsThreePlaces) {
  using enum AttentionForm::Scale;
  for (const auto scale : {kOnScores, kOnQueries, kOnKeys}) {
    const Graph graph =
        fused_for({}, attention_graph({.type = kBFloat16, .width = 16, .scale = scale}));
    const AttentionBody parts = only_attention(graph);
    EXPECT_EQ(parts.scale, 0.25);
    EXPECT_EQ(parts.scores, parts.products);
  }
}

TEST(FuseAttention, DropsABiasOfZeros) {
  Sketch g;
  Value* x = g.input(kFloat32, {5, 8});
  Value* zeros = g.broadcast(g.scalar(kFloat32, 0), {5, 5});
  Value* scores = g.add(g.emit(Contract{"qd", "kd", "qk"}, {x, x}), zeros);
  g.output(g.emit(Contract{"qk", "kd", "qd"}, {g.emit(Softmax{}, {scores}), x}));
  const Graph graph = g.optimized(Target::h100());
  const AttentionBody parts = only_attention(graph);
  EXPECT_EQ(parts.scores, parts.products);
}

TEST(FuseAttention, MakesAFiniteMaskOfTwoConditionsOnceForAllLayers) {
  using enum PointwiseKind;
  Sketch g;
  Value* x = g.input(kFloat32, {3, 5, 8});
  Value* sees = g.pointwise(kAnd, {g.input(kBool, {1, 5, 5}), g.input(kBool, {3, 1, 5})});
  Value* mask = g.pointwise(kSelect, {sees, g.scalar(kFloat32, 0), g.scalar(kFloat32, -100)});
  for (int layer = 0; layer < 2; ++layer) {
    Value* scores = g.add(g.emit(Contract{"bqd", "bkd", "bqk"}, {x, x}), mask);
    x = g.emit(Contract{"bqk", "bkd", "bqd"}, {g.emit(Softmax{}, {scores}), x});
  }
  g.output(x);
  g.check({{1, 1}});
  EXPECT_THAT(kernels_of(g.optimized(Target::h100())),
              ElementsAre("loop", "attention", "attention"));
}

TEST(FuseAttention, NeedsNoCopyForGroupedHeadsAMaskOrAGate) {
  const Graph graph =
      fused_for(Target::a100(), attention_graph({.group = 3,
                                                 .bias = AttentionForm::Bias::kAlongQueries,
                                                 .mask = AttentionForm::Mask::kAdded,
                                                 .has_gate = true,
                                                 .zeroes_blind_queries = true}));
  const AttentionBody parts = only_attention(graph);
  EXPECT_THAT(parts.batch, ElementsAre(Dim::symbol("batch"), Dim::symbol("rows"), 2, 3));
  EXPECT_NE(parts.gate, nullptr);
  EXPECT_EQ(parts.blind, BlindQueries::kAllHidden);
}

TEST(FuseAttention, KnowsACausalMaskByWhatItComputes) {
  using enum AttentionForm::Causal;
  const auto offset = [](const AttentionForm& form) {
    return only_attention(fused_for({}, attention_graph(form))).causal_offset;
  };
  EXPECT_EQ(offset({.causal = kSelected}), Dim::symbol("m") - Dim::symbol("n"));
  EXPECT_EQ(offset({.causal = kAddedLowest}), Dim(0));
  // Beside another mask, the lowest number may be all that a query sees.
  EXPECT_EQ(offset({.mask = AttentionForm::Mask::kAdded, .causal = kAddedLowest}), std::nullopt);
}

TEST(FuseAttention, TakesTheCausalPartOutOfACombinedMask) {
  using enum PointwiseKind;
  Sketch graph;
  Value* sees = graph.pointwise(
      kLessOrEqual,
      {graph.emit(Iota{graph.m}, {}), graph.reshape(graph.emit(Iota{graph.n}, {}), {graph.n, 1})});
  sees = graph.pointwise(kAnd, {sees, graph.input(kBool, {graph.m})});
  Value* mask = graph.pointwise(
      kSelect, {sees, graph.scalar(kFloat32, 0), graph.scalar(kFloat32, -INFINITY)});
  sketch_attention(graph,
                   [&](Value* scores) { return graph.emit(Softmax{}, {graph.add(scores, mask)}); });
  graph.allow_nan = true;
  graph.check({{9, 7}});
  EXPECT_EQ(only_attention(graph.optimized({})).causal_offset, Dim(0));
}

TEST(FuseAttention, TriangleAttentionIsThreeKernelsRoundEitherNode) {
  for (const bool incoming : {false, true}) {
    const TriangleForm form = {
        .type = kBFloat16, .width = 128, .hidden = 128, .mask = kBFloat16, .incoming = incoming};
    LiveGraph live(triangle_attention_graph(form));
    for (const Graph& graph : {fused_for(Target::h100(), triangle_attention_graph(form)),
                               fused_for(Target::h100(), std::move(live.graph))}) {
      EXPECT_THAT(kernels_of(graph), ElementsAre("projection", "attention", "projection"))
          << to_string(graph);
    }
  }
}

bool attention_has_gate(const Target& target, const TriangleForm& form) {
  const Graph graph = fused_for(target, triangle_attention_graph(form));
  const auto node = std::ranges::find_if(graph.nodes(), [](const Node* each) {
    return fusion_body(*each, kAttentionFusion) != nullptr;
  });
  return analyze_attention(*(*node)->as<Fusion>()->body).gate != nullptr;
}

TEST(FuseAttention, LeavesTheGateToALastProjectionThatCanComputeIt) {
  for (const bool incoming : {false, true}) {
    EXPECT_FALSE(attention_has_gate(
        Target::h100(), {.type = kBFloat16, .width = 128, .hidden = 128, .incoming = incoming}));
  }
  EXPECT_TRUE(attention_has_gate(Target::h100(), {.type = kBFloat16, .width = 256, .hidden = 256}));
  EXPECT_TRUE(attention_has_gate(Target::h100(), {.type = kBFloat16, .width = 128, .hidden = 64}));
  EXPECT_TRUE(attention_has_gate({}, {.type = kBFloat16, .width = 128, .hidden = 128}));
}

template <class Weigh>
std::string remark_on_attention(Weigh weigh) {
  Sketch graph;
  sketch_attention(graph, [&](Value* scores) { return weigh(graph, scores); });
  graph.check({{3, 5}});
  const std::vector<Remark> remarks = optimize(graph.graph(), {});
  return remarks.empty() ? "" : remarks.front().text;
}

TEST(FuseAttention, ANearMissLeavesARemark) {
  EXPECT_THAT(remark_on_attention([](Sketch& graph, Value* scores) {
                Value* weights = graph.emit(Softmax{}, {scores});
                graph.output(weights);
                return weights;
              }),
              HasSubstr("needed elsewhere"));
  EXPECT_THAT(remark_on_attention([](Sketch& graph, Value* scores) {
                return graph.transpose(graph.emit(Softmax{}, {graph.transpose(scores, {1, 0})}),
                                       {1, 0});
              }),
              HasSubstr("does not sum along the axis of the Softmax"));
  EXPECT_THAT(remark_on_attention([](Sketch& graph, Value* scores) {
                return graph.apply(PointwiseKind::kSqrt, graph.emit(Softmax{}, {scores}));
              }),
              HasSubstr("Sqrt comes between"));
}

TEST(FuseAttention, TakesASoftmaxThatIsStabilisedByHand) {
  Sketch graph;
  sketch_attention(graph, [&](Value* scores) {
    return graph.emit(Softmax{}, {graph.sub(scores, graph.reduce(ReduceKind::kMax, scores, {1}))});
  });
  graph.check({{3, 5}});
  EXPECT_TRUE(only_attention(graph.optimized({})).batch.empty());
}

// The sum of a pair bias and a mask for each row is as large as the scores.
TEST(FuseAttention, SeesThroughBatchAxesThatWereFlattened) {
  Sketch graph;
  const Dim& n = graph.n;
  const Dim& batch = graph.m;
  const auto flat = [&](Value* x) {
    return graph.reshape(x, {batch * n, 2, n, x->shape().back()});
  };
  Value* x = flat(graph.input(kFloat32, {batch, n, 2, n, 8}));
  Value* bias = graph.input(kFloat32, {batch, 1, 2, n, n});
  Value* masks = flat(graph.add(bias, graph.input(kFloat32, {batch, n, 1, 1, n})));
  Value* scores = graph.add(graph.emit(Contract{"bhqd", "bhkd", "bhqk"}, {x, x}), masks);
  graph.output(graph.emit(Contract{"bhqk", "bhkd", "bhqd"}, {graph.emit(Softmax{}, {scores}), x}));
  graph.check({{3, 2}});
  EXPECT_THAT(only_attention(graph.optimized({})).batch, ElementsAre(batch, n, 2));
}

}  // namespace
}  // namespace fuseline
