// Pointwise, movement and reduction ops, alone and fused.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "graph/host_tensor.h"
#include "ops/indexing.h"
#include "ops/source.h"
#include "tests/support/sketch.h"

namespace fuseline {
namespace {

using enum ElementType;
using enum PointwiseKind;

CONFORMANCE_TEST(Loops, ChainWithBroadcastsAndSeveralOutputs) {
  for (const ElementType type : {kFloat32, kFloat16, kBFloat16, kFloat64}) {
    Sketch g;
    Value* sum = g.add(g.input(type, {g.n, g.m}), g.input(type, {g.m}));
    Value* gated = g.mul(g.apply(kSigmoid, sum), g.input(type, {g.n, 1}));
    g.output(sum);
    g.output(g.cast(g.apply(kSilu, gated), kBFloat16));
    g.check({{1, 1}, {3, 7}, {40, 64}, {0, 8}});
  }
}

CONFORMANCE_TEST(Loops, CastsSaturateAndWrap) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const std::vector<double> values = {0,   -0.9, 2.5,  127.5, -129,       300,
                                      7e4, -3e9, 1e19, 1e30,  -kInfinity, NAN};
  Sketch g;
  Value* x = g.input(kFloat32, {12});
  for (const ElementType type : {kBool, kInt8, kUInt8, kInt16, kUInt32, kInt64, kUInt64}) {
    g.output(g.cast(x, type));
    g.output(g.cast(g.cast(x, kInt32), type));
  }
  g.check_on({{.values = {{"x0", tensor_of_reals(kFloat32, {12}, values)}}}});
}

CONFORMANCE_TEST(Loops, Transposes) {
  for (const ElementType type : {kFloat32, kUInt8}) {
    Sketch g;
    Value* x = g.input(type, {2, g.n, 3, g.m});
    g.output(g.transpose(x, {0, 3, 2, 1}));
    g.output(g.apply(kNeg, g.transpose(x, {2, 1, 0, 3})));
    g.check({{5, 3}, {64, 32}, {67, 45}});
  }
}

CONFORMANCE_TEST(Loops, ReshapesThatCutAndCrossAxes) {
  Sketch g;
  Value* heads = g.transpose(g.input(kFloat32, {g.n, 4, g.m, 8}), {0, 2, 1, 3});
  g.output(g.add(g.reshape(heads, {g.n, g.m, 32}), g.input(kFloat32, {32})));
  Value* crossed = g.reshape(g.transpose(g.input(kFloat32, {g.n, g.m}), {1, 0}), {g.n, g.m});
  g.output(g.add(crossed, g.input(kFloat32, {g.m})));
  g.check({{3, 5}, {6, 4}});
}

CONFORMANCE_TEST(Loops, RotaryEmbedding) {
  Sketch g;
  Value* pairs = g.reshape(g.input(kFloat32, {g.n, 2, g.m}), {g.n, g.m * 2});
  Value* x = g.apply(kTanh, pairs);
  Value* turned = g.concat({g.apply(kNeg, g.slice(x, 1, g.m, g.m)), g.slice(x, 1, 0, g.m)}, 1);
  Value* angle = g.cast(g.emit(Iota{g.m * 2}, {}), kFloat32);
  Value* sum = g.add(g.mul(x, g.apply(kCos, angle)), g.mul(turned, g.apply(kSin, angle)));
  g.output(g.div(sum, g.cast(g.size(g.m), kFloat32)));
  g.output(g.slice(pairs, 1, g.m * 2 - 1, g.m, -2));
  g.check({{3, 1}, {5, 6}, {9, 16}});
}

CONFORMANCE_TEST(Loops, ConcatsOfEmptyAndOfManyParts) {
  Sketch g;
  Value* x = g.input(kFloat32, {2, g.n, 4});
  Value* y = g.input(kFloat32, {2, g.m, 4});
  g.output(g.apply(kAbs, g.concat({x, y, g.input(kFloat32, {2, 0, 4}), x}, 1)));
  Values parts;
  for (int i = 0; i < 40; ++i) parts.push_back(i % 3 == 0 ? x : y);
  g.output(g.concat(parts, 1));
  g.check({{3, 2}, {0, 5}, {1, 0}});
}

CONFORMANCE_TEST(Loops, RecordsOfColumnsAndStacks) {
  Sketch g;
  Value* text = g.input(kUInt8, {g.n, 32});
  Value* key = g.input(kUInt16, {g.n, 3});
  Values sums;
  for (int i = 0; i < 32; ++i) {
    sums.push_back(g.add(g.cast(g.slice(text, 1, 31 - i, 1), kUInt16), g.slice(key, 1, i % 3, 1)));
  }
  g.output(g.concat(sums, 1));
  g.output(g.concat({sums[4], sums[9], sums[4]}, 1));
  g.output(g.pointwise(kLess, {sums[0], sums[1]}));
  g.check({{1, 0}, {300, 0}});
}

// The GPU copies a warp's records in chunks of 16 bytes, unless they are too wide for that.
CONFORMANCE_TEST(Loops, RecordsOfAwkwardWidths) {
  for (const auto& [type, width] : {std::pair(kUInt8, 33), {kFloat32, 7}, {kFloat64, 100}}) {
    Sketch g;
    Value* x = g.input(type, {g.n, width});
    Values fields;
    for (int i = 0; i < width; ++i) {
      fields.push_back(g.add(g.slice(x, 1, i, 1), g.slice(x, 1, (i + 3) % width, 1)));
    }
    g.output(g.concat(fields, 1));
    g.check({{1, 0}, {67, 0}});
  }
}

CONFORMANCE_TEST(Reductions, EveryKindOverEveryAxis) {
  using enum ReduceKind;
  for (const std::vector<int>& axes : {std::vector{0}, {1}, {2}, {0, 2}, {0, 1, 2}}) {
    Sketch g;
    Value* x = g.input(kFloat32, {g.n, 3, g.m});
    for (const ReduceKind kind : {kSum, kMean, kVariance, kProduct, kMin, kMax}) {
      g.output(g.reduce(kind, x, axes));
    }
    g.check({{2, 1}, {5, 7}, {37, 68}});
  }
}

CONFORMANCE_TEST(Reductions, OfEveryTypeAndOfNothing) {
  using enum ReduceKind;
  for (const ElementType type : {kBool, kInt8, kUInt64, kBFloat16, kFloat64}) {
    Sketch g;
    g.allow_nan = true;
    Value* x = g.input(type, {g.n, g.m});
    for (const ReduceKind kind : {kSum, kMean, kMin, kMax}) g.output(g.reduce(kind, x, {1}));
    g.check({{3, 0}, {4, 5}, {2, 304}});
  }
}

// Long enough for the GPU to split them among blocks.
CONFORMANCE_TEST(Reductions, OfFewLongRowsAndColumns) {
  for (const int axis : {0, 1}) {
    Sketch g;
    Value* x = g.apply(kAbs, g.input(kFloat32, axis == 0 ? Shape{g.m, g.n} : Shape{g.n, g.m}));
    g.output(x);
    g.output(g.reduce(ReduceKind::kMean, x, {axis}));
    g.output(g.apply(kSqrt, g.reduce(ReduceKind::kVariance, x, {axis})));
    g.check({{3, 17001}});
  }
}

CONFORMANCE_TEST(Reductions, RowOpsWithProducersAndConsumers) {
  for (const Op& op :
       {Op(Normalize{1e-5F}), Op(Normalize{1e-5F, false}), Op(Softmax{}), Op(Softmax{true})}) {
    Sketch g;
    Value* sum = g.add(g.input(kFloat32, {g.n, g.m}), g.input(kFloat32, {g.n, g.m}));
    g.output(sum);
    g.output(g.mul(g.emit(op, {sum}), g.input(kFloat32, {g.m})));
    g.output(g.emit(op, {g.input(kFloat16, {g.n, 96})}));
    g.check({{3, 1}, {9, 33}, {5, 768}, {1, 2501}});
  }
}

// Rows start at every offset from a pack. On a GPU the short ones go through shared memory.
CONFORMANCE_TEST(Reductions, OfRowsThatFillATile) {
  for (const auto& [type, width] :
       {std::pair(kFloat16, 96), {kBFloat16, 768}, {kFloat16, 1280}, {kFloat32, 1536}}) {
    Sketch g;
    Value* x = g.input(type, {g.n, g.m, width});
    g.output(
        g.add(g.mul(g.emit(Normalize{1e-5}, {x}), g.input(type, {width})), g.input(type, {width})));
    g.check({{1, 1}, {7, 5}});
  }
}

CONFORMANCE_TEST(Reductions, OfRaggedRows) {
  for (const ElementType type : {kFloat64, kFloat32, kFloat16, kInt8}) {
    Sketch g;
    Value* sum = g.add(g.input(type, {g.n, g.m}), g.input(type, {g.m}));
    g.output(g.sub(sum, g.reduce(ReduceKind::kMax, sum, {1})));
    g.output(g.reduce(ReduceKind::kMin, g.slice(g.input(type, {g.n, g.m}), 1, 1, g.m - 1), {1}));
    for (const int length : {77, 531}) {
      Value* shifted = g.slice(g.input(type, {g.n, length + 3}), 1, 2, length);
      Value* mixed = g.add(shifted, g.input(type, {g.n, length}));
      g.output(g.sub(mixed, g.reduce(ReduceKind::kMax, mixed, {1})));
    }
    g.check({{131, 2}, {17, 7}, {17, 29}, {35, 129}, {35, 255}, {17, 257}, {17, 1031}});
  }
}

// On a GPU these take several blocks, and teams of every size.
CONFORMANCE_TEST(Reductions, RowOpsOnShortRows) {
  for (const ElementType type : {kFloat32, kFloat16}) {
    Sketch open;
    open.output(open.emit(Softmax{}, {open.input(type, {open.n, open.m})}));
    open.check(
        {{130, 1}, {130, 3}, {150, 31}, {70, 33}, {37, 66}, {37, 100}, {19, 255}, {19, 511}});
    Sketch fixed;
    for (const int length : {3, 65}) {
      Value* x = fixed.input(type, {fixed.n, length});
      fixed.output(fixed.mul(fixed.emit(Softmax{}, {x}), fixed.input(type, {length})));
    }
    fixed.check({{130, 0}});
  }
}

// On an H100 a thread takes two of these, one after the other.
CONFORMANCE_TEST(Reductions, OfManyTinyRows) {
  Sketch g;
  Value* x = g.input(kFloat32, {g.n, 2});
  Value* largest = g.reduce(ReduceKind::kMax, x, {1});
  g.output(largest);
  g.output(g.sub(x, largest));
  g.check({{135301, 0}});
}

// On an H100 these take a block, a cluster, and a cluster that reads some of the row again. The
// last of the open sizes has rows enough for some to be prefetched.
CONFORMANCE_TEST(Reductions, RowOpsOnLongRows) {
  Sketch open;
  open.output(open.emit(Softmax{}, {open.input(kFloat32, {open.n, open.m})}));
  open.check({{2, 8196}, {2, 300001}, {36, 33001}});
  for (const int length : {8196, 16388, 50257}) {
    Sketch g;
    g.output(g.emit(Normalize{1e-5F}, {g.input(kFloat32, {g.n, length})}));
    g.check({{2, 0}});
  }
}

CONFORMANCE_TEST(Reductions, OfValuesWhoseMeanDwarfsTheirSpread) {
  std::vector<double> values = reals_of(random_tensor(kFloat32, {4, 1000}, 1));
  for (double& value : values) value += 1e5;
  Sketch g;
  Value* x = g.input(kFloat32, {4, 1000});
  g.output(g.emit(Normalize{1e-5F}, {x}));
  g.output(g.reduce(ReduceKind::kVariance, x, {0, 1}));
  g.check_on({{.values = {{"x0", tensor_of_reals(kFloat32, {4, 1000}, values)}}}});
}

// A GPU finds both in one total. The variance is NaN, but the mean is the infinity.
CONFORMANCE_TEST(Reductions, MeanAndVarianceOfInfinities) {
  constexpr double kHigh = std::numeric_limits<double>::infinity();
  constexpr std::array<std::array<double, 3>, 6> kFirstMiddleAndLast = {{{kHigh, 1, 1},
                                                                         {1, -kHigh, 1},
                                                                         {1, 1, kHigh},
                                                                         {kHigh, kHigh, 1},
                                                                         {kHigh, 1, -kHigh},
                                                                         {1, NAN, kHigh}}};
  constexpr std::int64_t kLines = kFirstMiddleAndLast.size() + 2;
  for (const ElementType type : {kFloat32, kFloat64}) {
    for (const int axis : {0, 1}) {
      Sketch g;
      g.allow_nan = true;
      Value* x = g.input(type, axis == 0 ? Shape{g.m, g.n} : Shape{g.n, g.m});
      g.output(g.reduce(ReduceKind::kMean, x, {axis}));
      g.output(g.reduce(ReduceKind::kVariance, x, {axis}));
      std::vector<InputSpec> specs;
      for (const std::int64_t length : {3, 200, 17001}) {
        const Tensor values =
            random_tensor(type, axis == 0 ? Extents{length, kLines} : Extents{kLines, length}, 1);
        for (std::int64_t line = 0; line < std::ssize(kFirstMiddleAndLast); ++line) {
          for (const int place : {0, 1, 2}) {
            const std::int64_t at = (length - 1) * place / 2;
            set_real(values, axis == 0 ? at * kLines + line : line * length + at,
                     kFirstMiddleAndLast[line][place]);
          }
        }
        specs.push_back({.values = {{"x0", values}}});
      }
      g.check_on(specs);
    }
  }
}

// Its data is computed, and is also read in order, so the two must not share a kernel.
CONFORMANCE_TEST(Loops, GatherInRangeJoinsItsIndicesAndUsers) {
  for (const int axis : {0, 1}) {
    for (const bool reduces : {false, true}) {
      Sketch g;
      Value* data = g.cast(g.apply(kAbs, g.input(kFloat16, {g.n, g.m})), kFloat32);
      const Dim extent = data->shape()[axis];
      Value* wanted = g.apply(kRelu, g.input(kInt64, axis == 0 ? Shape{g.n, 1} : Shape{g.n, g.m}));
      Value* picked = g.emit(Gather{axis, /*is_in_range=*/true},
                             {data, g.pointwise(kMin, {wanted, g.size(extent - 1)})});
      Value* y = g.concat({g.mul(picked, data), data}, 0);
      g.output(reduces ? g.reduce(ReduceKind::kSum, y, {axis}) : y);
      g.check({{1, 1}, {37, 5}, {24, 1024}});

      const Graph fused = g.optimized(Target::h100());
      EXPECT_TRUE(std::ranges::none_of(fused.nodes(), &Node::as<Gather>));
    }
  }
}

// Only an assumption of the graph says that 4 divides n.
CONFORMANCE_TEST(Loops, GiveAReshapeWhoseCountIsOnlyAssumed) {
  for (const bool reduces : {false, true}) {
    Sketch g;
    Value* x = g.apply(PointwiseKind::kExp, g.input(ElementType::kFloat32, {g.n, g.m}));
    Value* groups = g.reshape(x, {floor_div(g.n, 4), 4, g.m});
    g.output(groups);
    g.output(reduces ? g.emit(Softmax{}, {groups}) : g.apply(PointwiseKind::kTanh, groups));
    g.check({{4, 3}, {44, 8}});

    const Graph fused = g.optimized(Target::h100());
    ASSERT_NE(fused.outputs()[1]->defined_by<Fusion>(), nullptr);
    EXPECT_EQ(fused.outputs()[0]->producer(), fused.outputs()[1]->producer());
  }
}

}  // namespace
}  // namespace fuseline
