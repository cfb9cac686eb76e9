#include "backends/cuda/product/rectifier.h"

#include "ops/builder.h"

namespace fuseline::cuda {
namespace {

constexpr const char* kRectifiedCount = "count";

// Flat and of an open size, so that all results of one type share their kernels.
std::unique_ptr<const Graph> flat_relu(ElementType type) {
  auto graph = std::make_unique<Graph>();
  Value* sums = graph->add_input("in", {type, {Dim::symbol(kRectifiedCount)}});
  graph->add_output("out", Builder(*graph).pointwise(PointwiseKind::kRelu, {sums}));
  return graph;
}

}  // namespace

Rectifier::Rectifier(ElementType type, const LoweringContext& context)
    : graph_(flat_relu(type)), program_(*graph_, context) {}

void Rectifier::plan(const NodePlanner& planner) const {
  const Frame in_place = {.inputs = {planner.result(0)}, .outputs = {planner.result(0)}};
  const Dim count = element_count(planner.node.result()->shape());
  planner.adopt(program_.steps_in(in_place, {{kRectifiedCount, count.evaluate(planner.sizes)}}));
}

}  // namespace fuseline::cuda
