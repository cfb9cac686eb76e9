// Small models that ask for far too much. Each is imported under caps on memory and time.
#include <sys/resource.h>

#include <iostream>
#include <numeric>

#include "graph/interpret.h"
#include "tests/serialization/support.h"
#include "tests/support/resources.h"

namespace fuseline {
namespace {

[[noreturn]] void import_under_caps(const OnnxModel& model) {
  const auto cap = [](auto resource, rlim_t most) {
    const rlimit limit = {most, most};
    if (!kIsSanitized && setrlimit(resource, &limit) != 0) std::abort();
  };
  cap(RLIMIT_AS, process_memory().mapped_bytes + (2LL << 30));
  cap(RLIMIT_CPU, 30);
  std::cerr << failure_of([&] { import_graph(ModelAccess::create(model)); });
  std::_Exit(0);
}

void expect_import_says(const char* message, const OnnxModel& model) {
  EXPECT_EXIT(import_under_caps(model), testing::ExitedWithCode(0), HasSubstr(message));
}

void expect_import_says(const char* message, const OnnxGraph& graph) {
  expect_import_says(message, OnnxModel{.graph = graph, .opsets = {{"", 21}}});
}

// Appends `count` times the nodes of `step`, which reads "in" and gives "out", from "v0" to "y".
OnnxGraph with_repeated(OnnxGraph graph, int count, const std::vector<OnnxNode>& step) {
  for (int i = 0; i < count; ++i) {
    const auto rename = [&](std::string& name) {
      if (graph.initializers.contains(name)) return;
      name = name == "in"    ? absl::StrCat("v", i)
             : name == "out" ? absl::StrCat("v", i + 1)
                             : absl::StrCat(name, i);
    };
    for (OnnxNode node : step) {
      std::ranges::for_each(node.inputs, rename);
      std::ranges::for_each(node.outputs, rename);
      graph.nodes.push_back(std::move(node));
    }
  }
  graph.nodes.push_back({"Identity", {absl::StrCat("v", count)}, {"y"}});
  graph.outputs = {{"y"}};
  return graph;
}

// Calls `body`, which gives "y" from "x", 10 to the power of `levels` times.
OnnxModel with_nested_calls(const OnnxNode& body, int levels) {
  const auto calling = [](int level, int count) {
    const OnnxNode call = {absl::StrCat("F", level), {"in"}, {"out"}, {}, "", "local"};
    return with_repeated({.inputs = {float_port("v0", {1})}}, count, {call});
  };
  OnnxModel model = {.graph = calling(levels, 1), .opsets = {{"", 21}, {"local", 1}}};
  model.functions[{"local", "F0", ""}].body = {{{"x"}}, {{"y"}}, {}, {body}};
  for (int level = 1; level <= levels; ++level) {
    model.functions[{"local", absl::StrCat("F", level), ""}].body = calling(level - 1, 10);
  }
  return model;
}

TEST(Limits, CallsThatMultiply) {
  expect_import_says("limit of 1000000 nodes", with_nested_calls({"Identity", {"x"}, {"y"}}, 20));
}

TEST(Limits, FewNodesThatBecomeMany) {
  const OnnxNode sum = {"Sum", std::vector<std::string>(100'000, "x"), {"y"}};
  expect_import_says("limit of 1000000 nodes", with_nested_calls(sum, 5));
}

TEST(Limits, SubgraphsThatNest) {
  const auto nested = [](int depth) {
    OnnxGraph graph = {.outputs = {{"x"}}};
    for (int level = 0; level < depth; ++level) {
      graph = {.outputs = {{"y"}},
               .nodes = {{"If", {"yes"}, {"y"}, {{"then_branch", graph_attribute(graph)}}}}};
    }
    graph.inputs = {float_port("x", {1})};
    graph.initializers["yes"] = tensor_of_integers(ElementType::kBool, {}, Extents{1});
    return graph;
  };
  expect_import_says("no error", nested(24));
  expect_import_says("nest deeper than the limit of 24", nested(25));
}

TEST(Limits, ConstantsThatDouble) {
  const std::vector<OnnxNode> step = {{"Cast", {"in"}, {"truths"}, {{"to", 9}}},
                                      {"Cast", {"truths"}, {"ones"}, {{"to", 2}}},
                                      {"Concat", {"in", "ones"}, {"out"}, {{"axis", 0}}}};
  const Tensor two = tensor_of_integers(ElementType::kUInt8, {1}, Extents{2});
  expect_import_says("the constants that the model computes pass the limit",
                     with_repeated({.initializers = {{"v0", two}}}, 50, step));
}

TEST(Limits, AConstantJoinedToItselfIsNotComputed) {
  expect_import_says("no error", with_repeated({.initializers = {{"v0", floats({1}, {1})}}}, 50,
                                               {{"Concat", {"in", "in"}, {"out"}, {{"axis", 0}}}}));
}

TEST(Limits, AWindowOverAConstantIsNotComputed) {
  constexpr std::int64_t kTaps = 1 << 30;
  const OnnxAttributes window = {{"kernel_shape", Extents{kTaps}},
                                 {"pads", Extents{kTaps - 1, 1000}}};
  expect_import_says("no error", OnnxGraph{.outputs = {{"y"}},
                                           .initializers = {{"x", floats({1, 1, 1}, {1})}},
                                           .nodes = {{"MaxPool", {"x"}, {"y"}, window}}});
}

TEST(Limits, AnEmptyTensorWithLongAxes) {
  const auto softmax_of = [](const Extents& shape) {
    return OnnxGraph{.outputs = {{"y"}},
                     .initializers = {{"shape", int64s({3}, shape)}},
                     .nodes = {{"ConstantOfShape", {"shape"}, {"x"}}, {"Softmax", {"x"}, {"y"}}}};
  };
  expect_import_says("no error", softmax_of({0, 1, 1LL << 50}));
  expect_import_says("not a possible shape", softmax_of({0, 1LL << 50, 1LL << 50}));
  expect_import_says("overflows", OnnxGraph{.inputs = {float_port("y", {0, 1LL << 50, 1LL << 50})},
                                            .outputs = {{"y"}}});
}

TEST(Limits, AWindowWhoseSpanOverflows) {
  const OnnxAttributes window = {{"auto_pad", "SAME_UPPER"}, {"dilations", Extents{1 << 30}}};
  expect_import_says("[0,1,1099511627776] are not a possible window",
                     OnnxGraph{{float_port("x", {1, 1, 4})},
                               {{"y"}},
                               {{"w", floats({0, 1, 1LL << 40}, {})}},
                               {{"Conv", {"x", "w"}, {"y"}, window}}});
}

TEST(Limits, AListOfAxes) {
  Extents axes(1'000'000);
  std::iota(axes.begin(), axes.end(), 0);
  expect_import_says("1000000 axes pass the limit of 16",
                     OnnxGraph{{float_port("x", {1})},
                               {{"y"}},
                               {{"axes", int64s({std::ssize(axes)}, axes)}},
                               {{"Unsqueeze", {"x", "axes"}, {"y"}}}});
}

// Such a model is imported for each shape instead, and still gives the right result.
TEST(Limits, ASizeWhoseFormulaDoubles) {
  const OnnxGraph start = {.inputs = {float_port("x", {"n"})},
                           .initializers = {{"three", int64s({}, {3})}},
                           .nodes = {{"Size", {"x"}, {"v0"}}}};
  const std::vector<std::vector<OnnxNode>> steps = {
      {{"Mul", {"in", "in"}, {"out"}}},
      {{"Div", {"in", "three"}, {"third"}}, {"Max", {"in", "third"}, {"out"}}}};
  for (const std::vector<OnnxNode>& step : steps) {
    const OnnxGraph graph = with_repeated(start, 100, step);
    expect_import_says("too intricate", graph);
    const Tensor x = floats({1}, {0});
    const Graph fixed = import_graph(model_of(graph), {.shapes = {{"x", {1}}}});
    EXPECT_THAT(integers_of(interpret(fixed, {&x, 1}, {})[0]), ElementsAre(1));
  }
}

}  // namespace
}  // namespace fuseline
