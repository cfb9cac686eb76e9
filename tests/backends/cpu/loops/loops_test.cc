#include <algorithm>
#include <random>

#include "backends/cpu/backend.h"
#include "graph/host_tensor.h"
#include "ops/fused/loop_body.h"
#include "ops/movement.h"
#include "tests/backends/cpu/support.h"

namespace fuseline::cpu {
namespace {

using enum ElementType;

constexpr std::array kAllTypes = {kBool,   kInt8,   kInt16,   kInt32,    kInt64,   kUInt8,  kUInt16,
                                  kUInt32, kUInt64, kFloat16, kBFloat16, kFloat32, kFloat64};

// Integers of every magnitude, small ones among them.
Tensor spread_values(ElementType type, const Extents& shape, int seed) {
  if (!is_integer(type)) return random_tensor(type, shape, seed, 3);
  std::mt19937_64 random(seed);
  const Tensor tensor = host_tensor(type, shape);
  for (std::int64_t i = 0; i < tensor.size(); ++i) {
    const auto bits = static_cast<std::int64_t>(random());
    set_integer(tensor, i, bits >> (i % 2 == 0 ? 60 : random() % 64));
  }
  return tensor;
}

// Every op of the table that takes these operands.
void add_every_op(TestGraph& graph, Value* condition, Value* a, Value* b) {
  for (int i = 0; i <= static_cast<int>(PointwiseKind::kSelect); ++i) {
    for (const Values& operands : {Values{a}, Values{a, b}, Values{condition, a, b}}) {
      try {
        graph.output({graph.emit(Pointwise{static_cast<PointwiseKind>(i)}, operands)});
      } catch (const Error&) {
        continue;  // The op takes another type or another count.
      }
    }
  }
}

TEST(CpuLoops, EveryOpAndCastOfEveryType) {
  for (const ElementType type : kAllTypes) {
    TestGraph graph;
    Value* a = graph.input({77}, type);
    Value* b = graph.input({77}, type);
    add_every_op(graph, graph.input({77}, kBool), a, b);
    for (const ElementType to : kAllTypes) graph.output({graph.cast(a, to)});
    const Tensors values = {{"in0", spread_values(type, {77}, 1)},
                            {"in1", spread_values(type, {77}, 2)}};
    expect_kernels_conform(graph.fused(kLoopFusion), {.values = values}, {.allow_nan = true});
  }
}

// Each value gets a tensor of its own, so that a large result cannot hide a small one's error.
TEST(CpuLoops, TranscendentalsHoldAtExtremes) {
  using enum PointwiseKind;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  TestGraph graph;
  Tensors values;
  for (const double x : {0.0, 1e-30, -1e-4, 0.49, -0.51, 2.5, -9.0, 80.0, -80.0, 200.0, -1e30, 3e38,
                         kInfinity, -kInfinity, std::nan("")}) {
    Value* input = graph.input({1});
    values[graph.graph().input_names().back()] = tensor_of_reals(kFloat32, {1}, {&x, 1});
    for (const PointwiseKind kind : {kExp, kLog, kErf, kTanh, kSigmoid, kSilu, kSoftplus}) {
      graph.output({graph.pointwise(kind, {input})});
    }
    graph.output({graph.cast(input, kInt32), graph.cast(input, kFloat16)});
  }
  expect_kernels_conform(graph.graph(), {.values = values}, {.allow_nan = true});
}

TEST(CpuLoops, EveryChainOfArithmetic) {
  using enum PointwiseKind;
  TestGraph graph;
  Value* x = graph.input({70});
  for (const PointwiseKind first : {kAdd, kSub, kMul}) {
    for (const PointwiseKind second : {kAdd, kSub, kMul}) {
      for (const PointwiseKind third : {kAdd, kSub, kMul}) {
        const auto start = [&] { return graph.pointwise(first, {x, graph.input({70})}); };
        Value* leftward = graph.pointwise(second, {start(), graph.scalar(kFloat32, 3)});
        Value* rightward = graph.pointwise(second, {graph.input({1}), start()});
        Value* shared = start();
        graph.output({graph.pointwise(third, {leftward, x}), graph.pointwise(third, {x, rightward}),
                      graph.pointwise(third, {graph.pointwise(second, {shared, x}), shared})});
      }
    }
  }
  expect_kernels_conform(graph.fused(kLoopFusion));
}

TEST(CpuLoops, AChainRoundsAfterEachOp) {
  TestGraph graph;
  Value* x = graph.input({70});
  // A fused multiply-add would leave the square's rounding error.
  graph.output({graph.sub(graph.mul(x, x), graph.input({70}))});
  const Tensor values = random_tensor(kFloat32, {70}, 1);
  const Tensor squares = random_tensor(kFloat32, {70}, 1);
  for (float& value : squares.values<float>()) value *= value;
  const Tensor result = random_tensor(kFloat32, {70}, 2);
  const std::array inputs = {values, squares};
  cpu::make_executable(std::make_shared<Graph>(graph.fused(kLoopFusion)), {})
      ->run({{}, inputs, {&result, 1}});
  EXPECT_EQ(reals_of(result), std::vector<double>(70));
}

TEST(CpuLoops, TanhAndSigmoidHaveASmallRelativeError) {
  constexpr int kCount = 4001;
  TestGraph graph;
  Value* input = graph.input({kCount});
  graph.output({graph.pointwise(PointwiseKind::kTanh, {input}),
                graph.pointwise(PointwiseKind::kSigmoid, {input})});
  const Tensor x = host_tensor(kFloat32, {kCount});
  for (int i = 0; i < kCount; ++i) x.values<float>()[i] = 1e-8F * std::pow(i - kCount / 2.F, 3.F);
  const std::array y = {host_tensor(kFloat32, {kCount}), host_tensor(kFloat32, {kCount})};
  cpu::make_executable(std::make_shared<Graph>(graph.fused(kLoopFusion)), {})
      ->run({{}, {&x, 1}, y});
  for (int i = 0; i < kCount; ++i) {
    ASSERT_NEAR(real_at(y[0], i) / std::tanh(real_at(x, i)), 1, 1e-6) << real_at(x, i);
    ASSERT_NEAR(real_at(y[1], i) * (1 + std::exp(-real_at(x, i))), 1, 1e-6) << real_at(x, i);
  }
}

Value* random_reshape(TestGraph& graph, Value* x, std::mt19937& random) {
  std::int64_t left = element_count(x->shape()).constant();
  Shape shape;
  for (int attempt = 0; attempt < 4; ++attempt) {
    const std::int64_t size = 1 + random() % 8;
    if (left % size != 0) continue;
    shape.emplace_back(size);
    left /= size;
  }
  shape.insert(shape.begin() + random() % (shape.size() + 1), left);
  return graph.reshape(x, shape);
}

Value* random_step(TestGraph& graph, Value* x, std::mt19937& random) {
  const int axis = static_cast<int>(random() % x->rank());
  const std::int64_t extent = x->shape()[axis].constant();
  std::vector<int> permutation = identity_permutation(x->rank());
  Shape flattened = x->shape();
  flattened[axis] = 1;
  switch (random() % 8) {
    case 0:
      std::ranges::shuffle(permutation, random);
      return graph.transpose(x, permutation);
    case 1:
      return graph.slice(x, axis, extent / 3, extent - extent / 3);
    case 2:
      return graph.slice(x, axis, extent - 1, (extent + 1) / 2, -2);
    case 3:
      return graph.concat({x, graph.slice(x, axis, 0, 1)}, axis);
    case 4:
      return graph.mul(x, graph.pointwise(PointwiseKind::kAbs, {graph.input(flattened)}));
    case 5:
      return graph.sub(x, graph.broadcast(graph.reduce(ReduceKind::kMax, x, {axis}), x->shape()));
    default:
      return random_reshape(graph, x, random);
  }
}

TEST(CpuLoops, RandomChainsOfMovement) {
  for (int seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    TestGraph graph;
    Value* x = graph.input({6, 4, 12});
    for (int step = 0; step < 7; ++step) {
      x = random_step(graph, x, random);
      if (step % 3 == 0) graph.output({x});
    }
    expect_kernels_conform(graph.fused(kLoopFusion));
  }
}

TEST(CpuLoops, TransposesOfEveryWidth) {
  TestGraph graph;
  InputSpec spec;
  for (const ElementType type : {kUInt8, kInt16, kInt32, kInt64}) {
    for (const Extents& shape : {Extents{2, 83, 70}, Extents{3, 9, 21}, Extents{1, 150, 3}}) {
      graph.output({graph.transpose(graph.input(shape_of(shape), type), {0, 2, 1})});
      spec.values[graph.graph().input_names().back()] = spread_values(type, shape, 3);
    }
  }
  expect_kernels_conform(graph.graph(), spec);
}

TEST(CpuLoops, RecordsGoThroughColumns) {
  for (const std::int64_t count : {5, 2500}) {
    TestGraph graph;
    InputSpec spec;
    for (const auto& [type, width] :
         {std::pair{kUInt8, 32}, {kUInt8, 3}, {kInt16, 16}, {kInt32, 5}}) {
      Value* field = graph.input({count, width}, type);
      spec.values[graph.graph().input_names().back()] = spread_values(type, {count, width}, width);
      Values sums = {graph.slice(field, 1, width - 1, 1)};
      for (int i = 1; i < width; ++i) {
        sums.push_back(graph.add(sums.back(), graph.slice(field, 1, i - 1, 1)));
      }
      graph.output({graph.concat(sums, 1), sums.back()});
    }
    expect_kernels_conform(graph.fused(kLoopFusion), spec);
  }
}

TEST(CpuLoops, EveryReductionOverEverySetOfAxes) {
  using enum ReduceKind;
  for (const ElementType type : {kFloat32, kFloat64, kFloat16, kInt32, kUInt8}) {
    TestGraph graph;
    Value* x = graph.input({3, 5, 37}, type);
    for (const std::vector<int>& axes : {std::vector{0}, {1}, {2}, {0, 1}, {0, 2}, {0, 1, 2}}) {
      for (const ReduceKind kind : {kSum, kMean, kVariance, kProduct, kMin, kMax}) {
        if (kind != kVariance || is_real(type)) graph.output({graph.reduce(kind, x, axes)});
      }
    }
    expect_kernels_conform(graph.fused(kReductionFusion),
                           {.values = {{"in0", spread_values(type, {3, 5, 37}, 4)}}},
                           {.allow_nan = true});
  }
}

TEST(CpuLoops, ReducesABroadcastValue) {
  TestGraph graph;
  graph.output(
      {graph.reduce(ReduceKind::kSum, graph.broadcast(graph.input({1, 1}), {3, 90}), {1})});
  expect_kernels_conform(graph.fused(kReductionFusion));
}

TEST(CpuLoops, ThreadsShareStatisticsUnderALargeMean) {
  for (const Extents& shape : {Extents{3000, 33, 1}, Extents{5, 3, 5001}}) {
    TestGraph graph;
    Value* x = graph.input(shape_of(shape));
    Value* variance = graph.reduce(ReduceKind::kVariance, x, {0, 2});
    graph.output({variance, graph.reduce(ReduceKind::kMean, x, {0, 2})});
    const Tensor data = random_tensor(kFloat32, shape, 1);
    for (float& value : data.values<float>()) value += 1e6F;
    expect_kernels_conform(graph.fused(kReductionFusion), {.values = {{"in0", data}}});
  }
}

TEST(CpuRows, NormalizeAndSoftmaxAtOddWidths) {
  TestGraph graph;
  Tensors values;
  for (const auto& [width, scale] : {std::pair{1, 1.0}, {19, 30.0}, {128, 1e25}, {4500, 1.0}}) {
    Value* x = graph.input({11, width});
    values[graph.graph().input_names().back()] = random_tensor(kFloat32, {11, width}, 1, scale);
    graph.output({graph.emit(Normalize{1e-5F}, {x}), graph.emit(Normalize{1e-5F, false}, {x}),
                  graph.emit(Softmax{}, {x}), graph.emit(Softmax{true}, {x})});
  }
  graph.output({graph.emit(Softmax{}, {graph.input({3, 21}, kFloat16)})});
  expect_kernels_conform(graph.graph(), {.values = values});
}

}  // namespace
}  // namespace fuseline::cpu
