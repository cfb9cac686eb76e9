#include "passes/channel_folding.h"

#include <cmath>

#include "graph/host_tensor.h"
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

}  // namespace
}  // namespace fuseline
