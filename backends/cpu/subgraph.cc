// Nodes that run as graphs of simpler nodes, inside one step.
#include "backends/cpu/matmul/packed_weights.h"
#include "backends/cpu/program.h"
#include "ops/contract.h"
#include "ops/fused/fusion.h"
#include "ops/source.h"

namespace fuseline::cpu {
namespace {

Step nested_step(Plan plan, const Graph& graph) {
  ScratchLayout layout;
  layout.add_array<std::byte*>(graph.inputs().size() + graph.outputs().size());
  const std::int64_t arena = layout.add(plan.arena_bytes);
  const std::int64_t held_bytes = plan.held_bytes();
  std::vector<int> unaligned;
  for (int i = 0; i < std::ssize(plan.needs_alignment); ++i) {
    if (!plan.needs_alignment[i]) unaligned.push_back(i);
  }
  return {plan.actions(),
          absl::StrCat(plan.entries.size(), " steps"),
          layout.bytes(),
          [plan = std::move(plan), arena](const Frame& frame) {
            auto** inputs = reinterpret_cast<std::byte**>(frame.scratch);
            frame.write_addresses(inputs);
            plan.run(inputs, inputs + frame.operands.size(), frame.scratch + arena);
          },
          held_bytes,
          std::move(unaligned)};
}

}  // namespace

Graph graph_of(const Node& node) {
  return graph_of(node, [&](Builder& builder, Values operands) {
    const auto* fusion = node.as<Fusion>();
    return fusion != nullptr
               ? builder.graph().inline_graph(*fusion->body, operands)
               : builder.graph().add(node.op(), std::move(operands), node.name())->results();
  });
}

Graph widened_graph_of(const Node& node) {
  Op op = node.op();
  if (const auto* contract = node.as<Contract>()) {
    Contract widened = *contract;
    widened.result_type.reset();
    op = widened;
  }
  return graph_of(node, [&](Builder& builder, Values operands) {
    for (Value*& operand : operands) {
      if (!is_half(operand->element())) continue;
      // Builder would not fold a large constant into one of twice its size.
      const Tensor* constant = constant_of(operand);
      operand = constant != nullptr ? builder.constant(as_float32(*constant))
                                    : builder.cast(operand, ElementType::kFloat32);
    }
    Values results = builder.graph().add(op, std::move(operands), node.name())->results();
    for (Value*& result : results) {
      result = builder.cast(result, node.result(result->index())->element());
    }
    return results;
  });
}

Lowering lower_graph(Graph graph) {
  auto program = std::make_shared<Program>(std::make_shared<Graph>(std::move(graph)));
  return [program](const Sizes& sizes, int threads) {
    return nested_step(program->plan(sizes, threads), program->graph());
  };
}

}  // namespace fuseline::cpu
