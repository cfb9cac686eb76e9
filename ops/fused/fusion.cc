#include "ops/fused/fusion.h"

#include <array>

#include "graph/interpret.h"

namespace fuseline {

std::string Fusion::attributes() const {
  constexpr std::array kNames = {"loop", "reduction", "projection", "epilogue", "recurrent"};
  return kNames.at(static_cast<std::size_t>(kind));
}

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
