#include "passes/rewrite.h"

#include <gmock/gmock.h>

#include <array>

#include "ops/movement.h"
#include "passes/match.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

Value* commute_sum(Value* root, Builder& builder, PassContext& /*context*/) {
  return is_pointwise(root, PointwiseKind::kAdd) ? builder.add(root->source(1), root->source(0))
                                                 : nullptr;
}

TEST(Rewrite, ARuleThatMatchesItsOwnResultIsAnError) {
  Graph graph;
  Value* x = graph.add_input("x", {ElementType::kFloat32, {4}});
  Value* y = graph.add_input("y", {ElementType::kFloat32, {4}});
  graph.add_output("sum", Builder(graph).add(x, y));
  PassContext context;
  EXPECT_THAT([&] { apply_rules(std::array<Rule, 1>{commute_sum}, graph, context); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("do not converge")));
}

TEST(Rewrite, ARuleMayWorkItsWayUpTheWholeGraph) {
  Graph graph;
  Builder builder(graph);
  Value* head = graph.add_input("head", {ElementType::kFloat32, {4}});
  Value* tail = graph.add_input("tail", {ElementType::kFloat32, {1}});
  Value* joined = head;
  for (int i = 0; i < 2000; ++i) joined = builder.emit(Concat{0}, {joined, tail});
  graph.add_output("y", builder.slice(joined, 0, 1, 2));
  PassContext context;
  apply_rules(movement_rules(), graph, context);
  EXPECT_EQ(graph.outputs()[0]->source(), head);
}

}  // namespace
}  // namespace fuseline
