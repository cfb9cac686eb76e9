// The random ops: their distributions, and which draws differ and which repeat.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>

#include "backends/device.h"
#include "runtime/engine.h"
#include "serialization/export/export.h"
#include "tests/serialization/support.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

using Draws = std::vector<double>;

constexpr std::int64_t kDraws = 1 << 16;

Engine drawing_engine(const Model& model, std::optional<std::uint64_t> seed = {}) {
  EngineOptions options = engine_options({}, find_target(device_of_test()));
  options.backend.random_keys = std::make_shared<RandomKeys>(seed);
  return {source_of(model), options};
}

Model model_drawing(const std::string& op, OnnxAttributes attributes, std::int64_t count = kDraws) {
  attributes["shape"] = Extents{count};
  return model_of({.outputs = {{"y"}}, .nodes = {{op, {}, {"y"}, std::move(attributes)}}});
}

Draws next_draws(Engine& engine) { return reals_of(engine.run({}).at("y")); }

Draws first_draws(const Model& model, std::optional<std::uint64_t> seed = 1) {
  Engine engine = drawing_engine(model, seed);
  return next_draws(engine);
}

// Kolmogorov and Smirnov's test, which a right generator fails for one seed in 1,500.
void expect_distribution(Draws draws, double (*cumulative)(double)) {
  std::ranges::sort(draws);
  const auto count = static_cast<double>(draws.size());
  double distance = 0;
  for (std::size_t i = 0; i < draws.size(); ++i) {
    distance = std::max(distance, std::fabs(cumulative(draws[i]) - static_cast<double>(i) / count));
  }
  EXPECT_LT(distance, 2 / std::sqrt(count));
}

// Of standard normal draws.
void expect_uncorrelated(std::span<const double> a, std::span<const double> b) {
  double sum = 0;
  for (std::size_t i = 0; i < b.size(); ++i) sum += a[i] * b[i];
  EXPECT_LT(std::fabs(sum), 4 * std::sqrt(b.size()));
}

double share_of(const Draws& draws, double value) {
  return static_cast<double>(std::ranges::count(draws, value)) / static_cast<double>(draws.size());
}

CONFORMANCE_TEST(RandomOps, HaveTheirDistributions) {
  for (const ElementType type : {ElementType::kFloat32, ElementType::kFloat64}) {
    const std::int64_t code = onnx_code_of(type);
    expect_distribution(first_draws(model_drawing("RandomUniform",
                                                  {{"dtype", code}, {"low", -1.F}, {"high", 3.F}})),
                        [](double x) { return (x + 1) / 4; });
    expect_distribution(first_draws(model_drawing(
                            "RandomNormal", {{"dtype", code}, {"mean", 5.F}, {"scale", 2.F}})),
                        [](double x) { return std::erfc((5 - x) / 2 / std::numbers::sqrt2) / 2; });
  }
}

CONFORMANCE_TEST(RandomOps, UniformHalvesStayBelowTheirBound) {
  for (const ElementType type : {ElementType::kFloat16, ElementType::kBFloat16}) {
    const Draws draws = first_draws(
        model_drawing("RandomUniform",
                      {{"dtype", std::int64_t{onnx_code_of(type)}}, {"low", 3.F}, {"high", 4.F}}));
    EXPECT_EQ(std::ranges::min(draws), 3);
    EXPECT_THAT(std::ranges::max(draws), AllOf(testing::Gt(3.9), testing::Lt(4)));
  }
}

CONFORMANCE_TEST(RandomOps, ChoicesHaveTheirChances) {
  const Tensor scores = floats({1, 4}, {100 + std::log(3.0), -HUGE_VAL, 100, -HUGE_VAL});
  Engine engine = drawing_engine(
      model_of({.outputs = {{"classes"}, {"coins"}, {"thinned"}},
                .initializers = {{"scores", scores},
                                 {"chances", floats({kDraws}, Draws(kDraws, 0.125))},
                                 {"ratio", floats({}, {0.75})},
                                 {"yes", tensor_of_reals(ElementType::kBool, {}, Draws{1})}},
                .nodes = {{"Multinomial", {"scores"}, {"classes"}, {{"sample_size", kDraws}}},
                          {"Bernoulli", {"chances"}, {"coins"}},
                          {"Dropout", {"chances", "ratio", "yes"}, {"thinned"}}}}),
      1);
  const Tensors results = engine.run({});
  const Draws classes = reals_of(results.at("classes"));
  EXPECT_NEAR(share_of(classes, 0), 0.75, 0.01);
  EXPECT_EQ(share_of(classes, 0) + share_of(classes, 2), 1);
  EXPECT_NEAR(share_of(reals_of(results.at("coins")), 1), 0.125, 0.01);
  EXPECT_NEAR(share_of(reals_of(results.at("thinned")), 0), 0.75, 0.01);
  EXPECT_NEAR(share_of(reals_of(results.at("thinned")), 0.5), 0.25, 0.01);
}

// On a GPU, the later calls are replayed as a graph.
CONFORMANCE_TEST(RandomOps, AreFreshInEachCallAndRepeatUnderASeed) {
  const Model model = model_drawing("RandomNormal", {});
  Engine engine = drawing_engine(model, 7);
  Engine twin = drawing_engine(model, 7);
  const Tensors into = {{"y", allocate_tensor(ElementType::kFloat32, {kDraws}, engine.device())}};
  Draws before = first_draws(model, 8);
  for (int call = 0; call < 5; ++call) {
    const Draws draws = next_draws(engine);
    twin.run({}, into);
    EXPECT_EQ(draws, reals_of(copy_of(into.at("y"), Device::kCpu)));
    expect_uncorrelated(draws, before);
    expect_uncorrelated(draws, std::span(draws).subspan(1));
    before = draws;
  }
  EXPECT_NE(first_draws(model, std::nullopt), first_draws(model, std::nullopt));
}

CONFORMANCE_TEST(RandomOps, TheSeedOfANodeOverridesTheSessions) {
  const Model model = model_drawing("RandomUniform", {{"seed", 3.F}}, 8);
  Engine engine = drawing_engine(model);
  const Draws draws = next_draws(engine);
  EXPECT_EQ(draws, first_draws(model));
  EXPECT_NE(draws, next_draws(engine));
  EXPECT_NE(draws, first_draws(model_drawing("RandomUniform", {{"seed", 4.F}}, 8)));
}

// Two equal nodes, and two equal loops, in each trip of which a branch draws.
Model model_drawing_everywhere(std::int64_t trips) {
  const OnnxAttributes one = {{"shape", Extents{1}}, {"dtype", std::int64_t{11}}};
  const OnnxAttribute branch =
      graph_attribute({.outputs = {{"drawn"}}, .nodes = {{"RandomUniform", {}, {"drawn"}, one}}});
  const OnnxAttribute body = graph_attribute(
      {.inputs = {{"trip"}, {"go"}},
       .outputs = {{"go"}, {"row"}},
       .nodes = {
           {"If", {"positive"}, {"row"}, {{"then_branch", branch}, {"else_branch", branch}}}}});
  return model_of({.inputs = {float_port("x", {})},
                   .outputs = {{"a"}, {"b"}, {"c"}, {"d"}},
                   .initializers = {{"trips", int64s({}, {trips})}, {"zero", floats({}, {0})}},
                   .nodes = {{"RandomUniform", {}, {"a"}, one},
                             {"RandomUniform", {}, {"b"}, one},
                             {"Less", {"zero", "x"}, {"positive"}},
                             {"Loop", {"trips", ""}, {"c"}, {{"body", body}}},
                             {"Loop", {"trips", ""}, {"d"}, {{"body", body}}}}});
}

CONFORMANCE_TEST(RandomOps, NoTwoNodesOrTripsDrawAlike) {
  for (const std::int64_t trips : {3, 40}) {
    Engine engine = drawing_engine(model_drawing_everywhere(trips), 1);
    std::set<double> seen;
    for (int call = 0; call < 2; ++call) {
      for (const auto& [name, tensor] : engine.run({{"x", floats({}, {1})}})) {
        for (const double draw : reals_of(tensor)) seen.insert(draw);
      }
    }
    EXPECT_EQ(std::ssize(seen), 2 * (2 + 2 * trips));
  }
}

CONFORMANCE_TEST(RandomOps, AreTheSameOnEveryBackEnd) {
  expect_conforms(model_of({.inputs = {float_port("x", {"n", "m"})},
                            .outputs = {{"noisy"}, {"uniform"}},
                            .nodes = {{"RandomNormalLike", {"x"}, {"noise"}},
                                      {"Add", {"x", "noise"}, {"noisy"}},
                                      {"RandomUniformLike", {"x"}, {"uniform"}}}}),
                  {{.sizes = {{"n", 3}, {"m", 1001}}}, {.sizes = {{"n", 0}, {"m", 5}}}});
  expect_conforms(model_drawing_everywhere(40));
}

TEST(RandomOps, StayRandomWhenExported) {
  const std::string bytes = export_onnx(import_graph(model_drawing("RandomUniform", {})));
  Engine engine =
      drawing_engine(value_or_throw(Model::from_bytes(std::as_bytes(std::span(bytes)))), 1);
  const Draws draws = next_draws(engine);
  expect_distribution(draws, [](double x) { return x; });
  EXPECT_NE(draws, next_draws(engine));
}

}  // namespace
}  // namespace fuseline
