// Ops that sample images or are lowered onto gathers and scatters, with open sizes.
// tests/python/test_standard_ops.py checks the lowerings themselves.
#include "fuseline/graph_builder.h"
#include "tests/serialization/support.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

using enum ElementType;

std::vector<InputSpec> image_sizes(const Tensors& values = {}) {
  return {{.sizes = {{"n", 2}, {"h", 9}, {"w", 14}}, .values = values},
          {.sizes = {{"n", 3}, {"h", 3}, {"w", 35}}, .values = values}};
}

CONFORMANCE_TEST(Sampling, Warps) {
  GraphBuilder graph;
  const auto x = graph.input("x", kFloat32, {"n", 3, "h", "w"});
  const auto theta = graph.input("theta", kFloat32, {"n", 2, 3});
  const auto grid = graph.node("AffineGrid", {theta, graph.node("Shape", {x})});
  for (const auto& [mode, padding] : {std::pair("linear", "zeros"), {"cubic", "reflection"}}) {
    graph.output(mode,
                 graph.node("GridSample", {x, grid}, {{"mode", mode}, {"padding_mode", padding}}));
  }
  expect_conforms(value_or_throw(graph.build()), image_sizes());
}

CONFORMANCE_TEST(Sampling, Regions) {
  GraphBuilder graph;
  const std::vector inputs = {graph.input("x", kFloat32, {"n", 5, "h", "w"}),
                              graph.input("rois", kFloat32, {"r", 4}),
                              graph.input("images", kInt64, {"r"})};
  for (const auto& [mode, ratio] : {std::pair("avg", 0), {"max", 2}}) {
    graph.output(mode,
                 graph.node("RoiAlign", inputs,
                            {{"mode", mode}, {"sampling_ratio", ratio}, {"output_width", 3}}));
  }
  const Tensor regions = floats({3, 4}, {0.3, 0.4, 7.2, 2.1, -3.2, 1.1, 20.9, 12.3, 2, 2, 2, 2});
  expect_conforms(value_or_throw(graph.build()), image_sizes({{"rois", regions}}));
}

CONFORMANCE_TEST(Sampling, RegionsInEachType) {
  for (const ElementType type : {kFloat16, kFloat32, kFloat64}) {
    GraphBuilder graph;
    graph.output(
        "y", graph.node("RoiAlign",
                        {graph.input("x", type, {"n", 19, "h", "w"}),
                         graph.input("rois", type, {"r", 4}), graph.input("images", kInt64, {"r"})},
                        {{"output_height", 7}, {"output_width", 5}}));
    const std::vector corners = {0.3, 0.4, 7.2, 2.1, 9.1, 8.3, 1.2, 0.7, -70.3, -91.1, 99.2, 83.7};
    expect_conforms(value_or_throw(graph.build()),
                    image_sizes({{"rois", tensor_of_reals(type, {3, 4}, corners)}}));
  }
}

// Such a region has up to 10^60 samples. Of the first one's 2^32, 25 lie on the image.
CONFORMANCE_TEST(Sampling, TheImageBoundsTheWorkOfARegion) {
  GraphBuilder graph;
  graph.output(
      "y", graph.node("RoiAlign", {graph.input("x", kFloat32, {1, 1, 4, 4}),
                                   graph.input("rois", kFloat32, {2, 4}), graph.integers({0, 0})}));
  constexpr double kFar = 0x1p15;
  const Tensors inputs = {{"x", floats({1, 1, 4, 4}, std::vector(16, 0x1p32))},
                          {"rois", floats({2, 4}, {0.5 - kFar, 0.5 - kFar, 0.5 + kFar, 0.5 + kFar,
                                                   -1e30, -1e30, 1e30, 1e30})}};
  const std::vector<DataSet> data_sets = {{"far", inputs, {{"y", floats({2, 1, 1, 1}, {25, 0})}}}};
  expect_passed(
      check_case(source_of(value_or_throw(graph.build())), data_sets, configurations_of_test()));
}

CONFORMANCE_TEST(Sampling, PoolsAndUnpools) {
  GraphBuilder graph;
  const auto x = graph.input("x", kFloat32, {"n", 3, "h", "w"});
  const auto pooled = graph.node_with_outputs(
      2, "MaxPool", {x}, {{"kernel_shape", {3, 3}}, {"strides", {2, 2}}, {"pads", {1, 1, 1, 1}}});
  graph.output("indices", pooled[1]);
  graph.output("y", graph.node("MaxUnpool", {pooled[0], pooled[1], graph.node("Shape", {x})},
                               {{"kernel_shape", {3, 3}}}));
  expect_conforms(value_or_throw(graph.build()), image_sizes());
}

CONFORMANCE_TEST(Sampling, FoldsColumns) {
  GraphBuilder graph;
  const auto x = graph.input("x", kFloat16, {"n", 18, 30});
  graph.output("y", graph.node("Col2Im", {x, graph.integers({5, 6}), graph.integers({3, 3})},
                               {{"pads", {1, 1, 1, 1}}}));
  expect_conforms(value_or_throw(graph.build()));
}

}  // namespace
}  // namespace fuseline
