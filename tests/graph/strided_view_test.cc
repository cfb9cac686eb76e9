#include "ops/strided_view.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "ops/builder.h"
#include "ops/movement.h"

namespace fuseline {
namespace {

class StridedViews : public testing::Test {
 protected:
  Value* input(Shape shape) {
    return graph.add_input("x", {ElementType::kInt64, std::move(shape)});
  }

  // One more movement of `x`, which has rank 3.
  Value* move_at_random(Value* x, std::mt19937& random) {
    const int axis = static_cast<int>(random() % 3);
    Shape shape = x->shape();
    const std::int64_t extent = shape[axis].constant();
    std::vector<int> order = identity_permutation(3);
    switch (random() % 5) {
      case 0:
        std::ranges::shuffle(order, random);
        return builder.transpose(x, order);
      case 1:
        return builder.slice(x, axis, extent - 1, ceil_div(extent, 2), -2);
      case 2:
        return builder.slice(x, axis, extent / 2, ceil_div(extent, 2));
      case 3:
        if (extent == 1) shape[axis] = 3;
        return builder.broadcast(x, shape);
      default:
        const std::int64_t factor = std::gcd(extent, std::int64_t{2} + random() % 5);
        shape[axis] = extent / factor;
        shape[(axis + 1) % 3] = shape[(axis + 1) % 3] * factor;
        return builder.reshape(x, shape);
    }
  }

  const Dim b = Dim::symbol("b");
  const Dim n = Dim::symbol("n");
  Graph graph;
  Builder builder{graph};
};

TEST_F(StridedViews, ReadHeadsOfAPackedProjection) {
  Value* packed = input({b, n, 384});
  Value* keys = builder.reshape(builder.slice(packed, 2, 128, 128), {b, n, 4, 32});
  const StridedView view = view_for_reading(builder.transpose(keys, {0, 2, 1, 3}));
  EXPECT_EQ(view.base, packed);
  EXPECT_EQ(view.offset, 128);
  EXPECT_EQ(view.strides, (Shape{n * 384, 32, 384, 1}));
  ASSERT_EQ(view.nodes.size(), 3);
  EXPECT_EQ(view.nodes.front()->operand(0), packed);
}

TEST_F(StridedViews, ReadThroughFlattenedRows) {
  Value* rows = input({b * n, 64});
  const StridedView view =
      view_for_reading(builder.broadcast(builder.reshape(rows, {b, 1, n, 64}), {b, 4, n, 64}));
  EXPECT_EQ(view.base, rows);
  EXPECT_EQ(view.strides, (Shape{n * 64, 0, 64, 1}));
}

TEST_F(StridedViews, StopWhereStridesOrTheFilterDo) {
  Value* turned = builder.transpose(input({n, 6}), {1, 0});
  EXPECT_EQ(view_for_reading(builder.reshape(turned, {n * 6})).base, turned);
  const auto is_contiguous = [](const StridedView& view) { return view.strides.back() == 1; };
  EXPECT_EQ(view_for_reading(turned, is_contiguous).base, turned);
}

TEST_F(StridedViews, WriteMergedHeadsUnlessTheyAreNeededApart) {
  Value* heads = input({b, 4, n, 32});
  Value* merged = builder.reshape(builder.transpose(heads, {0, 2, 1, 3}), {b, n, 128});
  graph.add_output("y", merged);
  const StridedView view = view_for_writing(heads);
  EXPECT_EQ(view.base, merged);
  EXPECT_EQ(view.strides, (Shape{n * 128, 32, 128, 1}));
  graph.add_output("apart", heads);
  EXPECT_EQ(view_for_writing(heads).base, heads);
}

TEST_F(StridedViews, AgreeWithTheOpsDefinitions) {
  Value* x = input({4, 6, 12});
  std::vector<std::int64_t> offsets(4 * 6 * 12);
  std::iota(offsets.begin(), offsets.end(), 0);
  std::mt19937 random(1);
  int whole_chains = 0;
  for (int chain = 0; chain < 2000; ++chain) {
    Value* y = x;
    Tensor moved = tensor_of_integers(ElementType::kInt64, {4, 6, 12}, offsets);
    for (int step = 0; step < 6; ++step) {
      const Value* before = std::exchange(y, move_at_random(y, random));
      if (y != before) moved = interpret(y->producer()->op(), {&moved, 1}, {y->type()}, {})[0];
    }
    const StridedView view = view_for_reading(y);
    if (view.base != x) continue;
    ++whole_chains;
    ASSERT_EQ(strided_offsets(moved.shape(), evaluate(view.strides, {}), view.offset.constant()),
              integers_of(moved));
  }
  EXPECT_GT(whole_chains, 1000);
}

}  // namespace
}  // namespace fuseline
