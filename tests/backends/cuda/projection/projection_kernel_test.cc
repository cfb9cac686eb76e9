#include "backends/cuda/backend.h"
#include "backends/cuda/driver/compiler.h"
#include "backends/device.h"
#include "runtime/engine.h"
#include "tests/backends/cuda/plans.h"
#include "tests/support/conformance.h"
#include "tests/support/pair_blocks.h"

namespace fuseline {
namespace {

enum class PairBlock : std::uint8_t { kUpdate, kTransition, kAttention };

struct KernelCase {
  const char* name;
  TriangleForm form;
  PairBlock block = PairBlock::kUpdate;
  int projections = 2;
  int projections_on_mma_sync = projections;  // That kernel takes narrower operands.

  [[nodiscard]] Graph graph() const {
    if (block == PairBlock::kTransition) return transition_graph(form, PointwiseKind::kSilu);
    return block == PairBlock::kAttention ? triangle_attention_graph(form) : triangle_graph(form);
  }
  friend void PrintTo(const KernelCase& self, std::ostream* out) { *out << self.name; }
};

class ProjectionKernel : public testing::TestWithParam<KernelCase> {};

// Returns the number of projections.
int expect_clean_projections(Graph graph, const Target& target,
                             Precision precision = Precision::kFast) {
  const PassOptions options = {.target = target, .precision = precision};
  optimize(graph, options);
  int compiled = 0;
  for (const auto& kernel : cuda::kernels_of(graph, options)) {
    if (kernel->entry != "fused_projection" && kernel->entry != "repair_sums") continue;
    const cuda::CompiledKernel result = cuda::compile(*kernel, target);
    EXPECT_EQ(result.spilled_bytes(), 0) << "sm_" << target.compute_capability << "\n"
                                         << kernel->source;
    EXPECT_EQ(result.log.find("Performance Loss"), std::string::npos) << result.log;
    EXPECT_EQ(result.log.find("warning"), std::string::npos) << result.log;
    compiled += kernel->entry == "fused_projection" ? 1 : 0;
  }
  return compiled;
}

TEST_P(ProjectionKernel, CompilesWithoutSpillsOrSerializedProducts) {
  EXPECT_EQ(expect_clean_projections(GetParam().graph(), Target::h100()), GetParam().projections);
}

TEST_P(ProjectionKernel, CompilesWithoutSpillsForTheSmallestSharedMemory) {
  EXPECT_EQ(expect_clean_projections(GetParam().graph(), Target::a10()),
            GetParam().projections_on_mma_sync);
}

TEST(ProjectionKernels, CompileWithoutSpillsForEachArchitecture) {
  constexpr ElementType kType = ElementType::kBFloat16;
  PairBlocks blocks({.type = kType, .width = 128, .hidden = 128, .mask = kType, .gate_last = true});
  const Graph graph =
      blocks.finish(blocks.transition(blocks.triangle(blocks.x()), PointwiseKind::kSilu, 512));
  for (const auto& [capability, kibibytes] :
       {std::pair(80, 163), {89, 99}, {100, 227}, {120, 99}}) {
    EXPECT_EQ(
        expect_clean_projections(graph.clone(), Target::gpu("", capability, 64, kibibytes << 10)),
        3)
        << capability;
  }
}

// A norm that a second input gates, as a diffusion model conditions its layers.
Graph gated_norm_graph() {
  PairBlocks blocks({.width = 128, .mask = std::nullopt});
  Builder& builder = blocks.builder();
  Value* logits = builder.graph().add_input("logits", blocks.x()->type());
  Value* gate = builder.pointwise(PointwiseKind::kSigmoid, {logits});
  return blocks.finish(blocks.linear(builder.mul(blocks.layer_norm(blocks.x()), gate), 768));
}

// By the estimate, both of its rows can be held.
Graph two_norms_graph() {
  PairBlocks blocks({.width = 320, .mask = std::nullopt, .biases = true});
  Builder& builder = blocks.builder();
  Type type = blocks.x()->type();
  type.shape.back() = 256;
  Value* logits = blocks.linear(blocks.layer_norm(builder.graph().add_input("other", type)), 96);
  return blocks.finish(builder.mul(blocks.linear(blocks.layer_norm(blocks.x()), 96),
                                   builder.pointwise(PointwiseKind::kSigmoid, {logits})));
}

// Graphs with the card on which they are short of registers. Together they need each relief.
std::vector<std::pair<Graph, Target>> crowded_projections() {
  std::vector<std::pair<Graph, Target>> all;
  all.emplace_back(gated_norm_graph(), Target::a100());
  all.emplace_back(two_norms_graph(), Target::h100());
  all.emplace_back(
      transition_graph({.width = 160, .hidden = 64, .mask = std::nullopt}, PointwiseKind::kSilu),
      Target::h100());
  all.emplace_back(
      triangle_graph({.width = 128, .hidden = 256, .mask = std::nullopt, .biases = true}),
      Target::h100());
  all.emplace_back(
      transition_graph(
          {.type = ElementType::kBFloat16, .width = 192, .hidden = 512, .mask = std::nullopt},
          PointwiseKind::kSilu),
      Target::a10());
  return all;
}

TEST(ProjectionKernels, CrowdedOnesDoNotSpill) {
  for (auto& [graph, target] : crowded_projections()) {
    EXPECT_GT(expect_clean_projections(std::move(graph), target), 0);
  }
}

// An exact sigmoid calls a division, which needs registers of its own.
TEST(ProjectionKernels, StrictOnesDoNotSpill) {
  constexpr ElementType kType = ElementType::kBFloat16;
  Graph graph = triangle_graph({.type = kType,
                                .width = 128,
                                .hidden = 128,
                                .mask = kType,
                                .biases = true,
                                .gate_last = true});
  EXPECT_EQ(expect_clean_projections(std::move(graph), Target::h100(), Precision::kStrict), 2);
}

TEST(ProjectionKernels, CrowdedOnesConformOnGpu) {
  REQUIRE_GPU();
  for (const auto& [graph, target] : crowded_projections()) {
    expect_conforms(graph, {{.sizes = {{"batch", 2}, {"n", 19}}}});
  }
}

TEST(ProjectionKernels, AreCompiledToPtxForACardThatNvrtcDoesNotKnow) {
  const PassOptions options = {.target = Target::gpu("", 990, 64, 99 << 10)};
  Graph graph = transition_graph({.mask = std::nullopt}, PointwiseKind::kRelu);
  optimize(graph, options);
  const std::string ptx =
      cuda::compile(*cuda::kernels_of(graph, options).back(), options.target).cubin;
  EXPECT_NE(ptx.find(".entry fused_projection"), std::string::npos);
}

// The kernel's tiles have 64 rows, and it would wait for ever for planes in smaller boxes.
TEST_P(ProjectionKernel, LaunchesABlockForEachTileOfASmallProblem) {
  const BackendOptions options = {.passes = {.target = Target::h100()}};
  const auto graph = std::make_shared<Graph>(GetParam().graph());
  optimize(*graph, options.passes);
  const PlanSummary plan =
      cuda::make_executable(graph, options)->describe({{"batch", 1}, {"n", 32}});
  EXPECT_EQ(std::ranges::count_if(plan.steps,
                                  [](const PlanSummary::Step& step) {
                                    return step.action == "fused_projection" &&
                                           step.detail.starts_with("grid=16x");
                                  }),
            GetParam().projections);
}

TEST(ProjectionKernels, PrefetchOnlyRowsThatL2CanKeep) {
  const PassOptions options = {.target = Target::h100()};
  for (const auto& [width, prefetches] : {std::pair(256, true), std::pair(384, false)}) {
    Graph graph = triangle_graph({.width = width, .hidden = 128});
    optimize(graph, options);
    const std::string source = cuda::kernels_of(graph, options).front()->source;
    ASSERT_NE(source.find("kStreams = 1"), std::string::npos) << source;
    EXPECT_EQ(source.find(".prefetch<") != std::string::npos, prefetches) << width;
  }
}

TEST(ProjectionGrid, FewTilesShareOutTheirColumnsAndManyDoNot) {
  PairBlocks blocks({.type = ElementType::kBFloat16, .width = 384, .mask = std::nullopt});
  const auto graph =
      std::make_shared<Graph>(blocks.finish(blocks.linear(blocks.layer_norm(blocks.x()), 1536)));
  const BackendOptions options = {.passes = {.target = Target::h100()}};
  optimize(*graph, options.passes);
  const auto executable = cuda::make_executable(graph, options);
  for (const auto& [n, grid] : {std::pair(8, "grid=1x24x1"), std::pair(32, "grid=16x8x1"),
                                std::pair(128, "grid=132x1x1")}) {
    const std::string detail = executable->describe({{"batch", 1}, {"n", n}}).steps.back().detail;
    EXPECT_TRUE(detail.starts_with(grid)) << detail;
  }
}

TEST_P(ProjectionKernel, ConformsOnGpu) {
  REQUIRE_GPU();
  expect_conforms(GetParam().graph(),
                  {{.sizes = {{"batch", 2}, {"n", 19}}}, {.sizes = {{"batch", 1}, {"n", 1}}}});
}

// Too large for the reference back end, and enough for several rounds of tiles in every block. A
// sanitizer gets as many rounds in fewer blocks, and leaves the unfused graph to the CPU.
TEST_P(ProjectionKernel, AgreesWithUnfusedOverManyTilesOnGpu) {
  REQUIRE_GPU();
  const Graph graph = GetParam().graph();
  Target gpu = value_or_throw(cuda::probe());
  gpu.processors = static_cast<int>(as_time_allows(gpu.processors, 4));
  const GraphSource source = source_of(graph);
  const std::vector<DataSet> data = {
      {.inputs = make_inputs(source, {.sizes = {{"batch", 2}, {"n", as_time_allows(173, 31)}}})}};
  std::vector<Configuration> fused = {configuration_of({.backend = {.passes = {.target = gpu}}})};
  fused.push_back(configuration_of({.backend = {.passes = {.target = gpu.general()}}}));
  for (Configuration& one : fused) one.is_for_sanitizer = is_for_sanitizer();
  const EngineOptions unfused =
      engine_options({.precision = Precision::kStrict, .fusion = false},
                     is_for_sanitizer() ? find_target(Device::kCpu) : gpu);
  expect_passed(check_case(source, data, fused, {.baseline = unfused}));
}

using enum ElementType;

INSTANTIATE_TEST_SUITE_P(
    Forms, ProjectionKernel,
    testing::Values(
        KernelCase{"Resident", {.width = 128, .hidden = 128}},
        KernelCase{"Streamed", {.width = 384, .hidden = 128, .mask = kInt64}},
        KernelCase{"ReadThrice", {.width = 768, .hidden = 128}, PairBlock::kUpdate, 2, 1},
        KernelCase{"GateRecomputed",
                   {.width = 128, .hidden = 128, .biases = true, .gate_last = true}},
        KernelCase{"WidestPlanes",
                   {.width = 256, .hidden = 256, .incoming = true, .gate_last = true}},
        KernelCase{
            "BFloat16",
            {.type = kBFloat16, .width = 128, .hidden = 128, .mask = kBFloat16, .gate_last = true}},
        KernelCase{"Float32Transition",
                   {.width = 128, .hidden = 512, .mask = std::nullopt},
                   PairBlock::kTransition,
                   1},
        KernelCase{"StoredHidden",
                   {.width = 256, .hidden = 512, .mask = std::nullopt},
                   PairBlock::kTransition},
        KernelCase{"ResidentTransition",
                   {.type = kBFloat16, .width = 64, .hidden = 256, .mask = std::nullopt},
                   PairBlock::kTransition,
                   1},
        KernelCase{"GatedAttention",
                   {.type = kBFloat16, .width = 128, .hidden = 128, .mask = kBool},
                   PairBlock::kAttention},
        KernelCase{"Transition",
                   {.type = kBFloat16, .width = 128, .hidden = 512, .mask = std::nullopt},
                   PairBlock::kTransition,
                   1}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace fuseline
