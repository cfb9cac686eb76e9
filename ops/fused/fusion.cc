#include "ops/fused/fusion.h"

#include "graph/interpret.h"

namespace fuseline {

Types Fusion::infer(const Types& operands) const {
  if (operands != types_of(body->inputs())) {
    internal_error("a fusion's operands do not have the types of its body's inputs");
  }
  return types_of(body->outputs());
}

void Fusion::evaluate(const Evaluation& evaluation) const {
  copy_tensors(interpret(*body, evaluation.operands, evaluation.sizes), evaluation.results);
}

}  // namespace fuseline
