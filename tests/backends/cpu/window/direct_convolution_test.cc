#include <gmock/gmock.h>

#include <cmath>
#include <functional>
#include <random>

#include "backends/cpu/backend.h"
#include "backends/cpu/window/convolution_fusion.h"
#include "graph/host_tensor.h"
#include "tests/backends/cpu/support.h"

namespace fuseline::cpu {
namespace {

struct Layer {
  Convolution op;
  Extents input;
  Extents weights;
};

// Builds what follows a convolution.
using Followers = std::function<Value*(TestGraph& graph, Value* sums)>;

Value* nothing_more(TestGraph& /*graph*/, Value* sums) { return sums; }

Value* with_bias(TestGraph& graph, Value* sums) {
  Extents shape(sums->rank(), 1);
  shape[1] = sums->shape()[1].constant();
  return graph.add(sums, graph.weight(shape));
}

Value* limited(TestGraph& graph, Value* x, PointwiseKind kind, double limit) {
  return graph.pointwise(kind, {x, graph.scalar(x->element(), limit)});
}

Value* with_clip(TestGraph& graph, Value* sums) {
  Value* rectified = graph.pointwise(PointwiseKind::kRelu, {with_bias(graph, sums)});
  return limited(graph, rectified, PointwiseKind::kMin, 1.5);
}

Value* leaky(TestGraph& graph, Value* x, double slope) {
  return graph.pointwise(PointwiseKind::kSelect,
                         {limited(graph, x, PointwiseKind::kLess, 0),
                          limited(graph, x, PointwiseKind::kMul, slope), x});
}

Value* with_residual(TestGraph& graph, Value* sums) {
  return graph.pointwise(PointwiseKind::kTanh,
                         {graph.add(with_bias(graph, sums), graph.input(sums->shape()))});
}

Followers pooled(PoolKind kind, const Extents& sizes, const Followers& before) {
  return [=](TestGraph& graph, Value* sums) {
    Pool op = {kind};
    for (const std::int64_t size : sizes) op.windows.push_back({size, size});
    return graph.emit(op, {before(graph, sums)});
  };
}

// Checks it with a NaN in the input. Returns the actions of its steps.
std::vector<std::string> check_layer(const Layer& layer, const Followers& followers,
                                     bool has_constant_weights = true) {
  TestGraph graph;
  Value* x = graph.input(shape_of(layer.input));
  const Tensor holed = random_tensor(ElementType::kFloat32, layer.input, 1);
  // It ends a row of the last image, where it must not reach the start of the next.
  holed.values<float>()[holed.size() - 1 - (layer.input[1] > 1 ? layer.input.back() : 0)] =
      std::nanf("");
  const InputSpec spec = {.values = {{graph.graph().input_names()[0], holed}}};
  Value* weights = has_constant_weights ? graph.weight(layer.weights, 0.3)
                                        : graph.input(shape_of(layer.weights));
  graph.output({followers(graph, graph.emit(layer.op, {x, weights}))});
  graph.graph().tidy();
  PassContext context;
  fuse_convolutions(graph.graph(), context);
  graph.graph().tidy();
  expect_kernels_conform(graph.graph(), spec, {.allow_nan = true});

  const auto executable = cpu::make_executable(std::make_shared<Graph>(graph.graph().clone()),
                                               {.passes = {.fusion = false}});
  std::vector<std::string> actions;
  for (const auto& step : executable->describe({}).steps) actions.push_back(step.action);
  return actions;
}

void expect_one_direct_step(const Layer& layer, const Followers& followers = nothing_more,
                            bool has_constant_weights = true) {
  EXPECT_THAT(check_layer(layer, followers, has_constant_weights),
              testing::ElementsAre("direct convolution"));
}

constexpr Window kSame = {3, 1, 1, 1, 1};

TEST(CpuDirectConvolution, RandomWindows) {
  std::mt19937 random(1);  // NOLINT(cert-msc*): the test repeats.
  const auto draw = [&](int least, int most) -> std::int64_t {
    return least + static_cast<int>(random() % (most - least + 1));
  };
  const std::array<Followers, 3> followers = {nothing_more, with_clip, with_residual};
  int direct = 0;
  for (int trial = 0; trial < 60; ++trial) {
    const std::int64_t groups = draw(1, 3);
    const std::int64_t channels = draw(1, 3);
    Layer layer = {{{}, groups}, {draw(1, 2), groups * channels}, {groups * draw(1, 6), channels}};
    for (int axis = trial % 4 == 0 ? 1 : 0; axis < 2; ++axis) {
      const Window window = {draw(1, 4), draw(1, 3), draw(1, 2), draw(0, 3), draw(0, 3)};
      layer.op.windows.push_back(window);
      layer.weights.push_back(window.size);
      layer.input.push_back(window.span() + (axis == 0 ? draw(0, 9) : draw(0, 90)));
    }
    direct += check_layer(layer, followers[trial % 3], trial % 5 != 0)[0] == "direct convolution";
  }
  EXPECT_GT(direct, 40);
}

TEST(CpuDirectConvolution, SeveralBoxesRunsAndSlices) {
  expect_one_direct_step({{{kSame, kSame}}, {1, 35, 9, 10}, {6, 35, 3, 3}}, with_clip, false);
  expect_one_direct_step({{{kSame, kSame}}, {1, 2, 19, 17}, {134, 2, 3, 3}}, with_residual);
  expect_one_direct_step({{{kSame, kSame}}, {1, 1, 3, 530}, {68, 1, 3, 3}}, with_residual);
  expect_one_direct_step({{{{3, 2, 1, 1, 1}, {3, 2, 1, 1, 1}}}, {1, 3, 40, 112}, {32, 3, 3, 3}},
                         with_clip);
  expect_one_direct_step({{{kSame, {5, 1, 1, 2, 2}}}, {1, 2, 20, 500}, {1, 2, 3, 5}});
  expect_one_direct_step({{{{7, 1, 3, 9, 9}}}, {2, 2, 3301}, {8, 2, 7}}, with_bias);
  expect_one_direct_step({{{{32, 8}}}, {1, 1, 400}, {5, 1, 32}});
  expect_one_direct_step({{{{5}, {1}}}, {1, 7, 60, 1}, {8, 7, 5, 1}}, with_residual);
}

TEST(CpuDirectConvolution, PointwiseReadsInPlace) {
  for (const Followers& followers : {Followers(with_clip), Followers(with_residual)}) {
    expect_one_direct_step({{{{1}, {1}}}, {2, 131, 5, 5}, {8, 131, 1, 1}}, followers);
    expect_one_direct_step({{{{1}, {1}}}, {1, 100, 7, 21}, {7, 100, 1, 1}}, followers);
    expect_one_direct_step({{{{1}}, 3}, {1, 6, 17}, {3, 2, 1}}, followers);
  }
}

TEST(CpuDirectConvolution, Depthwise) {
  for (const std::int64_t stride : {1, 2}) {
    for (const auto& [before, after] : {std::pair(1, 1), {0, 1}, {1, 0}, {0, 0}}) {
      const Window window = {3, stride, 1, before, after};
      const auto check = [&](const Extents& input, const Followers& followers) {
        expect_one_direct_step({{{window, window}, input[1]}, input, {input[1], 1, 3, 3}},
                               followers);
      };
      // Each has tasks that meet neither end of the input.
      check({3, 2, 12, 9 + stride}, with_clip);
      check({3, 3, 9, 37}, with_residual);
    }
  }
  expect_one_direct_step({{{kSame, kSame}, 3}, {1, 3, 70, 48}, {3, 1, 3, 3}},
                         pooled(PoolKind::kMax, {2, 2}, with_clip));
}

TEST(CpuDirectConvolution, PoolsBeforeOrAfterItsProgram) {
  const auto leaky_by = [](double slope) -> Followers {
    return
        [=](TestGraph& graph, Value* sums) { return leaky(graph, with_bias(graph, sums), slope); };
  };
  const Layer small = {{{kSame, kSame}}, {2, 2, 7, 11}, {5, 2, 3, 3}};
  const Layer wide = {{{kSame, kSame}}, {1, 1, 5, 259}, {66, 1, 3, 3}};
  for (const Layer& layer : {small, wide}) {
    expect_one_direct_step(layer, pooled(PoolKind::kMax, {2, 2}, leaky_by(0.1)));
    expect_one_direct_step(layer, pooled(PoolKind::kMax, {1, 4}, leaky_by(0.1)));
    expect_one_direct_step(layer, pooled(PoolKind::kMax, {1, 4}, leaky_by(-2)));
    expect_one_direct_step(layer, pooled(PoolKind::kMean, {2, 4}, nothing_more));
    expect_one_direct_step(layer, pooled(PoolKind::kMean, {2, 3}, with_residual));
  }
  expect_one_direct_step(small, pooled(PoolKind::kMean, {3, 1}, with_clip));
  expect_one_direct_step({{{{1}}}, {1, 4, 51}, {4, 4, 1}}, pooled(PoolKind::kMax, {2}, with_bias));
}

TEST(CpuDirectConvolution, FollowersOfAnyTypeAndBroadcast) {
  expect_one_direct_step(
      {{{kSame, kSame}}, {2, 2, 6, 7}, {3, 2, 3, 3}}, [](TestGraph& graph, Value* sums) {
        Value* gated = graph.add(graph.mul(sums, graph.input({2, 3, 1, 1})), sums);
        return graph.cast(graph.sub(gated, graph.weight({1, 1, 6, 7})), ElementType::kFloat16);
      });
}

TEST(CpuDirectConvolution, LeavesWhatOthersUseAndWhatItWouldWaste) {
  const auto shared = [](TestGraph& graph, Value* sums) {
    Value* biased = with_bias(graph, sums);
    graph.output({biased});
    return graph.pointwise(PointwiseKind::kRelu, {biased});
  };
  EXPECT_THAT(check_layer({{{kSame}}, {1, 2, 40}, {3, 2, 3}}, shared),
              testing::ElementsAre("direct convolution", "loops"));
  const Window sparse = {3, 1, 30, 30, 30};
  EXPECT_THAT(check_layer({{{kSame, sparse}}, {1, 2, 6, 8}, {3, 2, 3, 3}},
                          pooled(PoolKind::kMax, {2, 2}, with_residual)),
              testing::ElementsAre("patches + loops + pool"));
}

}  // namespace
}  // namespace fuseline::cpu
