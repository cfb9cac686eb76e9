#include "tests/backends/cpu/support.h"

#include "backends/cpu/backend.h"
#include "graph/print.h"
#include "hwy/targets.h"

namespace fuseline::cpu {

Value* TestGraph::input(Shape shape, ElementType type) {
  return graph_.add_input(absl::StrCat("in", graph_.inputs().size()), {type, std::move(shape)});
}

Value* TestGraph::weight(Extents shape, double scale, ElementType type) {
  return constant(random_tensor(type, std::move(shape), ++seed_, scale));
}

void TestGraph::output(const Values& values) {
  for (Value* value : values) {
    graph_.add_output(absl::StrCat("out", graph_.outputs().size()), value);
  }
}

Graph TestGraph::fused(FusionKind kind) {
  graph_.tidy();
  TestGraph outer;
  Values operands;
  for (const Value* value : graph_.inputs()) {
    operands.push_back(outer.input(value->shape(), value->element()));
  }
  const Fusion fusion = {kind, std::make_shared<Graph>(graph_.clone())};
  outer.output(outer.graph_.add(fusion, operands)->results());
  return std::move(outer.graph_);
}

void expect_kernels_conform(const Graph& graph, const InputSpec& spec, const CheckOptions& options,
                            std::source_location where) {
  auto tidied = std::make_shared<Graph>(graph.clone());
  tidied->tidy();
  SCOPED_TRACE(to_string(*tidied));
  for (const auto& step : cpu::make_executable(tidied, {})->describe(spec.sizes).steps) {
    EXPECT_EQ(step.action.find("reference"), std::string::npos) << step.node->op().name();
  }

  const GraphSource source = source_of(*tidied);
  const DataSet data = {"random", make_inputs(source, spec)};
  const std::int64_t supported = hwy::SupportedTargets();
  const std::int64_t without_avx512 = supported & ~(HWY_AVX3 | HWY_AVX3_DL);
  const std::array<std::pair<std::int64_t, int>, 4> runs = {
      {{supported, 1}, {supported, 3}, {without_avx512, 1}, {HWY_EMU128 | HWY_SCALAR, 1}}};
  for (const auto& [targets, threads] : runs) {
    SCOPED_TRACE(absl::StrCat("targets ", absl::Hex(targets), ", threads ", threads));
    hwy::SetSupportedTargetsForTest(targets);
    const Configuration configuration = configuration_of(
        {.backend = {.passes = {.target = host_target(threads), .fusion = false}}});
    expect_passed(check_case(source, {&data, 1}, {&configuration, 1}, options), where);
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace fuseline::cpu
