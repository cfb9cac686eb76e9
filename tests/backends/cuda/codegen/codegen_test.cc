// What can be told of generated kernels without running them, and sizes that only a GPU can try.
#include <gmock/gmock.h>

#include "backends/cuda/backend.h"
#include "backends/cuda/plan/program.h"
#include "fuseline/graph_builder.h"
#include "graph/host_tensor.h"
#include "runtime/engine.h"
#include "serialization/import/import.h"
#include "tests/backends/cuda/plans.h"
#include "tests/support/sketch.h"

namespace fuseline::cuda {
namespace {

using enum ElementType;
using enum PointwiseKind;

class Codegen : public testing::Test {
 protected:
  // Fuses and lowers the sketch.
  const Program& program(const Target& target = Target::h100(),
                         Precision precision = Precision::kFast) {
    graph_ = g.optimized(target);
    return program_.emplace(
        graph_, LoweringContext{{.target = target, .precision = precision}, constants_});
  }

  Sketch g;

 private:
  Graph graph_;
  std::vector<Tensor> constants_;
  std::optional<Program> program_;
};

TEST_F(Codegen, CompilesCleanlyForEachCard) {
  g.output(
      g.mul(g.emit(Normalize{1e-5F}, {g.input(kFloat16, {g.n, 1024})}), g.input(kFloat16, {1024})));
  g.output(g.apply(kSigmoid, g.transpose(g.input(kFloat32, {64, 128}), {1, 0})));
  g.output(g.emit(Softmax{}, {g.input(kFloat32, {g.n, 50257})}));
  g.output(g.emit(Softmax{}, {g.input(kFloat16, {g.n, g.m})}));
  g.output(g.emit(Normalize{1e-5F}, {g.input(kFloat16, {g.n, 77})}));
  Value* samples = g.input(kFloat32, {g.n, 64});
  g.output(g.reduce(ReduceKind::kMean, samples, {0}));
  g.output(g.reduce(ReduceKind::kVariance, samples, {0}));
  Value* records = g.input(kUInt8, {g.m, 3});
  g.output(g.concat(
      {g.slice(records, 1, 2, 1), g.slice(records, 1, 0, 1), g.slice(records, 1, 1, 1)}, 1));
  for (const Target& target : {Target::h100(), Target::a100()}) {
    expect_no_spills(g.optimized(target), target);
  }
}

TEST_F(Codegen, CrowdedReductionsSpillOnNoArchitecture) {
  Value* alternate = g.slice(g.input(kFloat32, {g.n, 2 * g.m}), 1, 0, g.m, 2);
  Value* larger = g.pointwise(kMax, {alternate, g.input(kFloat32, {g.n, g.m})});
  larger = g.pointwise(kMax, {larger, alternate});
  g.output(larger);
  g.output(g.reduce(ReduceKind::kMax, larger, {1}));
  Value* logarithms = g.apply(kLog, g.apply(kExp, g.input(kFloat64, {g.m, g.n, 6})));
  g.output(g.reduce(ReduceKind::kSum, logarithms, {0}));
  for (const Target& target : each_architecture()) {
    expect_no_spills(g.optimized(target), target, "reduction");
  }
}

// Its addresses and its tile do not fit in 64 registers without a relief.
Value* masked_softmax(Sketch& g) {
  Value* scaled = g.mul(g.input(kFloat32, {g.n, 2, g.n, g.m}), g.input(kFloat32, {g.n, 1, g.n, 1}));
  return g.emit(Softmax{}, {g.add(scaled, g.input(kFloat32, {g.n, 1, 1, g.m}))});
}

TEST_F(Codegen, AMaskedSoftmaxOfRaggedRowsSpillsOnNoArchitecture) {
  g.output(masked_softmax(g));
  for (const Target& target : each_architecture()) {
    const Plan plan = program(target).plan({{"n", 3}, {"m", 1021}});
    expect_no_spills(*std::get<KernelLaunch>(plan.steps.at(0).action).kernel, target);
  }
}

// The largest cluster has a tile of 2^18 values.
TEST_F(Codegen, AMaskedSoftmaxConformsInOneTileAndInSeveralOnGpu) {
  REQUIRE_GPU();
  g.output(masked_softmax(g));
  g.check({{3, 1021},
           {3, 1024},
           {3, 1027},
           {2, 16385},
           {2, (1 << 18) + 3},
           {1, (1 << 18) + 4},
           {2, 300001}});
}

TEST_F(Codegen, AStrictSoftmaxOfShortRowsDoesNotSpill) {
  Value* x = g.input(kBFloat16, {g.n, 2, g.n, g.m});
  for (int i = 0; i < 2; ++i) x = g.add(x, g.input(kBFloat16, {g.n, 1, 1, g.m}));
  g.output(g.emit(Softmax{}, {x}));
  const Plan plan = program(Target::h100(), Precision::kStrict).plan({{"n", 3}, {"m", 77}});
  expect_no_spills(*std::get<KernelLaunch>(plan.steps.at(0).action).kernel, Target::h100());
}

TEST_F(Codegen, GatheredTapsSpillOnNoArchitecture) {
  GraphBuilder builder;
  const auto x = builder.input("x", kFloat32, {"n", 3, "h", "w"});
  const auto grid = builder.input("grid", kFloat32, {"n", "h", "w", 2});
  builder.output("warped", builder.node("GridSample", {x, grid}));
  builder.output("places",
                 builder.node_with_outputs(2, "MaxPool", {x}, {{"kernel_shape", {3, 3}}})[1]);
  for (const Target& target : each_architecture()) {
    Graph graph = import_graph(value_or_throw(builder.build()));
    optimize(graph, {.target = target});
    expect_no_spills(graph, target, "reduction");
  }
}

TEST_F(Codegen, ALoopOfManyOperandsDoesNotSpill) {
  Values parts;
  for (int i = 0; i < 32; ++i) parts.push_back(g.input(kFloat32, {4 * g.n}));
  g.output(g.concat(parts, 0));
  expect_no_spills(g.optimized(Target::h100()), Target::h100());
}

TEST_F(Codegen, AFastGeluIsAccurateRelativeToEachResultOnGpu) {
  REQUIRE_GPU();
  std::vector<double> values = {1e-30, -1e-30, 1e30, -1e30};
  for (int i = -6 * 256; i < 12 * 256; ++i) values.push_back(i / 256.0);
  g.output(g.apply(kGelu, g.input(kFloat32, {g.n})));
  Engine engine(source_of(g.graph()), engine_options({}, find_target(Device::kCuda)));
  const Tensor x = tensor_of_reals(kFloat32, {std::ssize(values)}, values);
  const std::vector<double> y = reals_of(copy_of(engine.run({{"x0", x}}).at("y0"), Device::kCpu));
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double exact = values[i] * std::erfc(-values[i] / std::sqrt(2.0)) / 2;
    ASSERT_NEAR(y[i], exact, 2e-5 * std::abs(exact)) << values[i];
  }
}

TEST_F(Codegen, IsSharedByNodesOfOtherSizes) {
  for (const int size : {8, 20, 4096}) {
    g.output(g.add(g.input(kFloat32, {size + 1, size}), g.input(kFloat32, {size})));
  }
  EXPECT_EQ(program().kernels().size(), 1);
}

TEST_F(Codegen, TakesPacksOnlyWhereSizesAllow) {
  g.output(g.add(g.input(kFloat32, {g.n, g.m}), g.input(kFloat32, {g.m})));
  const Program& lowered = program();
  const auto takes_packs = [&](int columns) {
    const Plan plan = lowered.plan({{"n", 4}, {"m", columns}});
    return std::get<KernelLaunch>(plan.steps.at(0).action).kernel->source.find("kLanes = 4") !=
           std::string::npos;
  };
  EXPECT_TRUE(takes_packs(12));
  EXPECT_FALSE(takes_packs(14));
}

TEST_F(Codegen, MovesRowsOfAnyLengthInPacks) {
  g.output(g.emit(Softmax{}, {g.input(kFloat16, {g.n, g.m})}));
  const Program& lowered = program();
  const auto source = [&](int length) {
    const Plan plan = lowered.plan({{"n", 4}, {"m", length}});
    return std::get<KernelLaunch>(plan.steps.at(0).action).kernel->source;
  };
  using testing::AllOf;
  using testing::HasSubstr;
  EXPECT_THAT(source(64), AllOf(HasSubstr("kLanes = 8"), HasSubstr("kRagged = false")));
  EXPECT_THAT(source(77), HasSubstr("reduce_short_rows"));
  EXPECT_THAT(source(1001), AllOf(HasSubstr("kLanes = 8"), HasSubstr("kRagged = true")));
}

TEST_F(Codegen, ReducesASquareMaskInOneLaunch) {
  for (const int axis : {1, 2}) {
    Value* mask = g.cast(g.input(kInt64, {1, g.n, g.n, 1}), kFloat32);
    Value* largest = g.reduce(ReduceKind::kMax, g.apply(kAbs, mask), {axis});
    g.output(g.apply(kLog, largest));
    g.output(g.apply(kSqrt, largest));
  }
  const Program& lowered = program();
  for (const int n : {1, 100, 1023, 2048, 5001}) {
    EXPECT_EQ(lowered.plan({{"n", n}}).steps.size(), 2);
  }
}

TEST_F(Codegen, GivesALongRowToAClusterWhereThereAreAny) {
  g.output(g.emit(Softmax{}, {g.input(kFloat32, {g.n, g.m})}));
  const auto cluster = [&](const Target& target, int length) {
    const Plan plan = program(target).plan({{"n", 3}, {"m", length}});
    return std::get<KernelLaunch>(plan.steps.at(0).action).cluster;
  };
  EXPECT_EQ(cluster(Target::h100(), 4096), 1);
  EXPECT_EQ(cluster(Target::h100(), 1 << 20), 16);
  EXPECT_EQ(cluster(Target::a100(), 1 << 20), 1);
}

TEST_F(Codegen, OverwritesOnlyWhatItHasReadInPlace) {
  Value* x = g.input(kFloat32, {g.n, g.n});
  Value* y = g.input(kFloat32, {g.n, g.n});
  g.output(g.add(x, g.transpose(y, {1, 0})));
  const Program& lowered = program();
  const Plan plan = lowered.plan({{"n", 5}});
  EXPECT_TRUE(lowered.may_share_buffer(plan, {{"n", 5}}, 0, 0));
  EXPECT_FALSE(lowered.may_share_buffer(plan, {{"n", 5}}, 1, 0));
}

TEST_F(Codegen, IndexesPast32BitsOnGpu) {
  REQUIRE_GPU();
  const std::int64_t side = as_time_allows(66000, 660);
  const Tensor row = random_tensor(kUInt8, {1, side}, 1);
  const Tensor column = random_tensor(kUInt8, {side, 1}, 2);
  Value* both = g.pointwise(kXor, {g.input(kUInt8, {1, g.n}), g.input(kUInt8, {g.n, 1})});
  g.output(g.reduce(ReduceKind::kSum, g.cast(g.transpose(both, {1, 0}), kInt32), {0}));
  Engine engine(source_of(g.graph()), {.backend = {.passes = {.target = value_or_throw(probe())}}});
  const Tensor sums = engine.run({{"x0", row}, {"x1", column}}).at("y0");

  const std::int64_t ones = std::ranges::count(row.values<std::uint8_t>(), 1);
  for (std::int64_t i = 0; i < side; ++i) {
    ASSERT_EQ(integer_at(sums, i), integer_at(column, i) == 0 ? ones : side - ones) << i;
  }
}

}  // namespace
}  // namespace fuseline::cuda
