#include "ops/fused/library_call.h"

#include "ops/pointwise.h"
#include "ops/strided_view.h"
#include "ops/window.h"

namespace fuseline {
namespace {

LibraryCall call_with_epilogue(const Graph& body) {
  const Value* value = body.outputs().at(0);
  const bool relu = is_pointwise(value, PointwiseKind::kRelu);
  if (relu) value = value->source();
  std::optional<int> bias;
  if (is_pointwise(value, PointwiseKind::kAdd)) {
    const int bias_side = value->source(0)->producer() == nullptr ? 0 : 1;
    bias = value->source(bias_side)->index();
    value = value->source(1 - bias_side);
  }
  return {value->producer(),
          body.outputs()[0],
          {value->source(0)->index(), value->source(1)->index()},
          bias,
          relu,
          LibraryCall::of(*value->producer())->contract};
}

// `call` is that of `node`, which lies in the body of a strided fusion.
LibraryCall call_through_views(LibraryCall call, const Node& node) {
  for (const int tensor : {0, 1, 2}) {
    const StridedView view = tensor == 2 ? view_for_writing(node.result())
                                         : view_for_reading(node.operand(call.operands[tensor]));
    if (tensor < 2) call.operands[tensor] = view.base->index();
    call.contract->lay_out(tensor, view.strides);
    call.contract->offsets[tensor] = view.offset;
    call.is_view[tensor] = !view.nodes.empty();
  }
  if (call.bias) call.bias = node.operand(*call.bias)->index();
  return call;
}

}  // namespace

bool is_matmul_with_matrix(const Node& node) {
  const auto* op = node.as<Contract>();
  return op != nullptr && op->rhs.size() == 2 && op->summed().size() == 1 && op->batch().empty() &&
         op->lhs.back() == op->summed()[0] &&
         op->result == op->lhs.substr(0, op->lhs.size() - 1) + op->rhs_free() &&
         node.result()->shape().back() != 1 &&
         node.result()->element() == node.operand(0)->element();
}

std::optional<LibraryCall> LibraryCall::of(const Node& node) {
  if (const Graph* body = fusion_body(node, kEpilogueFusion)) return call_with_epilogue(*body);
  if (const Graph* body = fusion_body(node, kStridedFusion)) {
    for (const Node* member : body->nodes()) {
      if (const std::optional<LibraryCall> call = of(*member)) {
        return call_through_views(*call, *member);
      }
    }
  }
  if (const auto* op = node.as<Contract>()) {
    return LibraryCall{&node, node.result(), {0, 1}, {}, false, {{*op, node.operands()}}};
  }
  if (node.as<Convolution>() != nullptr) return LibraryCall{&node, node.result()};
  return std::nullopt;
}

}  // namespace fuseline
