// The ONNX suite covers these ops at small sizes. Here they are large enough to reach cuDNN, and
// to take several blocks.
#include <gmock/gmock.h>

#include "graph/host_tensor.h"
#include "ops/builder.h"
#include "ops/contract.h"
#include "ops/control_flow.h"
#include "ops/determinant.h"
#include "ops/division.h"
#include "ops/fourier.h"
#include "ops/indexing.h"
#include "ops/regions.h"
#include "ops/suppression.h"
#include "ops/window.h"
#include "tests/backends/cuda/plans.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

using enum ElementType;
using testing::ElementsAre;
using testing::StartsWith;

Graph one_op_graph(const Op& op, const Types& operands) {
  Graph graph;
  Values inputs;
  for (const Type& type : operands) {
    inputs.push_back(graph.add_input(absl::StrCat("in", inputs.size()), type));
  }
  for (Value* result : graph.add(op, inputs)->results()) {
    graph.add_output(absl::StrCat("out", result->index()), result);
  }
  return graph;
}

// A convolution over a batch of size "n", with a bias and a ReLU.
Graph convolution_layer(const Convolution& op, Shape image, const Extents& weights,
                        ElementType type = kFloat32) {
  Graph graph;
  Builder builder(graph);
  image.insert(image.begin(), Dim::symbol("n"));
  Value* sums = builder.emit(op, {graph.add_input("x", {type, image}),
                                  builder.constant(random_tensor(type, weights, 1, 0.1))});
  Extents bias(sums->rank(), 1);
  bias[1] = sums->shape()[1].constant();
  Value* biased = builder.add(sums, builder.constant(random_tensor(type, bias, 2)));
  graph.add_output("y", builder.pointwise(PointwiseKind::kRelu, {biased}));
  return graph;
}

constexpr Window kSame3 = {.size = 3, .pad_before = 1, .pad_after = 1};
constexpr Window kUneven3 = {.size = 3, .stride = 2, .pad_after = 1};

Graph unevenly_padded_layer() {
  return convolution_layer({{kUneven3, kUneven3}}, {32, 24, 24}, {32, 32, 3, 3});
}

// The first batch takes the plain kernel, and the second cuDNN.
void expect_layer_conforms(const Graph& graph) {
  EXPECT_THAT(planned_steps(graph, {{"n", 8}}, Precision::kStrict),
              testing::Contains(StartsWith("cudnn")));
  expect_conforms(graph, {{.sizes = {{"n", 1}}}, {.sizes = {{"n", 8}}}});
}

// y = x doubled if its sum is negative, and otherwise negated.
Graph branching_graph() {
  const Type vector = {kFloat32, {Dim::symbol("n")}};
  const auto branch = [&](PointwiseKind kind, int operands) {
    auto body = std::make_shared<Graph>();
    Value* x = body->add_input("x", vector);
    body->add_output("y", Builder(*body).pointwise(kind, Values(operands, x)));
    return body;
  };
  Graph graph;
  Builder builder(graph);
  Value* x = graph.add_input("x", vector);
  Value* sum = builder.reshape(builder.reduce(ReduceKind::kSum, x, {0}), {});
  Value* negative = builder.pointwise(PointwiseKind::kLess, {sum, builder.scalar(kFloat32, 0)});
  graph.add_output("y",
                   builder.emit(If{branch(PointwiseKind::kAdd, 2), branch(PointwiseKind::kNeg, 1)},
                                {negative, x}));
  return graph;
}

TEST(FurtherOpsPlan, StrictConvolutionsTakeCudnnOnlyWhenLarge) {
  EXPECT_THAT(planned_steps(unevenly_padded_layer(), {{"n", 1}}, Precision::kStrict),
              ElementsAre(StartsWith("direct_convolution")));
  EXPECT_THAT(
      planned_steps(unevenly_padded_layer(), {{"n", 8}}, Precision::kStrict),
      ElementsAre(StartsWith("pool"), "cudnnConvolutionForward float32 [8,32,25,25] * [32,32,3,3]",
                  StartsWith("loop")));
}

TEST(FurtherOpsPlan, ABranchIsShownWithBothWays) {
  EXPECT_THAT(planned_steps(branching_graph(), {{"n", 5}}),
              testing::Contains("branch the next 1 steps, or the 1 after them"));
}

TEST(FurtherOpsPlan, WindowKernelsCompile) {
  expect_kernels_compile(one_op_graph(Convolution{.windows = {kUneven3}, .transposed = true},
                                      {{kFloat16, {1, 2, 5}}, {kFloat16, {2, 2, 3}}}));
  expect_kernels_compile(one_op_graph(Pool{PoolKind::kMax, {kSame3}}, {{kFloat64, {1, 2, 5}}}));
}

TEST(FurtherOpsPlan, IndexingKernelsCompile) {
  const Type data = {kFloat16, {4, 5}};
  expect_kernels_compile(one_op_graph(Gather{0}, {data, {kInt32, {3, 1}}}));
  expect_kernels_compile(
      one_op_graph(Scatter{0, ScatterKind::kMax}, {data, {kInt64, {4, 5}}, data}));
  for (const ElementType type : {kBFloat16, kFloat32, kInt8, kInt64}) {
    const Type sums = {type, {4, 5}};
    expect_kernels_compile(
        one_op_graph(Scatter{0, ScatterKind::kAdd}, {sums, {kInt64, {4, 5}}, sums}));
  }
  expect_kernels_compile(one_op_graph(CheckedDivisor{20}, {{kInt32, {4, 5}}}));
  for (const ElementType type : {kFloat16, kFloat64}) {
    expect_kernels_compile(one_op_graph(TopK{2}, {{type, {4, Dim::symbol("n")}}}));
  }
  expect_kernels_compile(one_op_graph(RowOrder{}, {data}));
  expect_kernels_compile(one_op_graph(CumSum{}, {{kInt8, {4, 5}}}));
  expect_kernels_compile(one_op_graph(TruePlaces{3}, {{kBool, {5}}}));
}

TEST(FurtherOpsPlan, TheMatmulOfBytesCompiles) {
  Contract product = {"ik", "kj", "ij"};
  product.result_type = kInt32;
  expect_kernels_compile(one_op_graph(product, {{kInt8, {256, 256}}, {kInt8, {256, 256}}}));
}

TEST(FurtherOpsPlan, DetectionKernelsCompile) {
  const Dim n = Dim::symbol("n");
  const Type threshold = {kFloat32, {}};
  expect_kernels_compile(one_op_graph(
      SuppressOverlaps{n}, {{kFloat32, {1, n, 4}}, {kFloat32, {1, 2, n}}, threshold, threshold}));
  for (const ElementType type : {kFloat32, kFloat64}) {
    for (const std::int64_t samples : {0, 2}) {
      expect_kernels_compile(one_op_graph(AlignRegions{.bins = {7, 7}, .samples = samples},
                                          {{type, {1, 8, 9, 9}}, {type, {3, 4}}, {kInt64, {3}}}));
    }
  }
}

TEST(FurtherOpsPlan, TransformsAndDeterminantsCompile) {
  expect_kernels_compile(one_op_graph(Fourier{400, false, true}, {{kFloat32, {3, 400, 1}}}));
  expect_kernels_compile(one_op_graph(Fourier{21, true, true}, {{kFloat32, {3, 9, 2}}}));
  expect_kernels_compile(one_op_graph(Determinant{}, {{kFloat64, {3, 128, 128}}}));
}

TEST(GpuConvolution, Images) {
  expect_layer_conforms(convolution_layer({{kSame3, kSame3}}, {16, 20, 19}, {24, 16, 3, 3}));
  expect_layer_conforms(unevenly_padded_layer());
}

TEST(GpuConvolution, GroupedDilatedSignalsInHalfPrecision) {
  const Convolution op = {.windows = {{.size = 5, .dilation = 2, .pad_before = 8}}, .groups = 2};
  expect_layer_conforms(convolution_layer(op, {32, 450}, {32, 16, 5}, kFloat16));
}

TEST(GpuConvolution, Transposed) {
  const Window up = {.size = 3, .stride = 2, .pad_before = 1};
  expect_layer_conforms(convolution_layer({.windows = {up, up}, .groups = 2, .transposed = true},
                                          {32, 16, 15}, {32, 16, 3, 3}));
}

TEST(GpuConvolution, Volumes) {
  expect_layer_conforms(
      convolution_layer({{kSame3, kSame3, kSame3}}, {8, 9, 8, 9}, {8, 8, 3, 3, 3}));
}

TEST(GpuPool, EachKind) {
  for (const PoolKind kind : {PoolKind::kMax, PoolKind::kMean, PoolKind::kPaddedMean}) {
    expect_conforms(one_op_graph(Pool{kind, {kSame3, kUneven3}}, {{kFloat32, {2, 3, 17, 20}}}));
  }
}

TEST(GpuIndexing, GatherAndScatter) {
  for (const ElementType type : {kFloat32, kUInt8, kInt64}) {
    const Type data = {type, {3, 5, 70}};
    expect_conforms(one_op_graph(Gather{1}, {data, {kInt64, {1, 9, 1}}}));
    // Indices are 0 or 1, so many updates meet.
    expect_conforms(one_op_graph(Scatter{1, ScatterKind::kAdd},
                                 {data, {kInt32, {3, 40, 70}}, {type, {3, 40, 70}}}));
  }
}

TEST(GpuIndexing, GatherMovesRunsOfEachWidth) {
  for (const std::int64_t width : {1, 2, 12, 24, 48}) {
    expect_conforms(one_op_graph(Gather{1}, {{kUInt8, {3, 5, width}}, {kInt64, {3, 700, 1}}}));
  }
  expect_conforms(one_op_graph(Gather{0}, {{kFloat16, {5, 4, 6}}, {kInt32, {9, 4, 1}}}));
}

TEST(GpuIndexing, ScatterOfFewUpdatesLeavesTheRest) {
  for (const ElementType type : {kFloat16, kFloat32}) {
    expect_conforms(one_op_graph(Scatter{0, ScatterKind::kAdd},
                                 {{type, {300, 70}}, {kInt64, {5, 1}}, {type, {5, 70}}}));
  }
}

TEST(GpuControlFlow, TakesTheBranchThatTheDataDecides) {
  const auto filled = [](double value) -> InputSpec {
    return {.values = {{"x", tensor_of_reals(kFloat32, {5}, std::vector(5, value))}}};
  };
  expect_conforms(branching_graph(), {filled(1), filled(-1), filled(2)});
}

TEST(GpuControlFlow, LoopCarriesValuesAndStacksRows) {
  const Type vector = {kFloat32, {3}};
  auto body = std::make_shared<Graph>();
  Builder inner(*body);
  Value* trip = body->add_input("trip", {kInt64, {}});
  Value* sum = body->add_input("sum", vector);
  Value* step = body->add_input("step", vector);
  body->add_output("go", inner.pointwise(PointwiseKind::kLess, {trip, inner.scalar(kInt64, 4)}));
  body->add_output("next", inner.add(sum, inner.mul(step, inner.cast(trip, kFloat32))));
  body->add_output("row", sum);

  Graph graph;
  Builder outer(graph);
  const Values results = outer.emit_all(
      Loop{body, 1, 5}, {outer.scalar(kInt64, 9), outer.scalar(kBool, 1),
                         graph.add_input("x", vector), graph.add_input("d", vector)});
  graph.add_output("last", results[0]);
  graph.add_output("rows", results[1]);
  expect_conforms(graph);
}

}  // namespace
}  // namespace fuseline
