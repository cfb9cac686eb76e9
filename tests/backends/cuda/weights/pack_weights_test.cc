#include "backends/cuda/backend.h"
#include "backends/cuda/driver/compiler.h"
#include "backends/device.h"
#include "tests/backends/cuda/plans.h"
#include "tests/support/conformance.h"
#include "tests/support/live_weights.h"
#include "tests/support/pair_blocks.h"
#include "tests/support/recurrent_models.h"
#include "tests/support/sketch.h"

namespace fuseline {
namespace {

const PassOptions kForH100 = {.target = Target::h100()};

std::shared_ptr<Graph> fused_live(const Graph& graph) {
  auto live = std::make_shared<Graph>(LiveGraph(graph).graph);
  optimize(*live, kForH100);
  return live;
}

std::vector<std::string> launches_of(const std::shared_ptr<Graph>& graph, const Sizes& sizes) {
  std::vector<std::string> launches;
  const auto executable = cuda::make_executable(graph, {.passes = kForH100});
  for (const PlanSummary::Step& step : executable->describe(sizes).steps) {
    if (step.is_launch) launches.push_back(step.action);
  }
  return launches;
}

std::shared_ptr<const cuda::Kernel> packing_kernel(const Graph& graph) {
  return cuda::kernels_of(*fused_live(graph), kForH100).front();
}

Graph transition_stack(int blocks) {
  PairBlocks pairs({.mask = std::nullopt});
  Value* x = pairs.x();
  for (int block = 0; block < blocks; ++block) x = pairs.transition(x, PointwiseKind::kSilu, 64);
  return pairs.finish(x);
}

TEST(PackWeights, OneLaunchServesAllOfAGraph) {
  using Launches = std::vector<std::string>;
  const Graph block = triangle_graph({.type = ElementType::kBFloat16, .gate_last = true});
  EXPECT_EQ(launches_of(fused_live(block), {{"batch", 1}, {"n", 64}}),
            (Launches{"pack_weights", "fused_projection", "cublasLtMatmul", "fused_projection"}));
  EXPECT_EQ(launches_of(fused_live(import_graph(StackModel{.layers = 6}.build())),
                        {{"batch", 1}, {"steps", 1}}),
            (Launches{"pack_weights", "recurrent_wavefront"}));
}

TEST(PackWeights, AlsoDoesTheFillThatFollows) {
  const auto live = fused_live(import_graph(StackModel{.layers = 2}.build()));
  const auto executable = cuda::make_executable(live, {.passes = kForH100});
  EXPECT_EQ(executable->describe({{"batch", 1}, {"steps", 9}}).steps.size(), 2);
}

CONFORMANCE_TEST(PackWeights, AlsoComputesTheScalesOfEveryBatchNorm) {
  Sketch sketch;
  std::uint64_t seed = 0;
  const auto channels = [&] {
    return sketch.constant(random_tensor(ElementType::kFloat32, {1, 24}, ++seed, 0.5));
  };
  Value* x = sketch.input(ElementType::kFloat32, {sketch.n, 24});
  Graph& graph = sketch.graph();
  for (int layer = 0; layer < 3; ++layer) {
    x = sketch.project(
        x, sketch.constant(random_tensor(ElementType::kFloat32, {24, 24}, ++seed, 0.2)));
    // Not through the builder, which would fold the constants.
    Value* variance = graph.add(Pointwise{PointwiseKind::kExp}, {channels()})->result();
    Value* scale = sketch.div(channels(), sketch.apply(PointwiseKind::kSqrt, variance));
    x = sketch.mul(sketch.sub(x, channels()), scale);
  }
  sketch.output(x);
  graph.tidy();
  const std::vector<std::string> launches = launches_of(fused_live(graph), {{"n", 5}});
  EXPECT_EQ(launches.size(), 1 + 3 * 2) << testing::PrintToString(launches);
  expect_conforms_live(graph, {{.sizes = {{"n", 5}}}});
}

TEST(PackWeights, RepeatedBlocksShareTheirCode) {
  EXPECT_LT(packing_kernel(transition_stack(8))->source.size(),
            packing_kernel(transition_stack(1))->source.size() + 32);
}

TEST(PackWeights, Compiles) {
  for (const Graph& graph :
       {triangle_graph({.biases = true}), import_graph(StackModel().build())}) {
    const auto kernel = packing_kernel(graph);
    ASSERT_EQ(kernel->entry, "pack_weights");
    const cuda::CompiledKernel compiled = cuda::compile(*kernel, kForH100.target);
    EXPECT_EQ(compiled.spilled_bytes(), 0) << compiled.log;
    EXPECT_EQ(compiled.log.find("warning"), std::string::npos) << compiled.log;
  }
}

}  // namespace
}  // namespace fuseline
