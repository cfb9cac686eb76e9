#include "backends/device.h"
#include "graph/host_tensor.h"
#include "ops/indexing.h"
#include "runtime/engine.h"
#include "tests/support/sketch.h"

namespace fuseline {
namespace {

using enum ElementType;

// Combines `count` updates of one value into a single element.
double scattered(ElementType type, ScatterKind kind, double start, double update,
                 std::int64_t count) {
  Sketch g;
  g.output(g.emit(Scatter{0, kind}, {g.input(type, {1}), g.broadcast(g.size(0), {count}),
                                     g.broadcast(g.scalar(type, update), {count})}));
  Engine engine(source_of(g.graph()), engine_options({}, find_target(device_of_test())));
  return real_at(engine.run({{"x0", tensor_of_reals(type, {1}, {&start, 1})}}).at("y0"), 0);
}

// In the elements' own type, each of these updates would be rounded away sooner or later.
CONFORMANCE_TEST(Scatter, ManyUpdatesOfOneElementAllCount) {
  EXPECT_EQ(scattered(kFloat16, ScatterKind::kAdd, 0, 1, 8192), 8192);
  EXPECT_EQ(scattered(kBFloat16, ScatterKind::kAdd, 0, 1, 8192), 8192);
  EXPECT_EQ(scattered(kFloat32, ScatterKind::kAdd, 1 << 24, 1, 8192), (1 << 24) + 8192);
  EXPECT_EQ(scattered(kBFloat16, ScatterKind::kMul, 1, 1 + 1.0 / 128, 89), 2);
  EXPECT_EQ(scattered(kInt64, ScatterKind::kAdd, 0, -1, 8192), -8192);
}

CONFORMANCE_TEST(Scatter, ANarrowExtremeKeepsAllItsBits) {
  for (const ElementType type : {kFloat16, kBFloat16}) {
    EXPECT_EQ(scattered(type, ScatterKind::kMin, 1, -7.34375, 3), -7.34375);
    EXPECT_EQ(scattered(type, ScatterKind::kMax, 1, 7.34375, 3), 7.34375);
  }
  EXPECT_EQ(scattered(kInt8, ScatterKind::kMin, 1, -7, 3), -7);
}

}  // namespace
}  // namespace fuseline
