#include "serialization/import/import.h"

#include <algorithm>
#include <limits>

#include "fuseline/graph_builder.h"
#include "graph/interpret.h"
#include "tests/serialization/support.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

// The names of the ops that are not constants.
std::vector<std::string> imported_ops(const Graph& graph) {
  std::vector<std::string> names;
  for (const Node* node : graph.nodes()) names.push_back(node->op().name());
  std::erase(names, "Constant");
  return names;
}

bool assumptions_hold(const Graph& graph, const Sizes& sizes) {
  return std::ranges::all_of(graph.assumptions(),
                             [&](const Dim& size) { return size.evaluate(sizes) >= 0; });
}

// Checks the model, which has the one output "y", on every back end.
void expect_gives(const Model& model, const std::vector<std::pair<Tensors, Tensor>>& calls) {
  std::vector<DataSet> data_sets;
  data_sets.reserve(calls.size());
  for (const auto& [inputs, y] : calls) {
    data_sets.push_back({absl::StrCat("call ", data_sets.size()), inputs, {{"y", y}}});
  }
  expect_passed(check_case(source_of(model), data_sets, configurations_of_test()));
}

TEST(Import, ShapeArithmeticStaysOutOfTheGraph) {
  GraphBuilder builder;
  const auto x = builder.input("x", ElementType::kFloat32, {"batch", "n", 8});
  const auto shape = builder.node("Shape", {x});
  const auto size = [&](int axis) {
    return builder.node("Gather", {shape, builder.integers({axis})});
  };
  const auto rows = builder.node("Mul", {size(0), size(1)});
  const auto half = builder.node("Div", {size(-1), builder.integers({2})});
  const auto target = builder.node("Concat", {rows, builder.integers({-1}), half}, {{"axis", 0}});
  builder.output("y", builder.node("Reshape", {x, target}));
  const Graph graph = import_graph(value_or_throw(builder.build()));
  EXPECT_THAT(imported_ops(graph), ElementsAre("Reshape"));
  EXPECT_EQ(to_string(graph.outputs()[0]->shape()), "[batch*n,2,4]");
}

TEST(Import, SizesThatMustBeEqualBecomeOne) {
  const Graph graph =
      import_graph(model_of({.inputs = {float_port("a", {"", "k"}), float_port("b", {"m", 4})},
                             .outputs = {{"y"}},
                             .nodes = {{"Add", {"a", "b"}, {"y"}}}}));
  EXPECT_EQ(to_string(graph.inputs()[0]->shape()), "[a.0,4]");
  EXPECT_EQ(graph.inputs()[0]->type(), graph.inputs()[1]->type());
}

// The standard's rule, spelled out.
std::vector<double> sliced_places(std::int64_t size, std::int64_t start, std::int64_t end,
                                  int step) {
  std::vector<double> places;
  if (size == 0) return places;
  start = std::clamp<std::int64_t>(start < 0 ? start + size : start, 0, step > 0 ? size : size - 1);
  end = std::clamp<std::int64_t>(end < 0 ? end + size : end, step > 0 ? 0 : -1,
                                 step > 0 ? size : size - 1);
  for (std::int64_t i = start; step > 0 ? i < end : i > end; i += step) {
    places.push_back(static_cast<double>(i));
  }
  return places;
}

TEST(Import, ASliceIsRightWhereverItsAssumptionsHold) {
  using Limits = std::numeric_limits<std::int64_t>;
  const Extents bounds = {Limits::min(),   -(1LL << 31), -3, -1, 0, 2,
                          (1LL << 31) - 1, Limits::max()};
  int general_runs = 0;
  const auto check = [&](std::int64_t start, std::int64_t end, int step) {
    const Model model = model_of({{float_port("x", {"n"})},
                                  {{"y"}},
                                  {{"start", int64s({1}, {start})},
                                   {"end", int64s({1}, {end})},
                                   {"step", int64s({1}, {step})}},
                                  {{"Slice", {"x", "start", "end", "", "step"}, {"y"}}}});
    const Graph general = import_graph(model);
    for (const std::int64_t n : {0, 1, 2, 3, 6}) {
      SCOPED_TRACE(absl::StrCat(start, ":", end, ":", step, " of ", n));
      const Tensor x = floats({n}, sliced_places(n, 0, n, 1));
      const std::vector<double> expected = sliced_places(n, start, end, step);
      EXPECT_EQ(reals_of(interpret(import_graph(model, {.shapes = {{"x", {n}}}}), {&x, 1}, {})[0]),
                expected);
      if (!assumptions_hold(general, {{"n", n}})) continue;
      EXPECT_EQ(reals_of(interpret(general, {&x, 1}, {{"n", n}})[0]), expected);
      if (n == 6) ++general_runs;
    }
  };
  for (const std::int64_t start : bounds) {
    for (const std::int64_t end : bounds) {
      for (const int step : {-2, -1, 1, 3}) check(start, end, step);
    }
  }
  EXPECT_GT(general_runs, 128) << "most slices of a long axis need no import of their own";
}

// y = x + x or y = -x.
OnnxGraph branching_graph(std::vector<OnnxNode> condition, std::vector<OnnxPort> inputs) {
  const OnnxGraph doubled = {.outputs = {{"sum"}}, .nodes = {{"Add", {"x", "x"}, {"sum"}}}};
  const OnnxGraph negated = {.outputs = {{"minus"}}, .nodes = {{"Neg", {"x"}, {"minus"}}}};
  condition.push_back(
      {"If",
       {"condition"},
       {"y"},
       {{"then_branch", graph_attribute(doubled)}, {"else_branch", graph_attribute(negated)}}});
  return {std::move(inputs),
          {{"y"}},
          {{"zero", floats({}, {0})}, {"rate", int64s({}, {16000})}},
          std::move(condition)};
}

TEST(Import, ASettingChoosesTheBranchInAdvance) {
  const Model model = model_of(branching_graph(
      {{"Equal", {"sr", "rate"}, {"condition"}}},
      {float_port("x", {"n"}), {"sr", ElementType::kInt64, std::vector<OnnxSize>()}}));
  EXPECT_THROW(import_graph(model), UnknownValues);
  EXPECT_THAT(imported_ops(import_graph(model, {.values = {{"sr", int64s({}, {16000})}}})),
              ElementsAre("Add"));
  EXPECT_THAT(imported_ops(import_graph(model, {.values = {{"sr", int64s({}, {8000})}}})),
              ElementsAre("Neg"));
}

CONFORMANCE_TEST(Import, TheDataChoosesTheBranch) {
  const Model model = model_of(branching_graph(
      {{"ReduceSum", {"x"}, {"total"}}, {"Greater", {"total", "zero"}, {"condition"}}},
      {float_port("x", {"n"})}));
  EXPECT_EQ(imported_ops(import_graph(model)).back(), "If");
  expect_gives(model, {{{{"x", floats({2}, {3, -1})}}, floats({2}, {6, -2})},
                       {{{"x", floats({2}, {-3, 1})}}, floats({2}, {3, -1})}});
}

CONFORMANCE_TEST(Import, TheDataEndsALoop) {
  const OnnxGraph body = {
      .inputs = {{"trip"}, {"go"}, {"value"}},
      .outputs = {{"more"}, {"next"}},
      .nodes = {{"Add", {"value", "x"}, {"next"}}, {"Less", {"next", "bound"}, {"more"}}}};
  const Model model =
      model_of({{float_port("x", {1})},
                {{"y"}},
                {{"bound", floats({}, {10})}},
                {{"Less", {"x", "bound"}, {"start"}},
                 {"Loop", {"", "start", "x"}, {"y"}, {{"body", graph_attribute(body)}}}}});
  EXPECT_EQ(imported_ops(import_graph(model)).back(), "Loop");
  expect_gives(model, {{{{"x", floats({1}, {3})}}, floats({1}, {12})},
                       {{{"x", floats({1}, {11})}}, floats({1}, {11})}});
}

CONFORMANCE_TEST(Import, AScanTakesAnyLength) {
  const OnnxGraph body = {.inputs = {{"sum"}, {"item"}},
                          .outputs = {{"next"}, {"next"}},
                          .nodes = {{"Add", {"sum", "item"}, {"next"}}}};
  const Model model = model_of({{float_port("x", {1, "n"})},
                                {{"y"}},
                                {{"zero", floats({1}, {0})}},
                                {{"Scan",
                                  {"zero", "x"},
                                  {"", "y"},
                                  {{"body", graph_attribute(body)},
                                   {"num_scan_inputs", 1},
                                   {"scan_input_axes", Extents{-1}},
                                   {"scan_input_directions", Extents{1}}}}}});
  EXPECT_EQ(to_string(import_graph(model).outputs()[0]->shape()), "[n,1]");
  expect_gives(model, {{{{"x", floats({1, 3}, {1, 2, 4})}}, floats({3, 1}, {4, 6, 7})},
                       {{{"x", floats({1, 0}, {})}}, floats({0, 1}, {})}});
}

TEST(Import, ALoopThatGrowsIsUnrolled) {
  const OnnxGraph body = {.inputs = {{"trip"}, {"go"}, {"list"}},
                          .outputs = {{"go"}, {"longer"}},
                          .nodes = {{"Concat", {"list", "x"}, {"longer"}, {{"axis", 0}}}}};
  const Model model =
      model_of({{float_port("x", {1}), {"count", ElementType::kInt64, std::vector<OnnxSize>()}},
                {{"y"}},
                {},
                {{"Loop", {"count", "", "x"}, {"y"}, {{"body", graph_attribute(body)}}}}});
  expect_gives(model,
               {{{{"x", floats({1}, {5})}, {"count", int64s({}, {2})}}, floats({3}, {5, 5, 5})}});
}

TEST(Import, FunctionsTakeAttributesAndCallEachOther) {
  const auto call = [](const char* function, const char* input, const char* output,
                       OnnxAttributes attributes) {
    return OnnxNode{function, {input}, {output}, std::move(attributes), "", "local"};
  };
  OnnxModel onnx = {
      .graph = {{float_port("x", {2})}, {{"y"}}, {}, {call("Twice", "x", "y", {{"first", 0.5F}})}},
      .opsets = {{"", 21}, {"local", 1}}};
  onnx.functions[{"local", "Leak", ""}] = {
      .body = {{{"x"}},
               {{"y"}},
               {},
               {{"LeakyRelu", {"x"}, {"y"}, {{"alpha", AttributeReference{"slope", 1}}}}}},
      .defaults = {{"slope", 0.25F}}};
  OnnxFunction& twice = onnx.functions[{"local", "Twice", ""}];
  twice.body = {{{"x"}},
                {{"y"}},
                {},
                {call("Leak", "x", "t", {{"slope", AttributeReference{"first", 1}}}),
                 call("Leak", "t", "y", {})}};
  const std::string bytes = serialize_model(onnx);
  expect_gives(value_or_throw(Model::from_bytes(std::as_bytes(std::span(bytes)))),
               {{{{"x", floats({2}, {-8, 3})}}, floats({2}, {-1, 3})}});

  twice.body.nodes.back().op = "Twice";
  EXPECT_THAT(failure_of([&] { import_graph(ModelAccess::create(onnx)); }),
              HasSubstr("nest deeper than the limit"));
}

TEST(Import, RefusesToLookUpRowsOfAScalar) {
  const OnnxGraph graph = {{float_port("x", {1, 1, 2, 4})},
                           {{"y"}},
                           {{"table", floats({}, {1})}, {"rows", int64s({1, 2}, {0, 0})}},
                           {{"RotaryEmbedding", {"x", "table", "table", "rows"}, {"y"}}}};
  const Model model = ModelAccess::create({.graph = graph, .opsets = {{"", 23}}});
  EXPECT_THAT(failure_of([&] { import_graph(model); }), HasSubstr("axis 0"));
}

TEST(Import, RefusesWhatCannotBeRight) {
  const auto failure = [](const char* op, const Tensor& second) {
    return failure_of([&] {
      import_graph(model_of({{float_port("x", {3})},
                             {{"y"}},
                             {{"c", second}},
                             {{op, {"x", "c"}, {"y"}, {}, "culprit"}}}));
    });
  };
  EXPECT_EQ(failure("Gather", int64s({2}, {0, 3})),
            "Gather 'culprit': index 3 is out of range for an axis of size 3");
  EXPECT_THAT(failure("Reshape", int64s({2}, {2, -1})), HasSubstr("cannot reshape"));
  EXPECT_THAT(failure("Expand", int64s({3}, {1LL << 40, 1LL << 40, 3})), HasSubstr("overflows"));
  EXPECT_THAT(failure("Pad", int64s({2}, {-(1LL << 62), -(1LL << 62) - 3})),
              HasSubstr("overflows"));
  EXPECT_THAT(failure("Expand", int64s({17}, Extents(17, 1))), HasSubstr("limit of 16"));
}

Tensor counting(Extents shape) {
  const std::int64_t count = element_count(shape);
  return floats(std::move(shape), sliced_places(count, 0, count, 1));
}

Model nearest_resize(double scale, const char* geometry, const char* rounding) {
  return model_of({{float_port("x", {"n"})},
                   {{"y"}},
                   {{"scale", floats({1}, {scale})}},
                   {{"Resize",
                     {"x", "", "scale"},
                     {"y"},
                     {{"coordinate_transformation_mode", geometry}, {"nearest_mode", rounding}}}}});
}

CONFORMANCE_TEST(Import, AFloat32ScaleStandsForItsRatio) {
  expect_gives(nearest_resize(1.0 / 3, "asymmetric", "floor"),
               {{{{"x", counting({12})}}, floats({4}, {0, 3, 6, 9})}});
  expect_gives(nearest_resize(1.0 / 6, "half_pixel", "round_prefer_ceil"),
               {{{{"x", counting({18})}}, floats({3}, {3, 9, 15})}});
}

// The standard's position is in / 2 * (1 - out / (scale * in)) + (i + 0.5) / scale - 0.5. Here it
// is a quotient of whole numbers, so each rounding is exact.
CONFORMANCE_TEST(Import, ASymmetricResizeRoundsItsTiesAsAsked) {
  for (const auto& [above, below] : {std::pair(3, 4), {3, 2}, {5, 4}}) {
    const std::int64_t unit = std::int64_t{2} * above;
    for (const auto& [rounding, nudge] : {std::pair<const char*, std::int64_t>("floor", 0),
                                          {"ceil", unit - 1},
                                          {"round_prefer_floor", unit / 2 - 1},
                                          {"round_prefer_ceil", unit / 2}}) {
      std::vector<std::pair<Tensors, Tensor>> calls;
      for (std::int64_t in = 3; in < 16; ++in) {
        const std::int64_t out = in * above / below;
        std::vector<double> places;
        for (std::int64_t i = 0; i < out; ++i) {
          const std::int64_t units = in * above - out * below + (2 * i + 1) * below - above;
          places.push_back(
              static_cast<double>(std::clamp<std::int64_t>((units + nudge) / unit, 0, in - 1)));
        }
        calls.push_back({{{"x", counting({in})}}, floats({out}, places)});
      }
      expect_gives(nearest_resize(1.0 * above / below, "half_pixel_symmetric", rounding), calls);
    }
  }
}

CONFORMANCE_TEST(Import, ASliceMayEndPastAnOpenAxis) {
  const Model model =
      model_of({{float_port("x", {"n"})},
                {{"y"}},
                {{"start", int64s({1}, {0})}, {"end", int64s({1}, {100})}, {"w", counting({3})}},
                {{"Slice", {"x", "start", "end"}, {"cut"}}, {"Mul", {"cut", "w"}, {"y"}}}});
  expect_gives(model, {{{{"x", floats({3}, {5, 6, 7})}}, floats({3}, {0, 6, 14})}});
  EXPECT_THAT(failure_of([&] { import_graph(model, {.shapes = {{"x", {4}}}}); }),
              HasSubstr("4 and 3"));
}

CONFORMANCE_TEST(Import, AnOpenSizeMayTurnOutToBeBroadcast) {
  const Model model = model_of({{float_port("x", {"n"})},
                                {{"y"}},
                                {{"two", counting({2})}, {"three", counting({3})}},
                                {{"Add", {"x", "two"}, {"a"}},
                                 {"Add", {"x", "three"}, {"b"}},
                                 {"Concat", {"a", "b"}, {"y"}, {{"axis", 0}}}}});
  expect_gives(model, {{{{"x", floats({1}, {5})}}, floats({5}, {5, 6, 5, 6, 7})}});
}

CONFORMANCE_TEST(Import, OneNameMayStandForSizesThatNoOpMatches) {
  const Model model = model_of({.inputs = {float_port("a", {"n"}), float_port("b", {"n"})},
                                .outputs = {{"y"}},
                                .nodes = {{"Concat", {"a", "b"}, {"y"}, {{"axis", 0}}}}});
  EXPECT_EQ(to_string(import_graph(model, {.size_names_differ = true}).outputs()[0]->shape()),
            "[a.0+b.0]");
  expect_gives(model, {{{{"a", counting({1})}, {"b", counting({2})}}, floats({3}, {0, 0, 1})},
                       {{{"a", counting({2})}, {"b", counting({2})}}, floats({4}, {0, 1, 0, 1})}});
}

// y stacks the rows of x, which the body takes with `take` at the index "at" that it carries.
Model counted_loop(std::vector<OnnxNode> take) {
  take.push_back({"Add", {"at", "one"}, {"next"}});
  take.push_back({"Less", {"next", "count"}, {"more"}});
  const OnnxGraph body = {.inputs = {{"trip"}, {"go"}, {"at"}},
                          .outputs = {{"more"}, {"next"}, float_port("row", {1, 2})},
                          .nodes = std::move(take)};
  return model_of(
      {{float_port("x", {"n", 2})},
       {{"y"}},
       {{"zero", int64s({1}, {0})}, {"one", int64s({1}, {1})}, {"shape", int64s({2}, {1, 2})}},
       {{"Shape", {"x"}, {"count"}, {{"end", 1}}},
        {"Less", {"zero", "count"}, {"start"}},
        {"Loop", {"count", "start", "zero"}, {"", "y"}, {{"body", graph_attribute(body)}}}}});
}

CONFORMANCE_TEST(Import, ALoopMayMakeNoTripOverAnEmptyInput) {
  for (const Model& model : {counted_loop({{"Gather", {"x", "at"}, {"row"}}}),
                             counted_loop({{"Slice", {"x", "at", "next"}, {"cut"}},
                                           {"Reshape", {"cut", "shape"}, {"row"}}})}) {
    expect_gives(model, {{{{"x", counting({0, 2})}}, counting({0, 1, 2})},
                         {{{"x", counting({2, 2})}}, counting({2, 1, 2})}});
  }
}

// All scores are equal, so the result is the mean of the values that the mask lets through.
CONFORMANCE_TEST(Import, AMaskOfOneKeyIsBroadcastInOpset23AndPaddedAfter) {
  for (const auto& [opset, mean] : {std::pair(23, 1.0), std::pair(24, 0.0)}) {
    for (const OnnxSize& keys : {OnnxSize(3), OnnxSize("keys")}) {
      const OnnxGraph graph = {{float_port("v", {1, 1, keys, 1})},
                               {{"y"}},
                               {{"q", floats({1, 1, 1, 1}, {0})}, {"mask", floats({1, 1}, {0})}},
                               {{"Attention", {"q", "v", "v", "mask"}, {"y"}}}};
      expect_gives(ModelAccess::create({.graph = graph, .opsets = {{"", opset}}}),
                   {{{{"v", counting({1, 1, 3, 1})}}, floats({1, 1, 1, 1}, {mean})}});
    }
  }
}

CONFORMANCE_TEST(Import, TheLogarithmOfATinyProbabilityIsFinite) {
  const auto log_of = [](const char* op, OnnxAttributes attributes) {
    return model_of({.inputs = {float_port("x", {2, 1})},
                     .outputs = {{"y"}},
                     .nodes = {{op, {"x"}, {"p"}, std::move(attributes)}, {"Log", {"p"}, {"y"}}}});
  };
  expect_gives(log_of("Softmax", {{"axis", 0}}),
               {{{{"x", floats({2, 1}, {0, 90})}}, floats({2, 1}, {-90, 0})},
                {{{"x", floats({2, 1}, {500, 0})}}, floats({2, 1}, {0, -500})}});
  expect_gives(log_of("Sigmoid", {}),
               {{{{"x", floats({2, 1}, {-95, 95})}}, floats({2, 1}, {-95, 0})}});
}

}  // namespace
}  // namespace fuseline
