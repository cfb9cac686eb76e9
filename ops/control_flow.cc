#include "ops/control_flow.h"

#include <algorithm>
#include <cstring>

#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "graph/interrupt.h"

namespace fuseline {
namespace {

void require_region_types(const Types& actual, const Types& expected, const char* what) {
  if (actual != expected) internal_error(what, " do not have the types that they must");
}

}  // namespace

Types If::infer(const Types& operands) const {
  for (const Graph* branch : regions()) {
    Types expected = types_of(branch->inputs());
    expected.insert(expected.begin(), {ElementType::kBool, {}});
    require_region_types(operands, expected, "an If's operands");
  }
  Types results = types_of(then_branch->outputs());
  require_region_types(types_of(else_branch->outputs()), results, "an If's branches");
  return results;
}

void If::evaluate(const Evaluation& evaluation) const {
  const Graph& branch = integer_at(evaluation.operands[0], 0) != 0 ? *then_branch : *else_branch;
  copy_tensors(interpret(branch, evaluation.operands.subspan(1), evaluation.sizes),
               evaluation.results);
}

std::string Loop::attributes() const {
  return absl::StrCat("carried=", carried, trips == 0 ? "" : " trips=" + trips.to_string());
}

Types Loop::infer(const Types& operands) const {
  Types expected = types_of(body->inputs());
  Types outputs = types_of(body->outputs());
  if (std::min(std::ssize(expected), std::ssize(outputs)) <= carried) {
    internal_error("a Loop's body lacks carried values");
  }
  expected[0] = {ElementType::kInt64, {}};
  expected.insert(expected.begin() + 1, {ElementType::kBool, {}});
  require_region_types(operands, expected, "a Loop's operands");
  require_region_types({outputs.begin(), outputs.begin() + 1 + carried},
                       {operands.begin() + 1, operands.begin() + 2 + carried}, "a Loop's outputs");
  outputs.erase(outputs.begin());
  for (Type& row : std::span(outputs).subspan(carried)) row.shape.insert(row.shape.begin(), trips);
  return outputs;
}

void Loop::evaluate(const Evaluation& evaluation) const {
  const std::int64_t limit = integer_at(evaluation.operands[0], 0);
  bool go = integer_at(evaluation.operands[1], 0) != 0;
  std::vector<Tensor> inputs(evaluation.operands.begin() + 1, evaluation.operands.end());
  for (std::int64_t trip = 0; go && trip < limit; ++trip) {
    poll_interrupt();
    inputs[0] = tensor_of_integers(ElementType::kInt64, {}, {&trip, 1});
    const std::vector<Tensor> outputs = interpret(*body, inputs, evaluation.sizes);
    go = integer_at(outputs[0], 0) != 0;
    std::copy_n(outputs.begin() + 1, carried, inputs.begin() + 1);
    for (std::size_t i = carried; i < evaluation.results.size(); ++i) {
      const Tensor& row = outputs[i + 1];
      const Tensor& stack = evaluation.results[i];
      if (trip >= stack.shape()[0]) internal_error("a Loop runs longer than its rows allow");
      std::memcpy(static_cast<std::byte*>(stack.data()) + trip * row.size_bytes(), row.data(),
                  row.size_bytes());
    }
  }
  copy_tensors(std::span(inputs).subspan(1), evaluation.results.first(carried));
}

}  // namespace fuseline
