// NonMaxSuppression and Unique, at the sizes where their kernels hand over to each other.
// tests/python/test_standard_ops.py checks what they mean against other implementations.
#include <limits>
#include <random>

#include "fuseline/graph_builder.h"
#include "tests/serialization/support.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

using enum ElementType;

constexpr double kNoValue = std::numeric_limits<double>::quiet_NaN();
constexpr double kLimitless = std::numeric_limits<double>::infinity();

// Each element is one of `choices`, so there are many ties.
Tensor drawn_from(const std::vector<double>& choices, const Extents& shape,
                  ElementType type = kFloat32) {
  std::mt19937 random(element_count(shape));
  std::vector<double> values(element_count(shape));
  for (double& value : values) value = choices[random() % choices.size()];
  return tensor_of_reals(type, shape, values);
}

// Tenths are inexact, so overlaps that should equal a threshold fall on either side of it.
std::vector<double> tenths_below(int end) {
  std::vector<double> values(end);
  for (int i = 0; i < end; ++i) values[i] = 0.1 * i;
  return values;
}

Model suppression_model(bool centered) {
  GraphBuilder graph;
  graph.output("y",
               graph.node("NonMaxSuppression",
                          {graph.input("boxes", kFloat32, {"images", "n", 4}),
                           graph.input("scores", kFloat32, {"images", "classes", "n"}),
                           graph.input("most", kInt64, {1}), graph.input("overlap", kFloat32, {1}),
                           graph.input("least", kFloat32, {1})},
                          {{"center_point_box", centered ? 1 : 0}}));
  return value_or_throw(graph.build());
}

struct Detections {
  Extents shape;  // Of the scores.
  std::int64_t most = std::numeric_limits<std::int64_t>::max();
  double overlap = 0.5;
  double least = -kLimitless;
  std::vector<double> coordinates = tenths_below(16);  // In any order, so corners are flipped.
  std::vector<double> scores = tenths_below(500);

  [[nodiscard]] InputSpec spec() const {
    return {.values = {{"boxes", drawn_from(coordinates, {shape[0], shape[2], 4})},
                       {"scores", drawn_from(scores, shape)},
                       {"most", int64s({1}, {most})},
                       {"overlap", floats({1}, {overlap})},
                       {"least", floats({1}, {least})}}};
  }
};

void expect_suppression_conforms(const std::vector<Detections>& cases) {
  std::vector<InputSpec> specs;
  for (const Detections& one : cases) specs.push_back(one.spec());
  for (const bool centered : {false, true}) expect_conforms(suppression_model(centered), specs);
}

CONFORMANCE_TEST(Suppression, FewBoxes) {
  expect_suppression_conforms({{{1, 1, 1}},
                               {{2, 3, 33}},
                               {.shape = {3, 400, 20}, .most = 4, .overlap = 0.25, .least = 20},
                               {.shape = {1, 2, 70}, .overlap = 0},
                               {.shape = {1, 2, 70}, .most = 0},
                               {{0, 2, 70}},
                               {{2, 0, 70}}});
}

CONFORMANCE_TEST(Suppression, SeveralRoundsAndTiles) {
  expect_suppression_conforms({{{1, 2, 4500}},
                               {.shape = {2, 1, 3000}, .most = 300, .overlap = 0.75},
                               {.shape = {1, 1, 3000}, .least = 20},
                               {.shape = {1, 1, 2100}, .overlap = 1},
                               {.shape = {1, 3, 2100}, .most = 100, .overlap = 0.1}});
}

// The NaNs sort first, and fill more than a tile.
CONFORMANCE_TEST(Suppression, ValuesThatAreNotFinite) {
  std::vector<double> coordinates = tenths_below(40);
  coordinates.insert(coordinates.end(), {kNoValue, kLimitless, -kLimitless, 1e30});
  const std::vector scores = {kNoValue, -kNoValue, kLimitless, -kLimitless, 0.0, -0.0};
  expect_suppression_conforms(
      {{.shape = {1, 1, 3500}, .coordinates = coordinates, .scores = scores},
       {.shape = {1, 1, 50}, .overlap = kNoValue},
       {.shape = {1, 1, 50}, .least = kNoValue}});
}

// With one output, the sort of a vector keeps no positions.
void expect_unique_conforms(ElementType type, const std::vector<Extents>& shapes) {
  std::vector<double> choices = {0, 1, 2, 100};
  if (is_real(type)) choices.insert(choices.end(), {-0.0, -1.5, kNoValue, kLimitless});
  std::vector<InputSpec> specs;
  for (const Extents& shape : shapes) {
    specs.push_back({.values = {{"x", drawn_from(choices, shape, type)}}});
  }
  GraphBuilder graph;
  const auto x = graph.input("x", type, {"n", "m"});
  graph.output("values", graph.node("Unique", {x}));
  for (const auto& [axis, sorted] : {std::pair(0, 1), {1, 0}}) {
    const auto results =
        graph.node_with_outputs(4, "Unique", {x}, {{"axis", axis}, {"sorted", sorted}});
    for (int i = 0; i < 4; ++i) graph.output(absl::StrCat("y", axis, i), results[i]);
  }
  expect_conforms(value_or_throw(graph.build()), specs, {.allow_nan = true});
}

CONFORMANCE_TEST(Unique, ElementsRowsAndColumns) {
  for (const ElementType type : {kFloat16, kInt64}) {
    expect_unique_conforms(type, {{1, 1}, {2, 64}, {1501, 3}, {0, 3}});
  }
}

}  // namespace
}  // namespace fuseline
