#include <gmock/gmock.h>

#include "graph/print.h"
#include "ops/contract.h"
#include "passes/outer_product/body.h"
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

}  // namespace
}  // namespace fuseline
