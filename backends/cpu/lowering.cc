#include "backends/cpu/lowering.h"

#include <algorithm>

#include "backends/cpu/loops/loop_schedule.h"
#include "backends/cpu/rows/row_schedule.h"
#include "backends/cpu/window/convolution.h"
#include "backends/cpu/window/convolution_fusion.h"
#include "ops/contract.h"
#include "ops/control_flow.h"
#include "ops/fused/library_call.h"
#include "ops/fused/loop_body.h"
#include "ops/indexing.h"
#include "ops/recurrent.h"
#include "ops/regions.h"
#include "ops/source.h"
#include "ops/window.h"
#include "passes/attention/body.h"
#include "passes/outline.h"

namespace fuseline::cpu {
namespace {

// The first of `ways` that gives a step for the sizes.
Lowering first_of(std::vector<Lowering> ways) {
  return [ways = std::move(ways)](const Sizes& sizes, int threads) {
    for (const Lowering& way : ways) {
      if (Step step = way(sizes, threads); step.run) return step;
    }
    return Step();
  };
}

Lowering lower_convolution(const Node& node) {
  if (is_long_convolution(node)) return lower_long_convolution(node);
  std::vector ways = {lower_signal_convolution(node), lower_patch_convolution(node),
                      lower_library_convolution(node)};
  if (may_run_directly(node)) ways.insert(ways.begin(), lower_direct_convolution(node));
  return first_of(std::move(ways));
}

// Null if `node` has no float32 kernel.
decltype(&lower) float32_kernel(const Node& node) {
  if (node.as<Convolution>() != nullptr) return lower_convolution;
  if (node.as<Recurrent>() != nullptr) return lower_recurrent;
  if (node.as<Pool>() != nullptr) return lower_pool;
  if (node.as<TopK>() != nullptr) return lower_top_k;
  if (node.as<AlignRegions>() != nullptr) return lower_align_regions;
  return node.as<Contract>() != nullptr ? lower_contract : nullptr;
}

// Leaves to the reference the sizes at which an operand has no elements.
Lowering unless_empty(const Node& node, Lowering lowering) {
  if (!lowering) return {};
  return [&node, lowering = std::move(lowering)](const Sizes& sizes, int threads) {
    const auto is_empty = [&](const Value* value) {
      return element_count(evaluate(value->shape(), sizes)) == 0;
    };
    return std::ranges::any_of(node.operands(), is_empty) ? Step() : lowering(sizes, threads);
  };
}

// Runs a body that no one kernel takes node by node, but the loop ops that end it as one.
Lowering lower_in_parts(Graph body) {
  const auto& nodes = body.nodes();
  const auto last_other = std::find_if(nodes.rbegin(), nodes.rend(),
                                       [](const Node* node) { return !fits_loop(*node); });
  std::vector<Node*> tail(last_other.base(), nodes.end());
  std::erase_if(tail, [](const Node* node) { return node->as<Constant>() != nullptr; });
  if (std::ranges::count_if(tail, [](const Node* node) { return is_elementwise(*node); }) > 1) {
    outline(body, kLoopFusion, tail, escaping_values(tail), Captures::kAllConstants);
    body.tidy();
  }
  return lower_graph(std::move(body));
}

}  // namespace

Lowering lower(const Node& node) {
  if (node.as<If>() != nullptr) return lower_if(node);
  if (node.as<Loop>() != nullptr) return lower_loop(node);
  if (node.as<Gather>() != nullptr) return unless_empty(node, lower_gather(node));
  if (node.as<Scatter>() != nullptr) return unless_empty(node, lower_scatter(node));
  if (node.as<CumSum>() != nullptr) return lower_cumulative_sum(node);
  if (fusion_body(node, kStridedFusion) != nullptr) {
    const auto is_float32 = [](const Value* x) { return x->element() == ElementType::kFloat32; };
    return is_float32(node.operand(0)) && is_float32(node.result())
               ? unless_empty(node, lower_contract(node))
               : lower_graph(graph_of(node));
  }
  if (const Graph* body = fusion_body(node, kAttentionFusion)) return lower_attention(*body);
  if (fusion_body(node, kConvolutionFusion) != nullptr) {
    return first_of({unless_empty(node, lower_direct_convolution(node)),
                     lower_graph(convolution_in_parts(node))});
  }
  if (is_byte_contract(node)) return unless_empty(node, lower_contract(node));
  if (const auto kernel = float32_kernel(node)) {
    const ElementType from = node.operand(0)->element();
    if (!fits_float32(from)) return {};
    if (from == ElementType::kFloat32 && node.result()->element() == from) {
      return unless_empty(node, kernel(node));
    }
    return lower_graph(widened_graph_of(node));
  }

  Graph body = graph_of(node);
  if (std::ranges::all_of(body.nodes(), [](const Node* member) { return fits_loop(*member); })) {
    return lower_loops(std::move(body));
  }
  if (works_by_rows(body)) return unless_empty(node, lower_rows(std::move(body)));
  if (node.op().has_expansion()) return lower_graph(expansion_of(node));
  return node.as<Fusion>() != nullptr ? lower_in_parts(std::move(body)) : Lowering();
}

}  // namespace fuseline::cpu
