#include "backends/cpu/attention/programs.h"

#include "graph/host_tensor.h"
#include "ops/source.h"

namespace fuseline::cpu {

TileProgram scale_program(const AttentionBody& body) {
  TileProgram::Builder program;
  int query = program.load(0, body.query->element());
  if (body.scale != 1) {
    const Tensor scale = tensor_of_reals(ElementType::kFloat32, {}, {&body.scale, 1});
    query = program.multiply(query, program.constant(scale));
  }
  program.store(1, query, ElementType::kFloat32);
  return std::move(program).build();
}

TileProgram finish_program(const AttentionBody& body) {
  TileProgram::Builder program;
  int result = program.load(0, ElementType::kFloat32);
  if (body.gate != nullptr)
    result = program.multiply(result, program.load(2, body.gate->element()));
  program.store(1, result, body.result->element());
  return std::move(program).build();
}

Stream stream_of(int buffer, const StridedView& view, const Sizes& sizes) {
  return {buffer,
          size_of(view.base->element()),
          {view.offset.evaluate(sizes), evaluate(view.strides, sizes)}};
}

ScoreFormula::Register ScoreFormula::compute(Value* value) {
  if (const auto found = registers_.find(value); found != registers_.end()) return found->second;
  if (const SideValue* side = find_(value)) {
    streams.push_back(side->stream);
    return registers_[value] = program.load(static_cast<int>(streams.size()) - 1, side->type);
  }
  if (scalar_of(value)) return registers_[value] = program.constant(*constant_of(value));
  std::vector<Register> operands;
  for (Value* operand : value->producer()->operands()) operands.push_back(compute(operand));
  return registers_[value] = program.apply(*value->producer(), std::move(operands));
}

}  // namespace fuseline::cpu
