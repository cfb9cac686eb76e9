#include <algorithm>

#include "backends/cuda/codegen/nest_kernel.h"
#include "backends/cuda/dispatch.h"
#include "ops/fused/fusion.h"
#include "ops/fused/loop_body.h"
#include "ops/movement.h"

namespace fuseline::cuda {
namespace {

const Graph* codegen_body(const Node& node) {
  const Graph* loop = fusion_body(node, kLoopFusion);
  return loop != nullptr ? loop : fusion_body(node, kReductionFusion);
}

Graph body_of_lone_node(const Node& node) {
  Graph body;
  for (const Value* operand : node.operands()) body.add_input("", operand->type());
  body.add_output("", body.add(node.op(), body.inputs())->result());
  return body;
}

// One kernel would test every part at every index, so each part of a long Concat is copied by a
// launch of its own.
class LongConcatLowering : public Lowering {
 public:
  static constexpr int kLeastParts = 33;

  LongConcatLowering(const Node& node, const LoweringContext& context) {
    const Graph body = body_of_lone_node(node);
    const Shape& shape = node.result()->shape();
    const int axis = node.as<Concat>()->axis;
    const Dim outer = element_count(std::span(shape).first(axis));
    const Dim pitch = element_count(std::span(shape).subspan(axis));
    Dim start = 0;
    for (const Value* part : body.inputs()) {
      const Dim run = element_count(std::span(part->shape()).subspan(axis));
      if (run == 0) continue;
      const Instruction load = {.kind = Instruction::Kind::kLoad,
                                .type = part->element(),
                                .source = part,
                                .index = {0, {{0, run}, {1, 1}}},
                                .is_early = true};
      parts_.push_back(lower_loop({.variables = {{outer}, {run}},
                                   .kept = {0, 1},
                                   .instructions = {load},
                                   .stores = {{0, {start, {{0, pitch}, {1, 1}}}, {0}}}},
                                  context));
      start = start + run;
    }
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    std::vector<std::shared_ptr<const Kernel>> all;
    for (const auto& part : parts_) std::ranges::copy(part->kernels(), std::back_inserter(all));
    return all;
  }

  void plan(const NodePlanner& planner) const override {
    for (const auto& part : parts_) part->plan(planner);
  }

 private:
  std::vector<std::unique_ptr<Lowering>> parts_;
};

}  // namespace

bool has_codegen(const Node& node) { return codegen_body(node) != nullptr || is_loop_op(node); }

std::unique_ptr<Lowering> lower_by_codegen(const Node& node, const LoweringContext& context) {
  if (node.as<Concat>() != nullptr && node.operands().size() >= LongConcatLowering::kLeastParts) {
    return std::make_unique<LongConcatLowering>(node, context);
  }
  const Graph* fused = codegen_body(node);
  const Graph body =
      fused != nullptr ? expand_row_ops(*fused) : expand_row_ops(body_of_lone_node(node));
  const LoopNest nest = trace_loop_nest(body);
  return nest.has_accumulators ? lower_reduction(nest, context) : lower_loop(nest, context);
}

}  // namespace fuseline::cuda
