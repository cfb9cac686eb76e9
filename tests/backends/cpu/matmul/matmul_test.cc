#include <cmath>
#include <map>
#include <numeric>

#include "backends/cpu/matmul/packed_weights.h"
#include "ops/contract.h"
#include "ops/fused/planes.h"
#include "passes/projection/body.h"
#include "tests/backends/cpu/support.h"

namespace fuseline::cpu {
namespace {

using enum ElementType;

TEST(CpuContract, EveryLayout) {
  const std::map<char, std::int64_t> sizes = {{'b', 3}, {'c', 2}, {'i', 17}, {'j', 21},
                                              {'k', 9}, {'l', 4}, {'o', 1}};
  const auto extents_of = [&](const std::string& letters) {
    Extents extents;
    for (const char letter : letters) extents.push_back(sizes.at(letter));
    return extents;
  };
  const std::vector<Contract> ops = {{"ik", "kj", "ij"},
                                     {"ki", "jk", "ji"},
                                     {"ik", "jk", "ij"},
                                     {"bik", "bjk", "bij"},
                                     {"ikb", "jkb", "ijb"},
                                     {"ibk", "kbj", "ibj"},
                                     {"cikl", "lkj", "cij"},
                                     {"ikc", "kj", "cji"},
                                     {"k", "k", ""},
                                     {"i", "j", "ij"},
                                     {"bk", "bk", "b"},
                                     {"iko", "kj", "joi"},
                                     {"bki", "bkj", "bji", {}, 0.5},
                                     {"kb", "bkj", "jb"},
                                     {"ik", "k", "i", {}, 0.5},
                                     {"k", "kj", "j", kFloat16, 1, 3}};
  TestGraph graph;
  for (const Contract& op : ops) {
    Value* lhs = graph.input(shape_of(extents_of(op.lhs)));
    graph.output({graph.emit(op, {lhs, graph.input(shape_of(extents_of(op.rhs)))}),
                  graph.emit(op, {lhs, graph.weight(extents_of(op.rhs))})});
  }
  graph.output(
      {graph.project(graph.input({5, 40}, kBFloat16), graph.weight({40, 7}, 1, kBFloat16))});
  expect_kernels_conform(graph.graph());
}

TEST(CpuContract, LargeEnoughForThreads) {
  TestGraph graph;
  graph.output({graph.project(graph.input({13, 1100}), graph.weight({1100, 203})),
                graph.project(graph.input({150, 130}), graph.weight({130, 140})),
                graph.emit(Contract{"bik", "bjk", "bij"},
                           {graph.input({12, 60, 70}), graph.input({12, 50, 70})})});
  // Too deep for the panel kernel, in each of oneDNN's layouts.
  Value* deep = graph.input({3, 9, 600});
  Value* turned = graph.input({3, 600, 11});
  graph.output({graph.emit(Contract{"bik", "bkj", "bij", {}, 0.5}, {deep, turned}),
                graph.emit(Contract{"bik", "bjk", "bji"}, {deep, graph.input({3, 5, 600})}),
                graph.emit(Contract{"bki", "bjk", "bij"}, {turned, deep})});
  expect_kernels_conform(graph.graph());
}

TEST(CpuContract, ThreadsTakeTilesAndRunsOfLongSums) {
  TestGraph graph;
  graph.output(
      {graph.emit(Contract{"ki", "jk", "ji"}, {graph.input({520, 37}), graph.input({170, 520})}),
       graph.emit(Contract{"ik", "kj", "ij", {}, 0.5},
                  {graph.input({50, 4099}), graph.input({4099, 19})}),
       graph.emit(Contract{"ki", "jk", "ji"},
                  {graph.input({90'001, 3}), graph.input({9, 90'001})})});
  expect_kernels_conform(graph.graph());
}

TEST(CpuContract, OperandsWhoseStridesCrowdTheCache) {
  TestGraph graph;
  Value* wide = graph.input({513, 512});
  Value* narrow = graph.input({513, 70});
  graph.output({graph.emit(Contract{"ki", "kj", "ij", {}, 0.5}, {wide, narrow}),
                graph.emit(Contract{"ki", "kj", "ji"}, {wide, narrow})});
  expect_kernels_conform(graph.graph());
}

TEST(CpuContract, WeightsInPlaceKeepALongSumAccurate) {
  constexpr std::int64_t kDepth = 100'000;
  constexpr std::int64_t kSide = 65;  // Past one tile.
  std::vector<float> lhs(kSide * kDepth, 0.1F);
  std::vector<float> by_rows(kDepth * kSide);
  std::vector<float> by_columns(kDepth * kSide);
  std::vector<float> bias(kSide);
  for (std::int64_t i = 0; i < kSide; ++i) {
    lhs[i * kDepth + kDepth - 1] += static_cast<float>(10 * i);
    bias[i] = static_cast<float>(100 * i);
    for (std::int64_t k = 0; k < kDepth; ++k) {
      by_rows[k * kSide + i] = by_columns[i * kDepth + k] = i % 3 == 0 ? 2 : 1;
    }
  }
  for (const View& view : {View{by_rows.data(), kSide}, View{by_columns.data(), 1, kDepth}}) {
    std::vector<float> result(kSide * kSide);
    WeightMatrix::in_place(kFloat32, view, kDepth, kSide)
        .multiply({lhs.data(), kDepth}, kSide, {bias.data(), 0}, {result.data(), kSide});
    for (std::int64_t i = 0; i < kSide * kSide; ++i) {
      const std::int64_t row_sum = kDepth / 10 + 10 * (i / kSide);
      const double expected = bias[i % kSide] + by_rows[i % kSide] * row_sum;
      ASSERT_NEAR(result[i], expected, 1e-4 * expected) << i;
    }
  }
}

TEST(CpuContract, ThreadsPackEachWeightIntoItsPlace) {
  constexpr std::int64_t kDepth = 301;
  constexpr std::int64_t kColumns = 2507;
  std::vector<float> identity(kDepth * kDepth);
  for (std::int64_t i = 0; i < kDepth; ++i) identity[i * kDepth + i] = 1;
  std::vector<float> weights(kDepth * kColumns);
  std::iota(weights.begin(), weights.end(), 0);
  for (const View& view : {View{weights.data(), kColumns}, View{weights.data(), 1, kDepth}}) {
    std::vector<float> panels(panel_floats(kDepth, kColumns), std::nanf(""));
    std::vector<float> result(weights.size());
    WeightMatrix::in_place(kFloat32, view, kDepth, kColumns)
        .packed_in(panels.data(), 3)
        .multiply({identity.data(), kDepth}, kDepth, {}, {result.data(), kColumns});
    for (std::int64_t i = 0; i < std::ssize(result); ++i) {
      ASSERT_EQ(result[i], i / kColumns * view.row_stride + i % kColumns * view.column_stride) << i;
    }
  }
}

// Two gated projections of a normalised input, as planes; and a plain one beside them.
Graph gated_projections(const Shape& rows, std::int64_t depth, std::int64_t width,
                        ElementType type) {
  TestGraph graph;
  const auto with_channels = [&](std::int64_t channels) {
    Shape shape = rows;
    shape.emplace_back(channels);
    return shape;
  };
  Value* z = graph.emit(Normalize{1e-5F}, {graph.input(with_channels(depth), type)});
  z = graph.add(graph.mul(z, graph.weight({depth}, 1, type)), graph.weight({depth}, 1, type));
  Value* mask = graph.cast(graph.input(with_channels(1), kInt64), type);
  const auto linear = [&] {
    Value* matmul = graph.project(z, graph.weight({depth, width}, 1 / std::sqrt(depth), type));
    return graph.add(matmul, graph.weight({width}, 1, type));
  };
  for (int i = 0; i < 2; ++i) {
    Value* gated = graph.mul(linear(), graph.pointwise(PointwiseKind::kSigmoid, {linear()}));
    graph.output({graph.emit(ToPlanes{}, {graph.mul(gated, mask)})});
  }
  graph.output({linear()});
  return graph.fused(kProjectionFusion);
}

TEST(CpuProjection, WritesPaddedPlanes) {
  expect_kernels_conform(gated_projections({2, 5, 5}, 7, 19, kFloat32));
  expect_kernels_conform(gated_projections({1, 1, 1}, 24, 1, kFloat32));
  expect_kernels_conform(gated_projections({1, 3, 17}, 16, 16, kBFloat16));
  expect_kernels_conform(gated_projections({1, 3, 112}, 40, 70, kFloat32));
}

TEST(CpuProjection, ThreadsShareTheColumnsOfAFewRows) {
  TestGraph graph;
  Value* hidden = graph.project(graph.input({3, 600}), graph.weight({600, 1100}, 0.04));
  hidden = graph.pointwise(PointwiseKind::kGelu, {hidden});
  graph.output({graph.project(hidden, graph.weight({1100, 70}))});
  expect_kernels_conform(graph.fused(kProjectionFusion));
}

TEST(CpuProjection, ReadsPlanesAndBroadcastRows) {
  for (const std::int64_t n : {1, 19, 32}) {
    TestGraph graph;
    const Shape shape = {2, n, n, 20};
    Value* residual = graph.input({2, n, n, 9});
    Value* t = graph.emit(FromPlanes{shape}, {graph.input(planes_shape(shape))});
    t = graph.mul(graph.emit(Normalize{1e-5F}, {t}), graph.input({2, 1, n, 20}));
    Value* gate = graph.project(graph.input({1, n, 1, 4}), graph.weight({4, 9}));
    graph.output(
        {graph.add(residual, graph.mul(graph.project(t, graph.weight({20, 9})), gate)), t});
    expect_kernels_conform(graph.fused(kProjectionFusion));
  }
}

}  // namespace
}  // namespace fuseline::cpu
