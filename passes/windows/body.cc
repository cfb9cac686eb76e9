#include "passes/windows/body.h"

#include <algorithm>

#include "ops/window.h"

namespace fuseline {
namespace {

bool slides_windows(const Node* node) {
  return node->as<Convolution>() != nullptr || node->as<Pool>() != nullptr;
}

}  // namespace

std::optional<Spread> spread_over(const Value* operand, const Value* result) {
  const Dim count = element_count(operand->shape());
  if (count == 1) return Spread::kAll;
  if (count == result->shape().back() && count == operand->shape().back()) {
    return Spread::kEachChannel;
  }
  return operand->shape() == result->shape() ? std::optional(Spread::kEachElement) : std::nullopt;
}

bool is_depthwise(const Node& node) {
  const auto* op = node.as<Convolution>();
  return op != nullptr && node.operand(0)->shape()[1] == op->groups &&
         node.result()->shape()[1] == op->groups;
}

WindowBody::WindowBody(const Graph& body)
    : anchor(*std::ranges::find_if(body.nodes(), slides_windows)),
      input(anchor->operand(0)->source()),
      weights(anchor->operands().size() > 1 ? anchor->operand(1)->source() : nullptr),
      sums(anchor->result()->users()[0]->result()),
      result(body.outputs()[0]) {}

}  // namespace fuseline
