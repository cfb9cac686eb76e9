#include "tools/conformance/harness.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "absl/strings/match.h"
#include "graph/host_tensor.h"
#include "ops/builder.h"
#include "tests/support/conformance.h"
#include "tools/conformance/compare.h"
#include "tools/conformance/guarded_buffer.h"

namespace fuseline {
namespace {

Tensors single_output(const std::vector<double>& values, ElementType type = ElementType::kFloat32) {
  return {{"y", tensor_of_reals(type, {std::ssize(values)}, values)}};
}

Graph unary_graph(PointwiseKind kind) {
  Graph graph;
  Value* x = graph.add_input("x", {ElementType::kFloat32, {Dim::symbol("b"), Dim::symbol("n")}});
  graph.add_output("y", Builder(graph).pointwise(kind, {x}));
  return graph;
}

std::vector<Outcome> check_on_host(const GraphSource& source, const Tensors& stored = {}) {
  const std::vector<DataSet> data = {{"data", make_inputs(source, {}), stored}};
  return check_case(source, data, host_configurations());
}

TEST(Compare, ErrorIsAShareOfTheLargestMagnitude) {
  const Tensors expected = single_output({100, 0});
  EXPECT_EQ(compare(single_output({100, 0.009}), expected, {}).fault, "");
  EXPECT_EQ(compare(single_output({100, 0.5}), expected, {}).fault,
            "output 'y' has 0.5 at [1], expected 0; 1 of 2 elements are wrong "
            "(error 5.00e-03, tolerance 1e-04)");
  EXPECT_EQ(compare(single_output({100, 0.5}), expected, {.fast = true}).fault, "");
  EXPECT_NE(compare(single_output({100, 1.5}), expected, {.fast = true}).fault, "");
}

TEST(Compare, NanPassesOnlyOnRequestAndWhereExpected) {
  const Tensors nan = single_output({1, std::nan("")});
  EXPECT_NE(compare(nan, nan, {}).fault, "");
  EXPECT_EQ(compare(nan, nan, {.allow_nan = true}).fault, "");
  EXPECT_NE(compare(nan, single_output({1, 0}), {.allow_nan = true}).fault, "");
}

TEST(Compare, InfinityDoesNotWidenTheTolerance) {
  const double infinity = std::numeric_limits<double>::infinity();
  EXPECT_EQ(compare(single_output({infinity, 1}), single_output({infinity, 1}), {}).fault, "");
  EXPECT_NE(compare(single_output({infinity, 2}), single_output({infinity, 1}), {}).fault, "");
}

TEST(Compare, IntegersTypesAndShapesMustBeEqual) {
  const Tensors expected = single_output({1e6, 1}, ElementType::kInt64);
  EXPECT_NE(compare(single_output({1e6, 2}, ElementType::kInt64), expected, {}).fault, "");
  EXPECT_EQ(compare(single_output({1e6}), expected, {}).fault,
            "output 'y' is float32[1], expected int64[2]");
  EXPECT_EQ(compare({}, expected, {}).fault, "output 'y' is missing");
}

TEST(GuardedBuffer, SeesAWriteOnEitherSide) {
  for (const int index : {-1, 3}) {
    const GuardedBuffer buffer(host_tensor(ElementType::kFloat32, {3}), Device::kCpu,
                               GuardedBuffer::Fit::kMisaligned);
    auto* data = static_cast<float*>(buffer.tensor().data());
    data[0] = data[2] = 0;
    EXPECT_TRUE(buffer.guards_hold());
    data[index] = 0;
    EXPECT_FALSE(buffer.guards_hold());
  }
}

TEST(Harness, FailsAConfigurationThatComputesSomethingElse) {
  GraphSource source = source_of(unary_graph(PointwiseKind::kTanh));
  int imports = 0;  // The first makes the inputs, and the second is the baseline's.
  source.import = [&](const InputFacts&) {
    return unary_graph(++imports == 4 ? PointwiseKind::kErf : PointwiseKind::kTanh);
  };
  for (const Outcome& outcome : check_on_host(source)) {
    EXPECT_EQ(outcome.verdict,
              outcome.configuration == "cpu fused" ? Verdict::kFailed : Verdict::kPassed);
  }
}

TEST(Harness, StoredOutputsCatchWhatAllBackEndsShare) {
  const Tensors stored = {{"y", random_tensor(ElementType::kFloat32, {2, 16}, 9)}};
  const Outcome outcome = check_on_host(source_of(unary_graph(PointwiseKind::kTanh)), stored).at(0);
  EXPECT_EQ(outcome.verdict, Verdict::kFailed);
  EXPECT_TRUE(absl::StartsWith(outcome.message, "data: against the stored outputs"));
}

TEST(Harness, NanOnBothSidesFails) {
  EXPECT_EQ(check_on_host(source_of(unary_graph(PointwiseKind::kLog))).at(0).verdict,
            Verdict::kFailed);
}

TEST(Harness, CountsUnsupportedApart) {
  GraphSource source = source_of(unary_graph(PointwiseKind::kTanh));
  source.import = [](const InputFacts&) -> Graph { unsupported("no such op"); };
  EXPECT_EQ(check_on_host(source).at(0).verdict, Verdict::kUnsupported);
}

CONFORMANCE_TEST(Harness, PassesACorrectGraph) {
  expect_conforms(unary_graph(PointwiseKind::kTanh));
}

}  // namespace
}  // namespace fuseline
