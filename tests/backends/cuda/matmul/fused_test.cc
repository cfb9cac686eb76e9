// The matmul kernel and its fusion. Widths are no multiples of 32, so that no projection takes them
// and every tile has an edge.
#include <gmock/gmock.h>

#include <array>
#include <deque>
#include <limits>
#include <set>

#include "backends/cuda/matmul/tiling.h"
#include "graph/host_tensor.h"
#include "ops/contract.h"
#include "runtime/engine.h"
#include "tests/backends/cuda/plans.h"
#include "tests/support/sketch.h"
#include "tools/conformance/compare.h"

namespace fuseline {
namespace {

enum class Weights : std::uint8_t { kLive, kLiveByRows, kConstant };

class DenseLayers : public Sketch {
 public:
  static constexpr int kDepth = 136;
  static constexpr int kWidth = 200;

  explicit DenseLayers(ElementType element, Weights kind = Weights::kLive)
      : type(element), kind_(kind) {}

  Value* weight(const Shape& shape) {
    const std::size_t id = graph().inputs().size() + graph().nodes().size();
    return kind_ == Weights::kConstant ? constant(random_tensor(type, evaluate(shape, {}), id))
                                       : graph().add_weight(absl::StrCat("w", id), {type, shape});
  }
  Value* matmul(Value* rows, int width = kWidth) {
    const Dim depth = rows->shape().back();
    return project(rows, kind_ == Weights::kLiveByRows ? weight({depth, width})
                                                       : transpose(weight({width, depth}), {1, 0}));
  }
  Value* linear(Value* rows, int width = kWidth) {
    Value* sums = matmul(rows, width);
    return add(sums, weight({width}));
  }
  // It brings the sums to where an activation is neither flat nor straight.
  Value* gate(PointwiseKind kind, Value* sums) {
    return apply(kind, mul(sums, scalar(type, 0.125)));
  }

  // Each node that runs on an H100. A fused matmul has the number of matmuls in each section.
  std::vector<std::string> launches(Precision precision = Precision::kFast) {
    Graph fused = graph().clone();
    optimize(fused, {.target = Target::h100(), .precision = precision});
    std::vector<std::string> all;
    for (const Node* node : fused.nodes()) {
      if (is_free(*node)) continue;
      all.push_back(node->as<Fusion>() != nullptr ? node->op().attributes() : node->op().name());
      if (const Graph* body = fusion_body(*node, kMatmulFusion)) {
        for (const auto& section : analyze_matmuls(*body).sections) {
          absl::StrAppend(&all.back(), " ", section.matmuls.size());
        }
      }
    }
    return all;
  }

  const ElementType type;
  Value* const x = input(type, {n, m, kDepth});

 private:
  Weights kind_;
};

// A conditioned transformer block, with a sum in the place of its attention.
void add_conditioned_block(DenseLayers& g) {
  using enum PointwiseKind;
  constexpr int kDepth = DenseLayers::kDepth;
  Value* state = g.input(g.type, {g.n, g.m, kDepth});
  const auto gate = [&](Value* rows) { return g.gate(kSigmoid, g.linear(rows, kDepth)); };
  const auto modulated = [&](Value* rows) {
    Value* condition = g.mul(g.emit(Normalize{1e-5}, {g.x}), g.weight({kDepth}));
    Value* scaled = g.mul(g.emit(Normalize{1e-5}, {rows}), gate(condition));
    return g.add(scaled, g.matmul(condition, kDepth));
  };
  Value* update = g.matmul(modulated(state), kDepth);
  state = g.add(state, g.mul(update, gate(g.x)));
  Value* rows = modulated(state);
  Value* activated = g.gate(kSilu, g.matmul(rows));
  Value* hidden = g.gate(kTanh, g.mul(activated, g.matmul(rows)));
  g.output(g.add(state, g.matmul(hidden, kDepth)));
}

CONFORMANCE_TEST(FusedMatmul, ABiasAnActivationAndAResidualInEachTypeAndLayout) {
  for (const ElementType type :
       {ElementType::kFloat16, ElementType::kBFloat16, ElementType::kFloat32}) {
    for (const Weights kind : {Weights::kLive, Weights::kLiveByRows, Weights::kConstant}) {
      DenseLayers g(type, kind);
      Value* activated = g.gate(PointwiseKind::kGelu, g.linear(g.x));
      g.output(g.add(activated, g.input(type, activated->shape())));
      const bool has_float_rows = !is_half(type) && kind == Weights::kLiveByRows;
      EXPECT_EQ(g.launches() == std::vector<std::string>{"matmul 1"}, !has_float_rows);
      g.check({{1, 1}, {2, 35}, {0, 3}});
    }
  }
}

CONFORMANCE_TEST(FusedMatmul, SiblingsOfSeveralWidthsShareALaunch) {
  for (const Weights kind : {Weights::kLive, Weights::kLiveByRows}) {
    DenseLayers g(ElementType::kFloat16, kind);
    g.output(g.linear(g.x, 328));
    g.output(g.matmul(g.x, 136));
    Value* activated = g.gate(PointwiseKind::kSilu, g.matmul(g.x));
    g.output(g.mul(activated, g.matmul(g.x)));
    EXPECT_THAT(g.launches(), testing::ElementsAre("matmul 1 1 2"));
    g.check({{1, 3}, {3, 45}});
  }
}

CONFORMANCE_TEST(FusedMatmul, SidesAreBroadcastAlongAnyAdjacentAxes) {
  DenseLayers g(ElementType::kBFloat16);
  constexpr int kWidth = DenseLayers::kWidth;
  Value* y = g.matmul(g.x);
  y = g.mul(y, g.add(g.input(g.type, {g.n, 1, kWidth}), g.scalar(g.type, 1)));
  y = g.add(y, g.input(g.type, {1, g.m, kWidth}));
  y = g.mul(y, g.cast(g.input(ElementType::kInt64, {g.n, g.m, 1}), g.type));
  y = g.pointwise(PointwiseKind::kSelect,
                  {g.input(ElementType::kBool, {1, g.m, 1}), y, g.input(g.type, {1, 1, 1})});
  g.output(y);
  EXPECT_THAT(g.launches(), testing::ElementsAre("matmul 1"));
  g.check({{1, 1}, {5, 1}, {3, 47}});
}

CONFORMANCE_TEST(FusedMatmul, ASideThatSkipsAnAxisIsLeftToALoop) {
  DenseLayers g(ElementType::kFloat16);
  Value* y = g.linear(g.input(g.type, {g.n, 3, g.m, DenseLayers::kDepth}));
  g.output(
      g.add(g.apply(PointwiseKind::kRelu, y), g.input(g.type, {g.n, 1, g.m, DenseLayers::kWidth})));
  EXPECT_THAT(g.launches(), testing::ElementsAre("matmul 1", "Add"));
  g.check({{2, 5}});
}

CONFORMANCE_TEST(FusedMatmul, AnEpilogueGoesThroughCastsAndReshapesToSeveralOutputs) {
  DenseLayers g(ElementType::kBFloat16);
  Value* sums = g.linear(g.reshape(g.x, {g.m, g.n, DenseLayers::kDepth}));
  Value* update = g.reshape(sums, {g.n, g.m, DenseLayers::kWidth});
  Value* state =
      g.add(g.cast(update, ElementType::kFloat32), g.input(ElementType::kFloat32, update->shape()));
  g.output(g.cast(g.mul(state, state), g.type));
  g.output(g.cast(g.apply(PointwiseKind::kRelu, state), g.type));
  g.output(update);
  EXPECT_THAT(g.launches(), testing::ElementsAre("matmul 1"));
  g.check({{3, 29}});
}

CONFORMANCE_TEST(FusedMatmul, AConditionedBlockTakesItsConditionInOneLaunch) {
  for (const ElementType type : {ElementType::kFloat16, ElementType::kFloat32}) {
    DenseLayers g(type);
    add_conditioned_block(g);
    std::vector<std::string> launches = g.launches();
    std::erase_if(launches, [](const std::string& one) { return !one.starts_with("matmul"); });
    EXPECT_EQ(launches.size(), 4);
    g.check({{2, 33}});
  }
}

CONFORMANCE_TEST(FusedMatmul, NanAndInfinityStayInTheirRows) {
  for (const ElementType type : {ElementType::kFloat16, ElementType::kFloat32}) {
    DenseLayers g(type);
    g.output(g.apply(PointwiseKind::kRelu, g.linear(g.x)));
    g.output(g.apply(PointwiseKind::kGelu, g.linear(g.x)));
    const Tensor x = random_tensor(type, {1, 70, DenseLayers::kDepth}, 1);
    set_real(x, 3, std::numeric_limits<double>::quiet_NaN());
    set_real(x, x.size() - 1, std::numeric_limits<double>::infinity());
    g.allow_nan = true;
    g.check_on({{.values = {{"x0", x}}}});
  }
}

// A layer, and one whose matrix is a weight or else the result of the kernel just before it.
void add_two_layers(DenseLayers& g, bool computes_matrix) {
  Value* hidden = g.gate(PointwiseKind::kSigmoid, g.matmul(g.x));
  const Shape shape = {DenseLayers::kDepth, DenseLayers::kWidth};
  Value* matrix =
      computes_matrix ? g.gate(PointwiseKind::kTanh, g.input(g.type, shape)) : g.weight(shape);
  g.output(g.apply(PointwiseKind::kRelu, g.project(hidden, g.transpose(matrix, {1, 0}))));
}

CONFORMANCE_TEST(FusedMatmul, OnlyAMatrixThatNoKernelWritesIsLoadedEarly) {
  constexpr int kEarlySteps = 12;  // Among the fields of the kernel's Shape.
  for (const bool computes_matrix : {false, true}) {
    DenseLayers g(ElementType::kFloat16);
    add_two_layers(g, computes_matrix);
    const PassOptions options = {.target = Target::h100()};
    const Graph fused = g.optimized(options.target);
    std::vector<Tensor> constants;
    std::vector<bool> loads_early;
    const cuda::Program program(fused, {options, constants});
    for (const cuda::Step& step : program.plan({{"n", 2}, {"m", 35}}).steps) {
      const auto& launch = std::get<cuda::KernelLaunch>(step.action);
      if (launch.kernel->entry != "fused_matmul") continue;
      loads_early.push_back(std::get<Extents>(launch.arguments.back())[kEarlySteps] > 0);
    }
    EXPECT_THAT(loads_early, testing::ElementsAre(true, !computes_matrix));
    g.check({{2, 35}});
  }
}

TEST(FusedMatmul, LeavesTheLibraryWhatItDoesAsWell) {
  using testing::ElementsAre;
  DenseLayers biased(ElementType::kFloat16);
  biased.output(biased.linear(biased.x));
  EXPECT_THAT(biased.launches(), ElementsAre("epilogue"));

  DenseLayers exact(ElementType::kFloat32);
  exact.output(exact.apply(PointwiseKind::kRelu, exact.linear(exact.x)));
  EXPECT_THAT(exact.launches(), ElementsAre("matmul 1"));
  EXPECT_THAT(exact.launches(Precision::kStrict), ElementsAre("epilogue"));

  DenseLayers ragged(ElementType::kFloat16);
  ragged.output(ragged.apply(PointwiseKind::kRelu, ragged.linear(ragged.x, 204)));
  EXPECT_THAT(ragged.launches(), ElementsAre("epilogue"));
}

TEST(FusedMatmul, LeavesLongFunctionsToALoop) {
  DenseLayers g(ElementType::kFloat16);
  g.output(g.apply(PointwiseKind::kSin, g.apply(PointwiseKind::kRelu, g.linear(g.x))));
  EXPECT_THAT(g.launches(), testing::ElementsAre("matmul 1", "Sin"));
}

// Siblings with each kind of side, and a pair.
void add_mixed_sections(DenseLayers& g) {
  Value* scale = g.gate(PointwiseKind::kSigmoid, g.linear(g.x, 456));
  g.output(g.add(g.mul(scale, g.input(g.type, scale->shape())), g.matmul(g.x, 456)));
  g.output(g.gate(PointwiseKind::kGelu, g.linear(g.x, 328)));
}

TEST(FusedMatmul, CompilesWithoutSpillsOrSerializedMatmuls) {
  DenseLayers mixed(ElementType::kBFloat16);
  add_mixed_sections(mixed);
  DenseLayers bare(ElementType::kFloat32);
  bare.output(bare.matmul(bare.x));
  bare.output(bare.linear(bare.x));
  const Target target = Target::h100();
  auto kernels = cuda::kernels_of(mixed.optimized(target), {.target = target});
  kernels.push_back(cuda::kernels_of(bare.optimized(target), {.target = target}).at(0));
  EXPECT_EQ(kernels.size(), cuda::matmul_forms().size() + 1);
  for (const auto& kernel : kernels) {
    const cuda::CompiledKernel compiled = cuda::compile(*kernel, target);
    EXPECT_EQ(compiled.spilled_bytes(), 0);
    EXPECT_THAT(compiled.log, testing::Not(testing::ContainsRegex("warning|serialized|injected")));
  }
}

TEST(FusedMatmul, CrowdedEpiloguesDoNotSpill) {
  DenseLayers scaled(ElementType::kFloat32);
  Value* sums = scaled.matmul(scaled.x);
  scaled.output(scaled.add(scaled.mul(sums, scaled.input(scaled.type, sums->shape())),
                           scaled.input(scaled.type, sums->shape())));
  DenseLayers activated(ElementType::kBFloat16);
  Value* hidden = activated.gate(PointwiseKind::kGelu, activated.linear(activated.x));
  activated.output(activated.add(hidden, activated.input(activated.type, hidden->shape())));
  for (DenseLayers* g : {&scaled, &activated}) {
    expect_no_spills(g->optimized(Target::h100()), Target::h100(), "fused_matmul");
  }
}

// With few processors, small sizes take every form of the kernel and several tiles a block.
constexpr std::array kFewProcessors = {2, 6, 24};
constexpr std::array kRowCounts = {5, 128, 250, 1100, 2500};

void add_residual_layer(DenseLayers& g) {
  Value* update = g.linear(g.input(g.type, {g.n, g.m, 520}), 376);
  g.output(g.add(update, g.input(g.type, update->shape())));
}

TEST(FusedMatmul, FewProcessorsTakeEveryFormAndClusterAtSmallSizes) {
  DenseLayers g(ElementType::kFloat32);
  add_residual_layer(g);
  Target target = Target::h100();
  const Graph fused = g.optimized(target);
  const MatmulBody body = analyze_matmuls(*fused.nodes().back()->as<Fusion>()->body);
  std::set<int> forms;
  std::set<int> clusters;
  for (const int processors : kFewProcessors) {
    target.processors = processors;
    for (const int rows : kRowCounts) {
      const cuda::MatmulTiling tiling = cuda::choose_matmul_tiling(body, rows, target);
      forms.insert(tiling.form);
      clusters.insert(tiling.cluster);
    }
  }
  EXPECT_EQ(forms.size(), cuda::matmul_forms().size());
  EXPECT_THAT(clusters, testing::ElementsAre(1, 2));
}

TEST(FusedMatmul, EveryTilingGivesTheSameBitsOnGpu) {
  REQUIRE_GPU();
  const Target target = find_target(Device::kCuda);
  if (!target.has_warpgroup_mma) GTEST_SKIP() << "the card has no wgmma";
  for (const auto& [type, kind] : {std::pair(ElementType::kFloat16, Weights::kLiveByRows),
                                   {ElementType::kFloat32, Weights::kLive}}) {
    DenseLayers g(type, kind);
    add_residual_layer(g);
    const GraphSource source = source_of(g.graph());
    Engine unfused(source,
                   engine_options({.precision = Precision::kStrict, .fusion = false}, target));
    std::deque<Engine> engines;
    for (const int processors : kFewProcessors) {
      Target small = target;
      small.processors = processors;
      engines.emplace_back(source, engine_options({}, small));
    }
    for (const int rows : kRowCounts) {
      const Tensors inputs = make_inputs(source, {.sizes = {{"n", 1}, {"m", rows}}});
      const Tensors first = engines.front().run(inputs);
      EXPECT_EQ(compare(first, unfused.run(inputs), {.fast = true}).fault, "");
      for (Engine& engine : engines)
        EXPECT_EQ(compare(engine.run(inputs), first, {}).error, 0) << rows;
    }
  }
}

// Truncated, each operand would lose almost a whole unit of TF32's last place.
TEST(FusedMatmul, RoundsFloat32OperandsToNearestOnGpu) {
  REQUIRE_GPU();
  constexpr double kNearlyOne = 1 - 0x1p-20;
  DenseLayers g(ElementType::kFloat32);
  g.output(g.apply(PointwiseKind::kRelu, g.matmul(g.x)));
  const GraphSource source = source_of(g.graph());
  Tensors inputs = make_inputs(source, {});
  for (auto& [name, tensor] : inputs) std::ranges::fill(tensor.values<float>(), kNearlyOne);
  Engine engine(source, engine_options({}, find_target(Device::kCuda)));
  EXPECT_THAT(reals_of(copy_of(engine.run(inputs).at("y0"), Device::kCpu)),
              testing::Each(testing::DoubleNear(DenseLayers::kDepth, 1e-2)));
}

}  // namespace
}  // namespace fuseline
