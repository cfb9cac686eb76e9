// An op and a fusion that nothing in the library knows. docs/extending.md walks through both.
#include <gmock/gmock.h>

#include <cmath>

#include "graph/host_tensor.h"
#include "ops/indexing.h"
#include "passes/outline.h"
#include "runtime/engine.h"
#include "serialization/export/export.h"
#include "tests/support/sketch.h"
#include "tools/conformance/compare.h"

namespace fuseline {
namespace {

// sqrt(a^2 + b^2)
struct Hypot {
  static std::string name() { return "Hypot"; }

  static Types infer(const Types& operands) {
    require_operand_count(operands, 2);
    require_real(operands[0]);
    if (operands[0] != operands[1]) invalid("the operands' types differ");
    return {operands[0]};
  }

  static void evaluate(const Evaluation& e) {
    for (std::int64_t i = 0; i < e.results[0].size(); ++i) {
      set_real(e.results[0], i, std::hypot(real_at(e.operands[0], i), real_at(e.operands[1], i)));
    }
  }

  static Values expand(Builder& b, const Values& x) {
    return {b.pointwise(PointwiseKind::kSqrt, {b.add(b.mul(x[0], x[0]), b.mul(x[1], x[1]))})};
  }
};

void draw_hypot(Sketch& g) {
  const auto side = [&] { return g.input(ElementType::kFloat32, {g.n, g.m}); };
  g.output(g.apply(PointwiseKind::kTanh, g.emit(Hypot{}, {side(), side()})));
}

CONFORMANCE_TEST(NewOp, RunsAsItsExpansion) {
  Sketch g;
  draw_hypot(g);
  g.check({{1, 1}, {33, 70}});
}

TEST(NewOp, FusesWithItsNeighbours) {
  Sketch g;
  draw_hypot(g);
  for (const Target& target : {Target(), Target::h100()}) {
    const Graph fused = g.optimized(target);
    ASSERT_EQ(fused.nodes().size(), 1);
    EXPECT_NE(fused.nodes()[0]->as<Fusion>(), nullptr);
  }
}

TEST(NewOp, ExportsAsItsExpansion) {
  Sketch g;
  draw_hypot(g);
  const std::string bytes = export_onnx(g.graph());
  const Model model = value_or_throw(Model::from_bytes(std::as_bytes(std::span(bytes))));
  const Tensors inputs = make_inputs(source_of(model), {.sizes = {{"n", 3}, {"m", 5}}});
  const auto run = [&](const GraphSource& source) {
    return Engine(source, CheckOptions().baseline).run(inputs);
  };
  EXPECT_EQ(compare(run(source_of(model)), run(source_of(g.graph())), {}).fault, "");
}

// A Softmax, and the TopK that alone reads it.
constexpr FusionKind kRoutingFusion = {"routing"};

void fuse_routing(Graph& graph, PassContext& context) {
  for (Node* top : std::vector(graph.nodes())) {
    if (top->as<TopK>() == nullptr || top->operand(0)->defined_by<Softmax>() == nullptr) continue;
    if (!top->operand(0)->has_one_use()) {
      context.remark(*top, "not fused: something else reads all of the probabilities");
      continue;
    }
    outline(graph, kRoutingFusion, {top->operand(0)->producer(), top}, top->results(),
            Captures::kAllConstants);
  }
}

CONFORMANCE_TEST(NewFusion, RunsAsItsBody) {
  Sketch g;
  Value* probabilities = g.emit(Softmax{}, {g.input(ElementType::kFloat32, {g.n, 8})});
  for (Value* result : g.emit_all(TopK{2}, {probabilities})) g.output(result);
  PassContext context;
  const Pass pass = {"fuse_routing", fuse_routing};
  run_passes({&pass, 1}, g.graph(), context);
  ASSERT_EQ(g.graph().nodes().size(), 1);
  ASSERT_NE(fusion_body(*g.graph().nodes()[0], kRoutingFusion), nullptr);
  g.check({{1, 1}, {37, 1}});
}

}  // namespace
}  // namespace fuseline
