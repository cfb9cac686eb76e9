#include "serialization/export/export.h"

#include <limits>

#include "absl/strings/match.h"
#include "backends/device.h"
#include "ops/builder.h"
#include "runtime/engine.h"
#include "tests/serialization/support.h"
#include "tests/support/conformance.h"
#include "tests/support/pair_blocks.h"
#include "tools/conformance/compare.h"

namespace fuseline {
namespace {

Model exported_model(const Graph& graph) {
  const std::string bytes = export_onnx(graph);
  return value_or_throw(Model::from_bytes(std::as_bytes(std::span(bytes))));
}

void expect_same_results(const Graph& graph, const Model& model, std::int64_t n) {
  const Tensors inputs = make_inputs(source_of(graph), {.sizes = {{"n", n}}});
  const auto run = [&](const GraphSource& source) {
    return Engine(source, CheckOptions().baseline).run(inputs);
  };
  EXPECT_EQ(compare(run(source_of(model)), run(source_of(graph)), {.fast = true}).fault, "");
}

TEST(Export, EachFusionIsAFunctionForAllSizes) {
  const Graph original = triangle_graph({.width = 128, .hidden = 128});
  Graph fused = original.clone();
  optimize(fused, {.target = Target::h100()});
  const auto fusions = std::ranges::count_if(
      fused.nodes(), [](const Node* node) { return node->op().name() == "Fusion"; });
  ASSERT_GT(fusions, 0);
  const Model model = exported_model(fused);
  const auto is_fusion = [](const auto& function) {
    return absl::StrContains(function.first[1], "_fusion_");
  };
  EXPECT_EQ(std::ranges::count_if(ModelAccess::source(model).onnx.functions, is_fusion), fusions);
  for (const std::int64_t n : {1, 5}) expect_same_results(original, model, n);
}

TEST(Export, ComputesEveryKindOfSize) {
  Graph graph;
  const Dim n = Dim::symbol("n");
  graph.add_input("%0", {ElementType::kFloat32, {n}});
  for (const Dim& size : {3 * n * n - n + 1, floor_div(2 - 3 * n, 4), min(n, 4) * max(n, 5)}) {
    graph.add_output(size.to_string(), Builder(graph).size(size));
  }
  for (const std::int64_t value : {1, 7}) expect_same_results(graph, exported_model(graph), value);
}

TEST(Export, FailsForSizesAndValuesThatTheGraphWasNotMadeFor) {
  // y is the last k elements of x.
  const Model model =
      model_of({{float_port("x", {"n"}), {"k", ElementType::kInt64, {{1}}}},
                {{"y"}},
                {{"end", int64s({1}, {std::numeric_limits<std::int64_t>::max()})}},
                {{"Neg", {"k"}, {"start"}}, {"Slice", {"x", "start", "end"}, {"y"}}}});
  const Tensors values = {{"k", int64s({1}, {3})}};
  const std::string bytes = export_onnx(import_graph(model, {.values = values}), values);
  Engine engine(source_of(value_or_throw(Model::from_bytes(std::as_bytes(std::span(bytes))))), {});
  const auto last = [&](std::int64_t k, const std::vector<double>& x) {
    return reals_of(
        engine.run({{"x", floats({std::ssize(x)}, x)}, {"k", int64s({1}, {k})}}).at("y"));
  };
  EXPECT_THAT(last(3, {1, 2, 3, 4}), ElementsAre(2, 3, 4));
  EXPECT_THAT(failure_of([&] { last(2, {1, 2, 3, 4}); }), HasSubstr("out of range"));
  EXPECT_THAT(failure_of([&] { last(3, {1, 2}); }), HasSubstr("out of range"));
}

}  // namespace
}  // namespace fuseline
