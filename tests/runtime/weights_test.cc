// How many copies of a model's weights a session holds.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "fuseline/graph_builder.h"
#include "fuseline/session.h"
#include "graph/host_tensor.h"
#include "ops/source.h"
#include "runtime/engine.h"
#include "tests/support/conformance.h"
#include "tests/support/resources.h"

namespace fuseline {
namespace {

constexpr ElementType kWeightType = ElementType::kFloat32;

// Linear layers of `width`, with the weights stored in each of the ways that exporters have.
GraphBuilder::Value add_layers(GraphBuilder& graph, GraphBuilder::Value x, std::int64_t width,
                               int count) {
  for (int layer = 0; layer < count; ++layer) {
    auto weight =
        graph.constant(random_tensor(kWeightType, {width, width}, layer, 1.4 / std::sqrt(width)));
    const auto bias = graph.constant(random_tensor(kWeightType, {width}, count + layer));
    if (layer % 3 == 1) weight = graph.node("Transpose", {weight});
    x = layer % 3 == 2 ? graph.node("Gemm", {x, weight, bias}, {{"transB", 1}})
                       : graph.node("Add", {graph.node("MatMul", {x, weight}), bias});
    x = graph.node("Relu", {x});
  }
  return x;
}

constexpr std::int64_t kLargeWidth = 1024;
constexpr int kLargeLayers = 12;

Model large_model() {
  GraphBuilder graph;
  const auto x = graph.input("x", kWeightType, {"n", kLargeWidth});
  graph.output("y", add_layers(graph, x, kLargeWidth, kLargeLayers));
  return value_or_throw(graph.build());
}

TEST(SessionWeights, LargeOnesAreHeldOnce) {
  if (kIsSanitized) GTEST_SKIP() << "a sanitizer holds on to freed memory";
  const std::filesystem::path file = testing::TempDir() + "/fuseline large weights.onnx";
  ASSERT_TRUE(large_model().save(file).ok());
  const std::int64_t growth = peak_growth_of([&] {
    const Model model = value_or_throw(Model::load(file));
    const Session session = value_or_throw(Session::create(model, {.device = Device::kCpu}));
    for (const std::int64_t rows : {1, 8}) {
      EXPECT_TRUE(session.run({{"x", random_tensor(kWeightType, {rows, kLargeWidth}, 0)}}).ok());
    }
  });
  EXPECT_LT(growth, std::filesystem::file_size(file) * 13 / 10);
  std::filesystem::remove(file);
}

CONFORMANCE_TEST(SessionWeights, LargeOnesGiveTheSameResults) {
  expect_conforms(large_model(), {{.sizes = {{"n", 2}}}});
}

TEST(SessionWeights, ALongSumThroughALargeOneIsAccurate) {
  constexpr std::int64_t kTerms = 1 << 22;
  const auto filled = [](Extents shape, float value) {
    const Tensor tensor = host_tensor(kWeightType, std::move(shape));
    std::ranges::fill(tensor.values<float>(), value);
    return tensor;
  };
  GraphBuilder graph;
  graph.output("y", graph.node("MatMul", {graph.input("x", kWeightType, {"n", kTerms}),
                                          graph.constant(filled({kTerms, 2}, 0.1F))}));
  const Session session =
      value_or_throw(Session::create(value_or_throw(graph.build()), {.device = Device::kCpu}));
  const Tensor y = value_or_throw(session.run({{"x", filled({1, kTerms}, 1)}})).at("y");
  EXPECT_NEAR(real_at(y, 0) / kTerms, 0.1, 1e-5);
}

TEST(SessionWeights, LargeOnesAreNotCopiedOnTheHostForAnH100) {
  const GraphSource source = source_of(large_model());
  const auto matrices_in = [](const Graph& graph) {
    std::set<const void*> data;
    for (const Node* node : graph.nodes()) {
      const Tensor* constant = constant_of(node->result());
      if (constant != nullptr && constant->size() > kLargeWidth) data.insert(constant->data());
    }
    return data;
  };
  Specializer specializer(source, {.backend = {.passes = {Target::h100()}}, .reference = true});
  const std::set<const void*> held = matrices_in(*specializer.general_variant()->graph);
  EXPECT_EQ(held.size(), kLargeLayers);
  EXPECT_EQ(held, matrices_in(source.import({})));
}

// A Squeeze without axes needs the sizes, so each new one is compiled anew.
TEST(SessionWeights, VariantsShareThem) {
  if (kIsSanitized) GTEST_SKIP() << "a sanitizer holds on to freed memory";
  constexpr std::int64_t kWidth = 192;
  constexpr int kLayers = 12;
  GraphBuilder graph;
  auto x = graph.input("x", kWeightType, {1, kWidth, "n"});
  x = graph.node("Conv", {x, graph.constant(random_tensor(kWeightType, {kWidth, kWidth, 9}, 0))});
  x = graph.node("Mul", {x, graph.constant(random_tensor(kWeightType, {kWidth, 1}, 1))});
  x = graph.node("LSTM",
                 {graph.node("Transpose", {x}, {{"perm", {2, 0, 1}}}),
                  graph.constant(random_tensor(kWeightType, {1, 4 * kWidth, kWidth}, 2)),
                  graph.constant(random_tensor(kWeightType, {1, 4 * kWidth, kWidth}, 3))},
                 {{"hidden_size", kWidth}});
  graph.output("y", add_layers(graph, graph.node("Squeeze", {x}), kWidth, kLayers));
  const Session session =
      value_or_throw(Session::create(value_or_throw(graph.build()), {.device = Device::kCpu}));
  const auto run_sizes = [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t n = first; n < end; ++n) {
      EXPECT_TRUE(session.run({{"x", random_tensor(kWeightType, {1, kWidth, n}, 0)}}).ok());
    }
    return process_memory().resident_bytes;
  };
  const std::int64_t before = run_sizes(30, 34);
  constexpr std::int64_t kWeightBytes = (9 + 8 + kLayers) * kWidth * kWidth * sizeof(float);
  EXPECT_LT(run_sizes(34, 50) - before, 2 * kWeightBytes) << "for 16 more variants";
}

}  // namespace
}  // namespace fuseline
