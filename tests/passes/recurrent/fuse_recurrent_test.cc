#include <gtest/gtest.h>

#include <algorithm>

#include "backends/device.h"
#include "ops/fused/fusion.h"
#include "ops/fused/recurrent_stack.h"
#include "tests/support/conformance.h"
#include "tests/support/recurrent_models.h"

namespace fuseline {
namespace {

struct FusedStacks {
  explicit FusedStacks(Graph imported, const Target& target = Target::h100())
      : graph(std::move(imported)) {
    for (const Remark& remark : optimize(graph, {.target = target})) remarks += remark.text + "\n";
    for (const Node* node : graph.nodes()) {
      if (const Graph* body = fusion_body(*node, kRecurrentFusion)) {
        stacks.push_back(describe_recurrent_stack(*body));
      }
      if (!is_free(*node)) ++running;
    }
  }
  explicit FusedStacks(const StackModel& model, const Target& target = Target::h100())
      : FusedStacks(import_graph(model.build()), target) {}

  Graph graph;
  std::vector<RecurrentStack> stacks;
  std::string remarks;
  int running = 0;
};

TEST(FuseRecurrent, AnExportedStackIsOneNode) {
  const FusedStacks fused(StackModel{.layers = 6});
  ASSERT_EQ(fused.stacks.size(), 1);
  const RecurrentStack& stack = fused.stacks[0];
  EXPECT_EQ(fused.running, 1);
  EXPECT_EQ(stack.layers.size(), 6);
  EXPECT_TRUE(stack.input.is_batch_major);
  EXPECT_TRUE(stack.output && stack.output->is_batch_major);
  EXPECT_TRUE(stack.head && stack.head->bias);
}

TEST(FuseRecurrent, FixedSizesOfOneChangeNothing) {
  const Model model = StackModel{.has_states = false}.build();
  for (const Extents& shape : {Extents{1, 1, 12}, Extents{1, 7, 12}, Extents{7, 1, 12}}) {
    const FusedStacks fused(import_graph(model, {.shapes = {{"x", shape}}}));
    EXPECT_EQ(fused.running, 1) << to_string(shape);
    EXPECT_TRUE(fused.stacks.at(0).head) << to_string(shape);
  }
}

TEST(FuseRecurrent, WhatIsNotWantedIsNotReturned) {
  Graph graph = import_graph(StackModel().build());
  graph.keep_outputs(std::vector{0});
  const FusedStacks fused(std::move(graph));
  EXPECT_FALSE(fused.stacks.at(0).output);
  EXPECT_EQ(fused.graph.outputs()[0]->producer()->results().size(), 1);
}

TEST(FuseRecurrent, LayersStandAloneWhereTheyCannotOverlap) {
  const FusedStacks both_ways(StackModel{.direction = "bidirectional"});
  EXPECT_EQ(both_ways.stacks.size(), 2);
  EXPECT_NE(both_ways.remarks.find("a bidirectional layer must end"), std::string::npos);

  const FusedStacks without_clusters(StackModel(), Target::a100());
  ASSERT_EQ(without_clusters.stacks.size(), 2);
  EXPECT_FALSE(without_clusters.stacks[1].head);
}

TEST(FuseRecurrent, NearMissesLeaveRemarks) {
  const FusedStacks fused(StackModel{.weights_are_inputs = true});
  EXPECT_TRUE(fused.stacks.empty());
  EXPECT_NE(fused.remarks.find("is not a weight"), std::string::npos);
}

// A CPU runs a stack layer by layer, so only a GPU would give wrong numbers for these.
TEST(FuseRecurrent, OnlyLayersThatAreAlikeShareAStack) {
  const auto after_forward_rnn = [](const std::string& cell, std::int64_t hidden,
                                    const std::string& direction) {
    GraphBuilder builder;
    const auto weights = [&](std::int64_t rows, std::int64_t columns) {
      return builder.constant(random_tensor(ElementType::kFloat32, {1, rows, columns}, 1));
    };
    const auto x = builder.input("x", ElementType::kFloat32, {"steps", "batch", 4});
    const auto first = builder.node("RNN", {x, weights(4, 4), weights(4, 4)});
    const auto sequence = builder.node("Squeeze", {first, builder.integers({1})});
    const std::int64_t rows = cell == "LSTM" ? 4 * hidden : hidden;
    builder.output("y", builder.node(cell, {sequence, weights(rows, 4), weights(rows, hidden)},
                                     {{"direction", direction}}));
    return FusedStacks(import_graph(value_or_throw(builder.build()))).stacks.size();
  };
  EXPECT_EQ(after_forward_rnn("RNN", 4, "forward"), 1);
  EXPECT_EQ(after_forward_rnn("LSTM", 4, "forward"), 2);
  EXPECT_EQ(after_forward_rnn("RNN", 8, "forward"), 2);
  EXPECT_EQ(after_forward_rnn("RNN", 4, "reverse"), 2);
}

TEST(FuseRecurrent, ADecoderWaitsForTheStateOfItsEncoder) {
  GraphBuilder builder;
  const auto weights = builder.constant(random_tensor(ElementType::kFloat32, {1, 4, 4}, 1));
  const auto x = builder.input("x", ElementType::kFloat32, {"steps", "batch", 4});
  const auto encoded = builder.node_with_outputs(2, "RNN", {x, weights, weights});
  const auto sequence = builder.node("Squeeze", {encoded[0], builder.integers({1})});
  builder.output("y", builder.node("RNN", {sequence, weights, weights, {}, {}, encoded[1]}));
  const Model model = value_or_throw(builder.build());

  const FusedStacks fused(import_graph(model));
  EXPECT_EQ(fused.stacks.size(), 2);
  EXPECT_NE(fused.remarks.find("comes from an earlier layer"), std::string::npos);
  expect_conforms(model, {sequences(2, 3)});
}

}  // namespace
}  // namespace fuseline
