// Convolutional networks with their channels last: the passes, and the kernels of window fusions.
#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "graph/host_tensor.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "tests/backends/cuda/plans.h"
#include "tests/support/live_weights.h"
#include "tests/support/sketch.h"

namespace fuseline {
namespace {

using enum ElementType;
using Windows = std::vector<Window>;

Window centred(std::int64_t size, std::int64_t stride = 1, std::int64_t dilation = 1) {
  const std::int64_t pad = size / 2 * dilation;
  return {size, stride, dilation, pad, pad};
}

Windows square(const Window& window) { return {window, window}; }

// Its sizes are open, so the passes take it for a large one.
class Network : public Sketch {
 public:
  Value* images(ElementType type, std::int64_t channels) {
    return input(type, {n, channels, m, m + 3});
  }

  Value* convolve(Value* x, std::int64_t filters, const Windows& windows, std::int64_t groups = 1) {
    Extents shape = {filters, x->shape()[1].constant() / groups};
    for (const Window& window : windows) shape.push_back(window.size);
    const double scale = std::sqrt(static_cast<double>(filters) / element_count(shape));
    return emit(Convolution{windows, groups},
                {x, constant(random_tensor(x->element(), shape, ++seed_, scale))});
  }

  Value* depthwise(Value* x, const Windows& windows) {
    return convolve(x, x->shape()[1].constant(), windows, x->shape()[1].constant());
  }

  Value* for_each_channel(const Value* x) {
    Extents shape(x->rank(), 1);
    shape[1] = x->shape()[1].constant();
    return constant(random_tensor(x->element(), shape, ++seed_));
  }

  Value* biased(Value* x) { return add(x, for_each_channel(x)); }
  Value* relu(Value* x) { return apply(PointwiseKind::kRelu, x); }

  // As PyTorch spells it.
  Value* batch_norm(Value* x) {
    Value* wide = cast(x, kFloat32);
    return cast(biased(mul(sub(wide, for_each_channel(wide)), for_each_channel(wide))),
                x->element());
  }

  Value* clipped(Value* x) {
    Value* positive = pointwise(PointwiseKind::kMax, {x, scalar(x->element(), 0)});
    return pointwise(PointwiseKind::kMin, {positive, scalar(x->element(), 6)});
  }

  std::vector<std::string> kernel_names(const Graph& subject) {
    std::vector<std::string> names = planned_steps(subject, {{"n", 2}, {"m", 32}});
    for (std::string& name : names) name.resize(name.find(' '));
    return names;
  }

  // Small tiles, and on a GPU large ones too: fewer than it has processors, and more.
  void check_at_each_tiling(int side = 9) {
    std::vector<std::pair<int, int>> sizes = {{1, side}};
    if (device_of_test() == Device::kCuda)
      sizes.insert(sizes.end(), {{3, 7 * side}, {5, 7 * side}});
    check(sizes);
  }

 private:
  std::uint64_t seed_ = 0;
};

// A stem, a pool, a residual block with a depthwise layer, and a mean over each image.
void add_classifier(Network& g, ElementType type) {
  Value* x = g.relu(g.batch_norm(g.convolve(g.images(type, 3), 16, square(centred(5, 2)))));
  x = g.emit(Pool{PoolKind::kMax, square(centred(3, 2))}, {x});
  Value* y = g.clipped(g.batch_norm(g.convolve(x, 40, square(centred(1)))));
  y = g.apply(PointwiseKind::kSilu, g.batch_norm(g.depthwise(y, square(centred(3)))));
  y = g.relu(g.add(g.batch_norm(g.convolve(y, 16, square(centred(1)))), x));
  g.output(g.reduce(ReduceKind::kMean, y, {2, 3}));
  g.graph().tidy();
}

TEST(WindowFusionPlan, ANetworkTransposesOnlyItsInput) {
  Network g;
  add_classifier(g, kFloat16);
  EXPECT_THAT(
      g.kernel_names(g.graph()),
      testing::ElementsAre("pad_pixels", "implicit_matmul", "channelwise", "implicit_matmul",
                           "channelwise", "implicit_matmul", testing::StartsWith("reduc")));
}

TEST(WindowFusionPlan, LiveWeightsAndBatchNormsCostOneLaunch) {
  Network g;
  add_classifier(g, kFloat16);
  std::vector<std::string> expected = g.kernel_names(g.graph());
  expected.insert(expected.begin(), "pack_weights");
  EXPECT_EQ(g.kernel_names(LiveGraph(g.graph()).graph), expected);
}

TEST(WindowFusionPlan, TensorsThatComeChannelsLastAreNotCopied) {
  Network g;
  Value* x = g.transpose(g.input(kBFloat16, {g.n, g.m, g.m, 16}), {0, 3, 1, 2});
  Value* w = g.transpose(g.graph().add_weight("w", {kBFloat16, {8, 3, 3, 16}}), {0, 3, 1, 2});
  g.output(g.transpose(g.relu(g.emit(Convolution{square(centred(3))}, {x, w})), {0, 2, 3, 1}));
  EXPECT_THAT(g.kernel_names(g.graph()), testing::ElementsAre("implicit_matmul"));
}

TEST(WindowFusionPlan, ASmallConvolutionKeepsItsLayout) {
  Network g;
  g.output(g.convolve(g.input(kFloat16, {1, 8, 10, 10}), 8, square(centred(3))));
  EXPECT_THAT(g.kernel_names(g.graph()), testing::ElementsAre("direct_convolution"));
}

// Its second layer is grouped, and its third transposed.
void add_decoder(Network& g, Value* x, const Windows& same, const Windows& up) {
  x = g.relu(g.convolve(g.relu(g.convolve(x, 64, same)), 64, same, 4));
  Extents shape = {64, 16};
  for (const Window& window : up) shape.push_back(window.size);
  Value* weights = g.constant(random_tensor(x->element(), shape, 1, 0.1));
  g.output(g.emit(Convolution{.windows = up, .transposed = true}, {x, weights}));
}

constexpr Window kDoubling = {.size = 4, .stride = 2, .pad_before = 1, .pad_after = 1};

TEST(WindowFusionPlan, CudnnTakesGroupedAndTransposedLayersAsTheyLie) {
  Network g;
  add_decoder(g, g.images(kFloat16, 8), square(centred(3)), square(kDoubling));
  EXPECT_THAT(g.kernel_names(g.graph()),
              testing::ElementsAre("loop", "implicit_matmul", "cudnnConvolutionForward", "loop",
                                   "cudnnConvolutionBackwardData", "loop"));
}

TEST(WindowFusionPlan, TheLargestTilesSpillOnNoArchitecture) {
  Network g;
  Value* x = g.input(kBFloat16, {64, 48, 56, 56});
  g.output(g.convolve(x, 128, square(centred(3))));
  Value* sums = g.biased(g.convolve(g.input(kBFloat16, {64, 40, 56, 56}), 256, square(centred(1))));
  g.output(g.relu(g.add(sums, g.input(kBFloat16, sums->shape()))));
  for (const Target& target : each_architecture()) {
    expect_no_spills(g.optimized(target), target, "implicit_matmul");
  }
}

TEST(WindowFusionPlan, KernelsCompileWithoutSpills) {
  for (const ElementType type : {kFloat16, kFloat32}) {
    Network g;
    Value* x = g.images(type, 128);
    Value* y = g.relu(g.add(g.biased(g.convolve(x, 128, square(centred(3)))), x));
    g.output(g.clipped(g.depthwise(y, square(centred(3, 2)))));
    for (const Target& target : {Target::a100(), Target::h100()}) {
      for (const auto& kernel : cuda::kernels_of(g.optimized(target), {.target = target})) {
        if (kernel->entry == "loop") continue;
        EXPECT_EQ(cuda::compile(*kernel, target).spilled_bytes(), 0) << kernel->source;
      }
    }
  }
}

CONFORMANCE_TEST(WindowFusion, AClassifier) {
  Network g;
  add_classifier(g, kFloat32);
  g.check({{1, 1}, {2, 23}});
  expect_conforms_live(g.graph(), {{.sizes = {{"n", 2}, {"m", 23}}}});
}

CONFORMANCE_TEST(WindowFusion, EachCountOfChannels) {
  for (const auto& [channels, filters] : {std::pair(1, 70), {3, 33}, {10, 20}, {24, 96}}) {
    Network g;
    const Window uneven = {.size = 4, .dilation = 2, .pad_before = 1, .pad_after = 3};
    g.output(g.relu(g.convolve(g.images(kFloat16, channels), filters, {centred(3), uneven})));
    g.check_at_each_tiling();
  }
}

CONFORMANCE_TEST(WindowFusion, SinglePixelsWithAResidual) {
  for (const ElementType type : {kFloat16, kBFloat16, kFloat32}) {
    Network g;
    Value* sums = g.convolve(g.images(type, type == kFloat16 ? 16 : 40), 256, square({}));
    g.output(g.relu(g.add(g.biased(sums), g.images(type, 256))));
    g.check_at_each_tiling(7);
  }
}

// A cluster shares the depth of a few tiles, and many tiles go round their ring of stages.
CONFORMANCE_TEST(WindowFusion, DeepPatches) {
  for (const ElementType type : {kFloat16, kFloat32}) {
    Network g;
    g.output(g.biased(g.convolve(g.images(type, 136), 72, square(centred(3, 2)))));
    g.check({{1, 1}, {2, 13}});
  }
  Network g;
  g.output(g.convolve(g.images(kBFloat16, 48), 128, square(centred(3))));
  g.check_at_each_tiling();
}

CONFORMANCE_TEST(WindowFusion, SignalsAndVolumes) {
  Network signal;
  Value* x = signal.input(kFloat16, {signal.n, 80, signal.m});
  x = signal.apply(PointwiseKind::kGelu, signal.convolve(x, 48, {centred(3, 2)}));
  signal.output(signal.transpose(signal.depthwise(x, {{.size = 4, .pad_before = 3}}), {0, 2, 1}));
  signal.check({{1, 1}, {2, 301}});

  Network volume;
  Value* v = volume.input(kFloat16, {volume.n, 4, volume.m, 5, volume.m});
  volume.output(volume.convolve(v, 24, {centred(3), {.size = 2, .stride = 2}, centred(3, 1, 2)}));
  volume.check({{2, 7}});
}

CONFORMANCE_TEST(WindowFusion, DepthwiseLayers) {
  const Window late = {.size = 3, .stride = 2, .pad_after = 1};
  for (const auto& [type, channels] : {std::pair(kFloat16, 40), {kBFloat16, 33}, {kFloat32, 34}}) {
    Network g;
    Value* x = g.images(type, channels);
    g.output(g.add(g.clipped(g.biased(g.depthwise(x, square(centred(3))))), x));
    g.output(g.depthwise(x, square(centred(7))));
    g.output(g.depthwise(x, {centred(5, 1, 3), late}));
    g.check({{1, 1}, {2, 11}});
  }
}

CONFORMANCE_TEST(WindowFusion, Pools) {
  Network g;
  Value* x = g.transpose(g.input(kFloat16, {g.n, g.m, g.m + 3, 12}), {0, 3, 1, 2});
  for (const PoolKind kind : {PoolKind::kMax, PoolKind::kMean, PoolKind::kPaddedMean}) {
    g.output(g.emit(Pool{kind, {centred(3, 2), {.size = 2, .stride = 3, .pad_after = 1}}}, {x}));
  }
  g.check({{1, 1}, {3, 14}});
}

// The first sizes are too small for cuDNN.
CONFORMANCE_TEST(WindowFusion, GroupedAndTransposedLayers) {
  const bool is_large = device_of_test() == Device::kCuda;
  Network g;
  add_decoder(g, g.images(kFloat16, 8), square(centred(3)), square(kDoubling));
  g.check({{1, 3}, {2, is_large ? 22 : 2}});

  Network signal;
  Value* frames = signal.input(kFloat32, {signal.n, signal.m, 2});
  add_decoder(signal, signal.transpose(frames, {0, 2, 1}), {centred(7, 1, 3)}, {kDoubling});
  signal.check({{1, 9}, {2, is_large ? 1100 : 2}});
}

CONFORMANCE_TEST(WindowFusion, ImagesOfFewChannelsInEitherLayout) {
  Network g;
  Value* interleaved = g.transpose(g.input(kFloat32, {g.n, g.m, 17, 5}), {0, 3, 1, 2});
  g.output(g.convolve(interleaved, 24, square(centred(3))));
  g.output(g.convolve(g.input(kFloat32, {g.n, 1, g.m, 1001}), 1, square(centred(5))));
  g.check({{2, 5}});
}

// Also a value that is needed both before and after an activation, and a gate for each image.
CONFORMANCE_TEST(WindowFusion, OtherOpsFollowTheLayout) {
  Network g;
  Value* image = g.images(kFloat32, 8);
  Value* x = g.biased(g.convolve(image, 16, square(centred(3))));
  g.output(x);
  g.output(g.transpose(g.reshape(x, {g.n, 16, g.m * (g.m + 3)}), {0, 2, 1}));
  Value* gate = g.convolve(g.reduce(ReduceKind::kMean, x, {2, 3}), 16, square({}));
  Value* y = g.mul(g.relu(x), g.apply(PointwiseKind::kSigmoid, gate));
  y = g.concat({g.slice(y, 1, 2, 12), image}, 1);
  y = g.emit(Gather{2}, {y, g.constant(random_tensor(kInt64, {1, 1, 5, 1}, 1))});
  y = g.convolve(g.convolve(y, 12, square(centred(3)), 2), 12, square(centred(3)));
  g.output(g.convolve(g.transpose(g.slice(y, 2, 0, 4), {0, 2, 3, 1}), 4, square({})));
  g.check({{1, 2}, {2, 9}});
}

CONFORMANCE_TEST(WindowFusion, ANanReachesItsWindowsAndNoOthers) {
  Network g;
  g.allow_nan = true;
  Value* x = g.relu(g.convolve(g.images(kFloat16, 3), 40, square(centred(3))));
  g.output(g.clipped(g.depthwise(x, square(centred(3)))));
  g.output(g.emit(Pool{PoolKind::kMax, square(centred(3, 2))}, {x}));
  const Tensor image = random_tensor(kFloat16, {2, 3, 9, 12}, 1);
  for (const std::int64_t place : {std::int64_t{0}, image.size() - 30}) {
    set_real(image, place, std::numeric_limits<double>::quiet_NaN());
  }
  g.check_on({{.values = {{"x0", image}}}});
}

}  // namespace
}  // namespace fuseline
