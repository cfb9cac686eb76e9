#include <cmath>

#include "graph/host_tensor.h"
#include "ops/window.h"
#include "passes/passes.h"
#include "tests/support/live_weights.h"
#include "tests/support/sketch.h"

namespace fuseline {
namespace {

// BatchNorm after a product, on inputs near `level`. The product and its mean are exact in float32.
// Returns whether the scale was folded.
bool check_batch_norm_at(double level) {
  constexpr ElementType kType = ElementType::kFloat32;
  Sketch sketch;
  const auto constant = [&](Extents shape, const std::vector<double>& values) {
    return sketch.constant(tensor_of_reals(kType, std::move(shape), values));
  };
  Value* product =
      sketch.project(sketch.input(kType, {sketch.n, 2}), constant({2, 2}, {0.75, 1.25, 1.5, -0.5}));
  Value* centered = sketch.sub(product, constant({2}, {2.25 * level, 0.75 * level}));
  sketch.output(sketch.mul(centered, constant({2}, {9.87, -3.21})));

  const Tensor x = random_tensor(kType, {16, 2}, 1, 16);
  for (std::int64_t i = 0; i < x.size(); ++i) {
    set_real(x, i, level + std::round(real_at(x, i)) / 16);
  }
  sketch.check_on({{.values = {{"x0", x}}}});
  PassContext context;
  fold_channel_scales(sketch.graph(), context);
  return !is_pointwise(sketch.graph().outputs()[0], PointwiseKind::kMul);
}

TEST(ChannelFolding, FoldsAnOrdinaryMean) { EXPECT_TRUE(check_batch_norm_at(3)); }

TEST(ChannelFolding, LetsALargeMeanCancelBeforeTheScale) {
  EXPECT_FALSE(check_batch_norm_at(50000));
}

CONFORMANCE_TEST(ChannelFolding, LeavesSixteenBitFiltersUnrounded) {
  using enum ElementType;
  Sketch g;
  const Tensor filters = random_tensor(kFloat16, {8, 8, 3}, 1);
  const auto channels = [&](int seed) {
    return g.constant(random_tensor(kFloat32, {1, 8, 1}, seed));
  };
  Value* sums =
      g.emit(Convolution{{{.size = 3}}}, {g.input(kFloat16, {g.n, 8, 40}), g.constant(filters)});
  Value* scaled = g.mul(g.sub(g.cast(sums, kFloat32), channels(2)), channels(3));
  g.output(g.cast(g.add(scaled, channels(4)), kFloat16));
  g.check({{3, 1}});

  PassContext context;
  fold_channel_scales(g.graph(), context);
  const Value* shifted = g.graph().outputs()[0]->source();
  ASSERT_TRUE(is_pointwise(shifted, PointwiseKind::kAdd));
  ASSERT_TRUE(is_pointwise(shifted->source(), PointwiseKind::kMul));
  EXPECT_EQ(shifted->source()->source()->source(), sums);
}

// One large feature leaves the others all near -1 / sqrt(63). The scale and bias spread them again.
CONFORMANCE_TEST(ChannelFolding, LetsALayerNormsLargeBiasCancelBeforeTheProduct) {
  constexpr ElementType kType = ElementType::kFloat32;
  constexpr std::int64_t kWidth = 64;
  constexpr double kFeature = 32000;
  const double root = std::sqrt(kWidth - 1);
  std::vector<double> scale(kWidth, kFeature * root / kWidth);
  std::vector<double> bias(kWidth, kFeature / kWidth);
  scale[0] = 1;
  bias[0] = -root;
  Sketch sketch;
  const auto channels = [&](const std::vector<double>& values) {
    return sketch.constant(tensor_of_reals(kType, {kWidth}, values));
  };
  Value* normal = sketch.emit(Normalize{1e-5}, {sketch.input(kType, {sketch.n, kWidth})});
  sketch.output(sketch.project(sketch.add(sketch.mul(normal, channels(scale)), channels(bias)),
                               sketch.constant(random_tensor(kType, {kWidth, kWidth}, 1))));
  const Tensor x = random_tensor(kType, {32, kWidth}, 2);
  for (std::int64_t i = 0; i < x.size(); i += kWidth) set_real(x, i, kFeature);
  // The model magnifies float32's own rounding past what `strict` allows, fused or not.
  std::vector<Configuration> fast = configurations_of_test();
  std::erase_if(fast, [](const Configuration& one) {
    return one.options.backend.passes.precision != Precision::kFast;
  });
  const std::vector<DataSet> data_sets = {{"a large feature", {{"x0", x}}, {}}};
  expect_passed(check_case(source_of(sketch.graph()), data_sets, fast));
  const LiveGraph live(sketch.graph());
  const std::vector<DataSet> with_weights = {{"live", live.with_weights({{"x0", x}}), {}}};
  expect_passed(check_case(source_of(live.graph), with_weights, fast));
}

}  // namespace
}  // namespace fuseline
