#include "graph/host_tensor.h"
#include "ops/fused/fusion.h"
#include "ops/window.h"
#include "tests/support/sketch.h"

namespace fuseline {
namespace {

using enum ElementType;
using enum PointwiseKind;

// What runs, in order: a fusion's kind, or an op's name.
std::string running_nodes(const Graph& graph) {
  std::string names;
  for (const Node* node : graph.nodes()) {
    if (is_free(*node)) continue;
    names += names.empty() ? "" : " ";
    names += node->as<Fusion>() != nullptr ? node->op().attributes() : node->op().name();
  }
  return names;
}

std::string running_on_h100(Sketch& sketch) {
  sketch.check({{3, 4}});
  return running_nodes(sketch.optimized(Target::h100()));
}

Value* random_constant(Sketch& g, Extents shape, ElementType type = kFloat32) {
  return g.constant(random_tensor(type, std::move(shape), g.graph().nodes().size()));
}

TEST(LoopFusion, JoinsViewsBroadcastsAndSeveralOutputs) {
  Sketch g;
  Value* x = g.apply(kExp, g.transpose(g.input(kFloat32, {g.n, 8}), {1, 0}));
  g.output(g.add(x, g.input(kFloat32, {8, 1})));
  g.output(g.reshape(g.cast(g.apply(kTanh, x), kFloat16), {g.n, 2, 4}));
  EXPECT_EQ(running_on_h100(g), "loop");
}

TEST(LoopFusion, MakesNoCycleThroughAnOpaqueNode) {
  Sketch g;
  Value* x = g.apply(kSin, g.apply(kExp, g.input(kFloat32, {g.n, g.m})));
  g.output(g.apply(kCos, g.add(x, g.project(x, g.input(kFloat32, {g.m, g.m})))));
  EXPECT_EQ(running_on_h100(g), "loop Contract loop");
}

TEST(LoopFusion, MakesTheOperandsOfOneFusionInOneLaunch) {
  Sketch g;
  const auto normalized = [&] {
    return g.emit(Normalize{1e-5}, {g.input(kFloat16, {g.n, g.m, 136})});
  };
  Value* sums = g.project(normalized(), random_constant(g, {136, 136}, kFloat16));
  g.output(g.mul(sums, normalized()));
  EXPECT_EQ(running_on_h100(g), "reduction matmul");
}

TEST(LoopFusion, DoesNotRepeatCostlyOpsUnderABroadcast) {
  Sketch g;
  Value* scale = g.apply(kErf, g.input(kFloat32, {1, g.m}));
  g.output(g.apply(kRelu, g.mul(g.input(kFloat32, {g.n, g.m}), scale)));
  EXPECT_EQ(running_on_h100(g), "Erf loop");
}

TEST(LoopFusion, BoundsTheRecomputationOfStencils) {
  Sketch g;
  Value* x = g.input(kFloat32, {64});
  for (int size = 63; size > 23; --size) x = g.add(g.slice(x, 0, 0, size), g.slice(x, 0, 1, size));
  g.output(x);
  const std::string nodes = running_on_h100(g);
  EXPECT_GT(std::ranges::count(nodes, ' '), 5) << nodes;
}

TEST(LoopFusion, JoinsRowReductionsWithProducersAndConsumers) {
  Sketch g;
  Value* sum = g.add(g.input(kFloat32, {g.n, g.m}), g.input(kFloat32, {g.n, g.m}));
  Value* centred = g.sub(sum, g.reduce(ReduceKind::kMax, sum, {1}));
  g.output(sum);
  g.output(g.mul(g.emit(Normalize{1e-5F}, {centred}), g.input(kFloat32, {g.m})));
  EXPECT_EQ(running_on_h100(g), "reduction");
  EXPECT_EQ(running_nodes(g.optimized({})), "reduction");
}

TEST(LoopFusion, SpreadsAReductionOverLeadingAxesInASecondKernel) {
  Sketch g;
  Value* x = g.input(kFloat32, {g.n, g.m});
  Value* deviation = g.apply(kSqrt, g.reduce(ReduceKind::kVariance, x, {0}));
  g.output(g.apply(kRelu, g.div(g.sub(x, g.reduce(ReduceKind::kMean, x, {0})), deviation)));
  EXPECT_EQ(running_on_h100(g), "reduction loop");
}

TEST(LoopFusion, PassesNarrowValuesBetweenKernels) {
  Sketch g;
  Value* x = g.cast(g.input(kFloat16, {g.n, g.m}), kFloat32);
  g.output(g.sub(x, g.reduce(ReduceKind::kMean, x, {0})));
  EXPECT_EQ(running_on_h100(g), "reduction loop");
  EXPECT_EQ(g.optimized(Target::h100()).nodes().front()->results().size(), 1);
}

TEST(LoopFusion, JoinsUnrelatedOutputsOfOneShape) {
  Sketch g;
  g.output(g.apply(kSin, g.input(kFloat32, {g.n})));
  g.output(g.apply(kCos, g.input(kFloat32, {g.n})));
  EXPECT_EQ(running_on_h100(g), "loop");
}

// BatchNorm in inference, after a bias.
Value* scale_and_shift(Sketch& g, Value* x, const Extents& channels) {
  const ElementType type = x->element();
  x = g.cast(g.add(x, random_constant(g, channels, type)), kFloat32);
  x = g.mul(random_constant(g, channels), g.sub(x, random_constant(g, channels)));
  return g.cast(g.add(x, random_constant(g, channels)), type);
}

int count_matmuls(const Graph& graph) {
  int count = 0;
  for (const Node* node : graph.nodes()) {
    count += is_pointwise(node->result(), kMul) ? 1 : 0;
    for (const Graph* region : node->op().regions()) count += count_matmuls(*region);
  }
  return count;
}

TEST(ChannelFolding, FoldsIntoConvolutionsAndRowProducts) {
  Sketch g;
  Value* x = g.input(kFloat32, {g.n, 4, 5});
  Value* plain = g.emit(Convolution{{{3}}, 2}, {x, random_constant(g, {6, 2, 3})});
  Value* transposed = g.emit(Convolution{{{3}}, 2, true}, {x, random_constant(g, {4, 3, 3})});
  Value* rows = g.project(g.input(kBFloat16, {g.n, 5}), random_constant(g, {5, 6}, kBFloat16));
  g.output(scale_and_shift(g, plain, {1, 6, 1}));
  g.output(scale_and_shift(g, transposed, {1, 6, 1}));
  g.output(scale_and_shift(g, rows, {1, 6}));
  g.check({{3, 0}});
  EXPECT_EQ(count_matmuls(g.optimized(Target::a100())), 0);
}

TEST(ChannelFolding, LeavesWhatIsNotPerChannelOrWouldOverflow) {
  Sketch g;
  Value* by_row = g.project(g.input(kFloat32, {6, 5}), random_constant(g, {5, 6}));
  g.output(scale_and_shift(g, by_row, {6, 1}));
  Value* weights = g.constant(tensor_of_reals(kFloat16, {1, 2}, std::vector{300.0, 1.0}));
  g.output(g.mul(g.project(g.input(kFloat16, {g.n, 1}), weights), g.scalar(kFloat16, 300)));
  EXPECT_EQ(count_matmuls(g.optimized(Target::a100())), 2);
}

}  // namespace
}  // namespace fuseline
