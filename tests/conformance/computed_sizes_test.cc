// Sizes that the data decides, and the loops and resizes that take any size.
#include <gmock/gmock.h>

#include <numeric>

#include "backends/device.h"
#include "ops/control_flow.h"
#include "ops/fused/fusion.h"
#include "runtime/engine.h"
#include "serialization/export/export.h"
#include "tests/serialization/support.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

using CallsAndResults = std::vector<std::pair<Tensors, Tensor>>;

Tensor vector_of(const std::vector<double>& values) { return floats({std::ssize(values)}, values); }

Tensor ramp(Extents shape) {
  std::vector<double> values(element_count(shape));
  std::iota(values.begin(), values.end(), 0);
  return floats(std::move(shape), values);
}

Tensors on_x(const std::vector<double>& values) { return {{"x", vector_of(values)}}; }

// From the float32 vector x to y, with a few constants to hand.
OnnxGraph graph_on_vector(std::vector<OnnxNode> nodes) {
  return {{float_port("x", {"n"})},
          {{"y"}},
          {{"zero", floats({}, {0})},
           {"ten", floats({}, {10})},
           {"0", int64s({}, {0})},
           {"1", int64s({}, {1})},
           {"[0]", int64s({1}, {0})},
           {"[1]", int64s({1}, {1})},
           {"[-1]", int64s({1}, {-1})},
           {"[20]", int64s({1}, {20})},
           {"[end]", int64s({1}, {std::numeric_limits<std::int64_t>::max()})}},
          std::move(nodes)};
}

// "k" is the first element of x, as an int64 vector.
OnnxGraph graph_with_k(std::vector<OnnxNode> nodes) {
  nodes.push_back({"Gather", {"x", "[0]"}, {"first"}});
  nodes.push_back({"Cast", {"first"}, {"k"}, {{"to", 7}}});
  return graph_on_vector(std::move(nodes));
}

// "kept" is the positive elements of x.
OnnxGraph graph_with_kept(std::vector<OnnxNode> nodes) {
  nodes.push_back({"Greater", {"x", "zero"}, {"mask"}});
  nodes.push_back({"Compress", {"x", "mask"}, {"kept"}});
  return graph_on_vector(std::move(nodes));
}

EngineOptions engine_options_of_test(std::int64_t memory_limit = 0) {
  return engine_options({.memory_limit = memory_limit}, find_target(device_of_test()));
}

// Checks the results on every back end, and that so many imports serve all the calls.
void expect_results(const OnnxGraph& graph, const CallsAndResults& calls, int imports = 1) {
  GraphSource source = source_of(model_of(graph));
  std::vector<DataSet> data_sets;
  for (const auto& [inputs, y] : calls) {
    data_sets.push_back({absl::StrCat("call ", data_sets.size()), inputs, {{"y", y}}});
  }
  expect_passed(check_case(source, data_sets, configurations_of_test()));

  int count = 0;
  source.import = [&count, import = source.import](const InputFacts& facts) {
    ++count;
    return import(facts);
  };
  Engine engine(source, {.reference = true});
  for (const auto& call : calls) engine.run(call.first);
  EXPECT_EQ(count, imports);
}

CONFORMANCE_TEST(ComputedSizes, NonZeroGivesCoordinates) {
  expect_results(
      {{float_port("x", {"n", "m"})}, {{"y"}}, {}, {{"NonZero", {"x"}, {"y"}}}},
      {{{{"x", floats({2, 3}, {0, 5, 0, -1, 0, 2})}}, int64s({2, 3}, {0, 1, 1, 1, 0, 2})},
       {{{"x", floats({1, 2}, {0, 0})}}, int64s({2, 0}, {})},
       {{{"x", floats({3, 0}, {})}}, int64s({2, 0}, {})}});
}

CONFORMANCE_TEST(ComputedSizes, OneMayFollowFromAnother) {
  expect_results(graph_with_kept({{"Unique", {"kept"}, {"distinct"}, {{"sorted", 0}}},
                                  {"Concat", {"distinct", "kept"}, {"y"}, {{"axis", 0}}}}),
                 {{on_x({3, -1, 2, 3}), vector_of({3, 2, 3, 2, 3})},
                  {on_x({-3}), vector_of({})},
                  {on_x({7, 7}), vector_of({7, 7, 7})}});
}

// The two counts are equal in all calls but the last, where one is broadcast.
CONFORMANCE_TEST(ComputedSizes, TwoMayMeetInOneOp) {
  const OnnxGraph graph = graph_with_kept({{"Less", {"x", "zero"}, {"other"}},
                                           {"Compress", {"x", "other"}, {"rest"}},
                                           {"Add", {"kept", "rest"}, {"y"}}});
  CallsAndResults calls = {{on_x({5, -1}), vector_of({4})},
                           {on_x({5, -1, -2, 9}), vector_of({4, 7})},
                           {on_x({0}), vector_of({})}};
  expect_results(graph, calls);
  calls.emplace_back(on_x({5, -1, 8}), vector_of({4, 7}));
  expect_results(graph, calls, 2);
}

CONFORMANCE_TEST(ComputedSizes, ASliceIsClampedForAnyBound) {
  expect_results(graph_with_k({{"Slice", {"x", "k", "[end]"}, {"y"}}}),
                 {{on_x({1, 5, 6}), vector_of({5, 6})},
                  {on_x({9, 5, 6}), vector_of({})},
                  {on_x({-1, 5, 6}), vector_of({6})},
                  {on_x({-2, 5, 6}), vector_of({5, 6})},
                  {on_x({-9, 5}), vector_of({-9, 5})},
                  {on_x({0, 5}), vector_of({0, 5})}},
                 /*imports=*/2);  // One for each sign.
  expect_results(graph_with_kept({{"Slice", {"kept", "[0]", "[20]"}, {"y"}}}),
                 {{on_x({1, -5, 6}), vector_of({1, 6})},
                  {on_x({-1}), vector_of({})},
                  {on_x(std::vector(30, 2.0)), vector_of(std::vector(20, 2.0))}});
}

CONFORMANCE_TEST(ComputedSizes, OpsTakeThemAsOperands) {
  expect_results(graph_with_k({{"TopK", {"x", "k"}, {"y", "places"}}}),
                 {{on_x({2, 7, 4}), vector_of({7, 4})}, {on_x({0, 7}), vector_of({})}});
  expect_results(graph_with_k({{"Tile", {"x", "k"}, {"y"}}}),
                 {{on_x({2, 7}), vector_of({2, 7, 2, 7})}, {on_x({0, 7}), vector_of({})}});
  expect_results(graph_with_k({{"Concat", {"k", "[1]"}, {"pads"}, {{"axis", 0}}},
                               {"Pad", {"x", "pads"}, {"y"}}}),
                 {{on_x({2, 7}), vector_of({0, 0, 2, 7, 0})}, {on_x({0}), vector_of({0, 0})}});
  expect_results(graph_with_k({{"Concat", {"k", "[-1]"}, {"shape"}, {{"axis", 0}}},
                               {"Reshape", {"x", "shape"}, {"y"}}}),
                 {{on_x({2, 7, 8, 9}), floats({2, 2}, {2, 7, 8, 9})},
                  {on_x({1, 7, 8}), floats({1, 3}, {1, 7, 8})}});
  expect_results(graph_on_vector({{"ReduceSum", {"x"}, {"step"}, {{"keepdims", 0}}},
                                  {"Range", {"zero", "ten", "step"}, {"y"}}}),
                 {{on_x({2, 0.5}), vector_of({0, 2.5, 5, 7.5})}, {on_x({-1}), vector_of({})}});
}

// Squeeze must know whether the size is 1, and its result's rank follows.
CONFORMANCE_TEST(ComputedSizes, ARareValueGetsAGraphOfItsOwn) {
  expect_results(graph_with_kept({{"Squeeze", {"kept"}, {"y"}}}),
                 {{on_x({1, 2}), vector_of({1, 2})},
                  {on_x({-1, 2}), floats({}, {2})},
                  {on_x({1, 2, 3}), vector_of({1, 2, 3})},
                  {on_x({4}), floats({}, {4})}},
                 /*imports=*/2);
}

CONFORMANCE_TEST(ComputedSizes, ABranchMayComputeOne) {
  const OnnxGraph search = {.outputs = {{"found"}},
                            .nodes = {{"Greater", {"x", "zero"}, {"is_kept"}},
                                      {"Compress", {"x", "is_kept"}, {"found"}}}};
  const OnnxGraph negate = {.outputs = {{"minus"}}, .nodes = {{"Neg", {"x"}, {"minus"}}}};
  expect_results(graph_on_vector({{"ReduceSum", {"x"}, {"total"}},
                                  {"Greater", {"total", "zero"}, {"condition"}},
                                  {"If",
                                   {"condition"},
                                   {"y"},
                                   {{"then_branch", graph_attribute(search)},
                                    {"else_branch", graph_attribute(negate)}}}}),
                 {{on_x({5, -1}), vector_of({5})},
                  {on_x({-5, 1}), vector_of({5, -1})},
                  {on_x({5, -1, 2, 3}), vector_of({5, 2, 3})},
                  {on_x({-5}), vector_of({5})}},
                 /*imports=*/3);  // Up to the condition, and then with each branch.
}

// The loop would never end on the data of the second call, which first tries the first one's graph.
CONFORMANCE_TEST(ComputedSizes, ABranchThatIsNotTakenNeverRuns) {
  const OnnxGraph body = {
      .inputs = {{"trip"}, {"go"}, {"sum"}},
      .outputs = {{"more"}, {"next"}, {"next"}},
      .nodes = {{"Add", {"sum", "total"}, {"next"}}, {"Less", {"next", "ten"}, {"more"}}}};
  const OnnxGraph climb = {
      .outputs = {{"sums"}},
      .nodes = {
          {"Loop", {"", "condition", "zero"}, {"", "sums"}, {{"body", graph_attribute(body)}}}}};
  const OnnxGraph negate = {.outputs = {{"minus"}}, .nodes = {{"Neg", {"x"}, {"minus"}}}};
  OnnxGraph graph = graph_on_vector(
      {{"ReduceSum", {"x"}, {"total"}, {{"keepdims", 0}}},
       {"Greater", {"total", "zero"}, {"rises"}},
       {"If",
        {"rises"},
        {"y"},
        {{"then_branch", graph_attribute(climb)}, {"else_branch", graph_attribute(negate)}}}});
  graph.initializers["condition"] = tensor_of_integers(ElementType::kBool, {}, Extents{1});
  expect_results(graph, {{on_x({6}), vector_of({6, 12})}, {on_x({-1}), vector_of({1})}},
                 /*imports=*/3);
}

CONFORMANCE_TEST(ComputedSizes, BoxesAreSuppressedForEachClass) {
  const OnnxGraph graph = {
      {float_port("boxes", {1, "n", 4}), float_port("scores", {1, 2, "n"})},
      {{"y"}},
      {{"most", int64s({1}, {2})}, {"overlap", floats({1}, {0.5})}, {"least", floats({1}, {0.25})}},
      {{"NonMaxSuppression", {"boxes", "scores", "most", "overlap", "least"}, {"y"}}}};
  const Tensor boxes = floats({1, 3, 4}, {0, 0, 4, 4, 4, 5, 0, 0, 8, 8, 9, 9});
  expect_results(
      graph,
      {{{{"boxes", boxes}, {"scores", floats({1, 2, 3}, {1, 2, 0.5, 1, 0, 0.25})}},
        int64s({3, 3}, {0, 0, 1, 0, 0, 2, 0, 1, 0})},
       {{{"boxes", boxes}, {"scores", floats({1, 2, 3}, {0, 0, 0, 0, 0, 0})}}, int64s({0, 3}, {})},
       {{{"boxes", floats({1, 0, 4}, {})}, {"scores", floats({1, 2, 0}, {})}},
        int64s({0, 3}, {})}});
}

CONFORMANCE_TEST(ComputedSizes, ImpossibleOnesAreErrorsThatPass) {
  const Model model = model_of(graph_with_k({{"ConstantOfShape", {"k"}, {"y"}, {}, "fill"}}));
  Engine engine(source_of(model), engine_options_of_test(/*memory_limit=*/1 << 20));
  const auto failure = [&](double size) { return failure_of([&] { engine.run(on_x({size})); }); };
  EXPECT_THAT(failure(-3), HasSubstr("'fill': a size in [-3] is negative"));
  EXPECT_TRUE(absl::IsInvalidArgument(guarded([&] {
    engine.run(on_x({-1e30}));
    return absl::OkStatus();
  })));
  EXPECT_THAT(failure(0x1p50), AllOf(HasSubstr("fill#0 = 1125899906842624"), HasSubstr("bytes")));
  EXPECT_THAT(failure(1e30), HasSubstr("the data gives the sizes"));
  EXPECT_THAT(failure(1 << 20), HasSubstr("the memory limit is 1048576"));
  EXPECT_EQ(engine.run(on_x({1000})).at("y").size(), 1000);
}

CONFORMANCE_TEST(ComputedSizes, ValuesBetweenStagesCountTowardTheLimit) {
  const Model model = model_of(graph_with_kept({{"ReduceSum", {"kept"}, {"y"}}}));
  constexpr int kLength = 1 << 16;
  const Tensors inputs = on_x(std::vector(kLength, 1.0));
  const auto binding = Engine(source_of(model), engine_options_of_test()).bind(inputs);
  const std::int64_t workspace =
      binding->variant->executable->describe(binding->sizes).workspace_bytes;
  Engine tight(source_of(model), engine_options_of_test(workspace));
  EXPECT_THAT(failure_of([&] { tight.run(inputs); }), HasSubstr("memory limit"));
  Engine roomy(source_of(model), engine_options_of_test(workspace + 16 * kLength));
  EXPECT_THAT(reals_of(roomy.run(inputs).at("y")), ElementsAre(kLength));
}

CONFORMANCE_TEST(ComputedSizes, ABufferOfAnotherSizeIsLeftAlone) {
  Engine engine(source_of(model_of(graph_with_kept({{"Neg", {"kept"}, {"y"}}}))),
                engine_options_of_test());
  const Tensor buffer = vector_of({7, 7, 7});
  EXPECT_THAT(failure_of([&] { engine.run(on_x({1, -2, 3}), {{"y", buffer}}); }),
              HasSubstr("these inputs give float32[2]"));
  EXPECT_THAT(reals_of(buffer), ElementsAre(7, 7, 7));
}

// A call that starts again with another graph must keep its draws, or some sizes would be rarer.
TEST(ComputedSizes, RandomOnesKeepTheirDistribution) {
  const Model model = model_of(graph_on_vector({{"Bernoulli", {"x"}, {"coins"}},
                                                {"NonZero", {"coins"}, {"heads"}},
                                                {"Squeeze", {"heads"}, {"y"}}}));
  Engine engine(source_of(model), {.backend = {.random_keys = std::make_shared<RandomKeys>(1)}});
  constexpr int kCalls = 2000;
  std::array<int, 3> counts = {};
  for (int call = 0; call < kCalls; ++call)
    ++counts.at(engine.run(on_x({0.5, 0.5})).at("y").size());
  EXPECT_NEAR(counts[0], kCalls * 0.25, 80);
  EXPECT_NEAR(counts[1], kCalls * 0.5, 90);
}

TEST(ComputedSizes, AreExported) {
  const std::string bytes =
      export_onnx(import_graph(model_of(graph_with_kept({{"Neg", {"kept"}, {"y"}}}))));
  Engine engine(source_of(value_or_throw(Model::from_bytes(std::as_bytes(std::span(bytes))))),
                {.reference = true});
  EXPECT_THAT(reals_of(engine.run(on_x({1, -2, 3})).at("y")), ElementsAre(-1, -3));
}

// Adds x until the sum reaches ten, and stacks the sums.
CONFORMANCE_TEST(Loops, TheDataDecidesHowManyRowsThereAre) {
  const OnnxGraph body = {.inputs = {{"trip"}, {"go"}, {"sum"}, {"other"}},
                          .outputs = {{"more"}, {"next"}, {"doubled"}, {"row"}},
                          .nodes = {{"Add", {"sum", "step"}, {"next"}},
                                    {"Add", {"other", "other"}, {"doubled"}},
                                    {"Add", {"next", "doubled"}, {"row"}},
                                    {"Less", {"next", "ten"}, {"more"}}}};
  expect_results(graph_on_vector({{"ReduceSum", {"x"}, {"step"}, {{"keepdims", 0}}},
                                  {"Less", {"step", "ten"}, {"start"}},
                                  {"Loop",
                                   {"", "start", "zero", "ten"},
                                   {"", "", "y"},
                                   {{"body", graph_attribute(body)}}}}),
                 {{on_x({4}), vector_of({24, 48, 92})},
                  {on_x({2, 3}), vector_of({25, 50})},
                  {on_x({11}), vector_of({})}});
}

// As Keras is converted: the counter is compared as a real, and the bound and a weight are carried.
OnnxGraph keras_loop() {
  const OnnxGraph body = {.inputs = {{"trip"}, {"go"}, {"at"}, {"state"}, {"bound"}, {"weight"}},
                          .outputs = {{"more"}, {"next"}, {"sum"}, {"bound"}, {"same"}, {"sum"}},
                          .nodes = {{"Gather", {"x", "at"}, {"item"}},
                                    {"Mul", {"state", "weight"}, {"scaled"}},
                                    {"Add", {"scaled", "item"}, {"sum"}},
                                    {"Identity", {"weight"}, {"same"}},
                                    {"Add", {"at", "1"}, {"next"}},
                                    {"Cast", {"next"}, {"done"}, {{"to", 1}}},
                                    {"Cast", {"bound"}, {"all"}, {{"to", 1}}},
                                    {"Less", {"done", "all"}, {"more"}}}};
  return graph_on_vector({{"Size", {"x"}, {"count"}},
                          {"Cast", {"count"}, {"real_count"}, {{"to", 1}}},
                          {"Less", {"zero", "real_count"}, {"start"}},
                          {"Loop",
                           {"", "start", "0", "zero", "count", "ten"},
                           {"", "", "", "", "y"},
                           {{"body", graph_attribute(body)}}}});
}

CONFORMANCE_TEST(Loops, ACounterGivesTheTripsInAdvance) {
  expect_results(keras_loop(), {{on_x({1, 2, 3}), vector_of({1, 12, 123})},
                                {on_x({4}), vector_of({4})},
                                {on_x({}), vector_of({})}});
  EXPECT_EQ(to_string(import_graph(model_of(keras_loop())).outputs()[0]->shape()), "[n]");
}

TEST(Loops, ABodyIsFusedAndCarriesOnlyWhatChanges) {
  Graph graph = import_graph(model_of(keras_loop()));
  optimize(graph, {});
  const auto* loop = graph.outputs()[0]->defined_by<Loop>();
  ASSERT_NE(loop, nullptr);
  EXPECT_EQ(loop->carried, 2);
  EXPECT_NE(loop->body->outputs().back()->defined_by<Fusion>(), nullptr);
}

// Its elements are their own positions, so a linear resize gives the positions that it reads at.
CONFORMANCE_TEST(Resize, TakesAnySize) {
  OnnxGraph scaled = graph_on_vector({{"Resize", {"x", "", "scale"}, {"y"}, {{"mode", "linear"}}}});
  scaled.initializers["scale"] = floats({1}, {0.5});
  expect_results(scaled, {{{{"x", ramp({4})}}, vector_of({0.5, 2.5})},
                          {{{"x", ramp({7})}}, vector_of({0.5, 2.5, 4.5})},
                          {{{"x", ramp({1})}}, vector_of({})}});

  // The size is computed in reals, as exporters do.
  OnnxGraph sized = graph_on_vector(
      {{"Shape", {"x"}, {"shape"}},
       {"Cast", {"shape"}, {"real"}, {{"to", 1}}},
       {"Mul", {"real", "factor"}, {"product"}},
       {"Cast", {"product"}, {"size"}, {{"to", 7}}},
       {"Resize",
        {"x", "", "", "size"},
        {"y"},
        {{"mode", "linear"}, {"coordinate_transformation_mode", "align_corners"}}}});
  sized.initializers["factor"] = floats({}, {1.7});
  expect_results(sized, {{{{"x", ramp({2})}}, vector_of({0, 0.5, 1})},
                         {{{"x", ramp({3})}}, vector_of({0, 0.5, 1, 1.5, 2})},
                         {{{"x", ramp({1})}}, vector_of({0})}});
  Specializer specializer(source_of(model_of(sized)), {.reference = true});
  EXPECT_FALSE(specializer.general_variant()->waits_for_sizes());
}

TEST(Resize, AnOpenSizeIsScaledAsFloat32Would) {
  for (const float scale : {1.0F / 3, 0.7F, 0.35F, 1.0F / 300, 1.1F, 0.123456F, 1.0F / 41}) {
    OnnxGraph graph = graph_on_vector({{"Resize", {"x", "", "scale"}, {"y"}}});
    graph.initializers["scale"] = floats({1}, {scale});
    Engine engine(source_of(model_of(graph)), {.reference = true});
    for (std::int64_t size = 0; size <= 1000; ++size) {
      const auto binding = engine.bind({{"x", host_tensor(ElementType::kFloat32, {size})}});
      ASSERT_EQ(binding->output_shapes[0][0], std::floor(static_cast<float>(size) * scale))
          << size << " times " << scale;
      ASSERT_TRUE(binding->variant->facts.shapes.empty());
    }
  }
}

}  // namespace
}  // namespace fuseline
