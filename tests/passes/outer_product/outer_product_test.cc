#include <gmock/gmock.h>

#include <cmath>

#include "graph/host_tensor.h"
#include "graph/print.h"
#include "ops/contract.h"
#include "passes/outer_product/body.h"
#include "runtime/engine.h"
#include "tests/passes/projection/support.h"
#include "tests/support/conformance.h"
#include "tests/support/live_weights.h"
#include "tests/support/msa_blocks.h"
#include "tests/support/sketch.h"

namespace fuseline {
namespace {

std::int64_t outer_product_fusions(const Graph& graph) {
  const Graph fused = optimized_for_h100(graph);
  return std::ranges::count_if(fused.nodes(), [](const Node* node) {
    return fusion_body(*node, kOuterProductFusion) != nullptr;
  });
}

// `between` takes the flattened outer products to the operand of the projection.
template <class Between>
void project_outer_products(Sketch& sketch, Between between) {
  constexpr ElementType kType = ElementType::kFloat16;
  Value* lhs = sketch.input(kType, {5, sketch.n, 16});
  Value* rhs = sketch.input(kType, {5, sketch.m, 16});
  Value* outer = sketch.emit(Contract{"sic", "sjd", "ijcd"}, {lhs, rhs});
  Value* flat = sketch.reshape(outer, {sketch.n, sketch.m, 256});
  sketch.output(
      sketch.project(between(flat), sketch.constant(random_tensor(kType, {256, 6}, 1, 0.05))));
}

CONFORMANCE_TEST(OuterProduct, TakesItsDivisionBiasAndResidual) {
  const Graph graph = outer_product_mean_graph({.channels = 8, .is_mixed = true});
  const Graph fused = optimized_for_h100(graph);
  EXPECT_NE(fusion_body(*fused.outputs()[0]->producer(), kOuterProductFusion), nullptr)
      << to_string(fused);
  expect_conforms(graph, {alignment_of(2, 5, 3), alignment_of(1, 0, 2)});
  expect_conforms_live(graph, {alignment_of(1, 4, 3)}, {.is_mixed = true});
}

CONFORMANCE_TEST(OuterProduct, TakesOperandsInAnyOrder) {
  const Graph graph =
      outer_product_mean_graph({.lhs_width = 16, .channels = 8, .is_transposed = true});
  EXPECT_EQ(outer_product_fusions(graph), 1);
  expect_conforms(graph, {alignment_of(2, 5, 3)});
}

CONFORMANCE_TEST(OuterProduct, TakesUnequalSidesWithNoBatch) {
  Sketch sketch;
  project_outer_products(sketch, [&](Value* flat) {
    return sketch.mul(sketch.input(flat->element(), {sketch.n, 1, 1}), flat);
  });
  EXPECT_EQ(outer_product_fusions(sketch.graph()), 1);
  sketch.check({{3, 19}, {1, 1}});
}

CONFORMANCE_TEST(OuterProduct, StaysApartFromWhatDoesNotCommuteWithTheProjection) {
  using Between = Value* (*)(Sketch&, Value*);
  for (const Between between : std::initializer_list<Between>{
           [](Sketch& sketch, Value* flat) { return sketch.apply(PointwiseKind::kRelu, flat); },
           [](Sketch& sketch, Value* flat) {
             return sketch.mul(flat, sketch.input(flat->element(), {1, 1, 256}));
           },
           [](Sketch& sketch, Value* flat) {
             return sketch.add(flat, sketch.input(flat->element(), {sketch.n, sketch.m, 1}));
           },
           [](Sketch& sketch, Value* flat) {
             sketch.output(flat);
             return flat;
           }}) {
    Sketch sketch;
    project_outer_products(sketch, [&](Value* flat) { return between(sketch, flat); });
    EXPECT_EQ(outer_product_fusions(sketch.graph()), 0);
    sketch.check({{2, 3}});
  }
}

TEST(OuterProduct, RemarksOnWhatNoKernelTakes) {
  const auto remarks_on = [](const OuterProductForm& form) {
    Graph graph = outer_product_mean_graph(form);
    std::string text;
    for (const Remark& remark : optimize(graph, {.target = Target::h100()})) text += remark.text;
    return text;
  };
  EXPECT_THAT(remarks_on({.type = ElementType::kFloat32}), testing::HasSubstr("16-bit type"));
  EXPECT_THAT(remarks_on({.lhs_width = 8}), testing::HasSubstr("with a side of 8"));
  EXPECT_THAT(remarks_on({.channels = 7}), testing::HasSubstr("odd width"));
}

CONFORMANCE_TEST(SumOfProducts, IsAMatmulOnlyIfEachFactorIsBroadcast) {
  const auto is_raised = [](const Shape& lhs, const Shape& rhs) {
    Sketch sketch;
    Value* first = sketch.input(ElementType::kFloat32, lhs);
    Value* products = sketch.mul(first, sketch.input(ElementType::kFloat32, rhs));
    sketch.output(sketch.reduce(ReduceKind::kSum, products, {1}));
    sketch.check({{3, 70}});
    return to_string(sketch.optimized(Target::h100())).find("Contract") != std::string::npos;
  };
  const Dim n = Dim::symbol("n");
  const Dim m = Dim::symbol("m");
  EXPECT_TRUE(is_raised({2, m, n, 1}, {2, m, 1, 5}));
  EXPECT_FALSE(is_raised({2, m, n, 5}, {2, m, 1, 5}));
  EXPECT_FALSE(is_raised({2, m, n, 1}, {2, 1, 1, 5}));
  EXPECT_FALSE(is_raised({2, 3, n, 1}, {2, 3, 1, 5}));
}

// It is large enough for TF32, and its factors are positive, so that no terms cancel.
TEST(SumOfProducts, KeepsThePrecisionOfEachResultAtAnyMagnitudeOnGpu) {
  REQUIRE_GPU();
  constexpr std::int64_t kSide = 256;
  Sketch sketch;
  Value* rows = sketch.input(ElementType::kFloat32, {kSide, kSide, 1});
  Value* columns = sketch.input(ElementType::kFloat32, {kSide, 1, kSide});
  sketch.output(sketch.reduce(ReduceKind::kSum, sketch.mul(rows, columns), {0}));

  // A factor is a term's value times its row's or column's magnitude.
  const auto magnitude = [](std::int64_t i) {
    return std::ldexp(1.0, static_cast<int>(i % 101) - 50);
  };
  std::vector<double> factors;
  double squares = 0;
  for (std::int64_t term = 0; term < kSide; ++term) {
    const double value = 1 + std::ldexp(static_cast<double>(term % 7), -13);
    for (std::int64_t i = 0; i < kSide; ++i) factors.push_back(value * magnitude(i));
    squares += value * value;
  }
  const Tensors inputs = {
      {"x0", tensor_of_reals(ElementType::kFloat32, {kSide, kSide, 1}, factors)},
      {"x1", tensor_of_reals(ElementType::kFloat32, {kSide, 1, kSide}, factors)}};
  for (const auto& [precision, bound] :
       {std::pair(Precision::kFast, 0x1p-9), {Precision::kStrict, 1e-5}}) {
    Engine engine(source_of(sketch.graph()),
                  engine_options({.precision = precision}, find_target(Device::kCuda)));
    const std::vector<double> sums = reals_of(copy_of(engine.run(inputs).at("y0"), Device::kCpu));
    double worst = 0;
    for (std::int64_t i = 0; i < kSide * kSide; ++i) {
      const double error = sums[i] / (squares * magnitude(i / kSide) * magnitude(i % kSide)) - 1;
      if (!(std::abs(error) <= worst)) worst = std::isnan(error) ? 1 : std::abs(error);
    }
    EXPECT_LT(worst, bound);
  }
}

}  // namespace
}  // namespace fuseline
