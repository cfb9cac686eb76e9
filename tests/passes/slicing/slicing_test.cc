#include "graph/print.h"
#include "ops/contract.h"
#include "ops/source.h"
#include "runtime/engine.h"
#include "tests/passes/projection/support.h"
#include "tests/support/attention_graphs.h"
#include "tests/support/conformance.h"
#include "tests/support/live_weights.h"
#include "tests/support/msa_blocks.h"
#include "tests/support/pair_blocks.h"
#include "tests/support/sketch.h"
#include "tools/conformance/compare.h"

namespace fuseline {
namespace {

std::int64_t workspace_in_slices(const Graph& graph, const Slicing& slicing) {
  const BackendOptions options = {.passes = {.target = Target::h100(), .slicing = slicing}};
  Graph fused = graph.clone();
  optimize(fused, options.passes);
  return plan_memory(
             fused, slicing.typical_sizes, [](const Value&) { return Location{}; },
             [](const Node&) { return 0; })
      .arena_bytes;
}

// The axes are chosen for `typical` sizes, and the result is checked at those of `specs`.
void expect_conforms_in_slices(const Graph& graph, const Sizes& typical,
                               const std::vector<InputSpec>& specs) {
  const GraphSource source = source_of(graph);
  std::vector<DataSet> data;
  for (const InputSpec& spec : specs) data.push_back({.inputs = make_inputs(source, spec)});
  std::vector<Configuration> configurations = configurations_of_test();
  for (Configuration& configuration : configurations) {
    configuration.options.backend.passes.slicing = {4, typical};
  }
  expect_passed(check_case(source, data, configurations));
}

Graph pair_stack(TriangleForm form) {
  PairBlocks blocks(form, form.type, Dim::symbol("n"), 1);
  Value* x = blocks.attention(blocks.triangle(blocks.triangle(blocks.x())));
  return blocks.finish(blocks.transition(blocks.attention(x), PointwiseKind::kSilu, 64));
}

TEST(Slicing, BringsAPairStackDownToThreePairTensors) {
  constexpr std::int64_t kPairBytes = 4096L * 4096 * 128 * 2;
  const Sizes sizes = {{"n", 4096}};
  for (const bool incoming : {false, true}) {
    const Graph graph = pair_stack({.type = ElementType::kBFloat16,
                                    .width = 128,
                                    .hidden = 128,
                                    .incoming = incoming,
                                    .gate_last = true});
    EXPECT_GE(workspace_in_slices(graph, {1, sizes}), 5 * kPairBytes);
    EXPECT_LE(workspace_in_slices(graph, {8, sizes}), 3 * kPairBytes + kPairBytes / 8);
  }
}

CONFORMANCE_TEST(Slicing, KeepsTheResultsOfTriangleAttention) {
  for (const TriangleForm& form : {TriangleForm{.type = ElementType::kBFloat16, .incoming = true},
                                   TriangleForm{.biases = true}}) {
    const Graph graph = triangle_attention_graph(form);
    const Sizes typical = {{"batch", 1}, {"n", 512}};
    EXPECT_LT(workspace_in_slices(graph, {4, typical}),
              workspace_in_slices(graph, {1, typical}) * 2 / 3);
    expect_conforms_in_slices(graph, typical, {pairs_of(2, 7), pairs_of(1, 2)});
  }
}

CONFORMANCE_TEST(Slicing, KeepsTheResultsOfLiveWeightsAndOuterProducts) {
  const LiveGraph live(outer_product_mean_graph({.type = ElementType::kFloat32, .channels = 8}));
  const Sizes typical = {{"batch", 1}, {"m", 64}, {"n", 512}};
  EXPECT_LT(workspace_in_slices(live.graph, {4, typical}),
            workspace_in_slices(live.graph, {1, typical}) / 2);
  expect_conforms_in_slices(live.graph, typical, {alignment_of(1, 3, 6)});
  expect_conforms_in_slices(outer_product_mean_graph({.channels = 8}),
                            {{"batch", 64}, {"m", 64}, {"n", 64}}, {alignment_of(5, 3, 2)});
}

// Positions would count from the start of each slice.
CONFORMANCE_TEST(Slicing, LeavesTheQueriesOfACausalAttentionWhole) {
  expect_conforms_in_slices(attention_graph({.causal = AttentionForm::Causal::kSelected}),
                            {{"batch", 1}, {"rows", 1}, {"n", 512}, {"m", 512}},
                            {attention_sizes(1, 2, 9, 11)});
}

CONFORMANCE_TEST(Slicing, ASessionSlicesToStayUnderItsLimit) {
  Sketch sketch;  // Its workspace is quadratic in n.
  Value* x = sketch.input(ElementType::kFloat32, {sketch.n, 2});
  Value* squares = sketch.emit(Contract{"ic", "jc", "ij"}, {x, x});
  sketch.output(
      sketch.emit(Contract{"ij", "jc", "ic"}, {sketch.apply(PointwiseKind::kTanh, squares), x}));
  const Tensors inputs = {{"x0", random_tensor(ElementType::kFloat32, {601, 2}, 1)}};
  const auto run = [&](std::int64_t limit) {
    const SessionOptions options = {.precision = Precision::kStrict, .memory_limit = limit};
    return Engine(source_of(sketch.graph()), engine_options(options, find_target(device_of_test())))
        .run(inputs);
  };
  EXPECT_EQ(compare(run(601 * 601), run(0), {}).fault, "");
  EXPECT_THROW(run(601), Error);
}

}  // namespace
}  // namespace fuseline
