// LSTM, GRU and RNN. The layout and the optional inputs end here.
#include "ops/recurrent.h"

#include <algorithm>
#include <span>

#include "absl/strings/match.h"
#include "serialization/converters/converters.h"
#include "serialization/import/conversion.h"

namespace fuseline {
namespace {

enum RecurrentInput : std::uint8_t { kX, kW, kR, kB, kSequenceLens, kInitialH, kInitialC, kP };

// A function with the defaults of the ONNX op of the same name. Alpha is 0 where it takes none.
GateFunction gate_function_named(const std::string& name) {
  using enum GateFunction::Kind;
  const auto* found = std::ranges::find_if(
      GateFunction::kNames, [&](const char* known) { return absl::EqualsIgnoreCase(name, known); });
  if (found == GateFunction::kNames.end()) invalid("unknown activation '", name, "'");
  switch (const auto kind = static_cast<GateFunction::Kind>(found - GateFunction::kNames.begin())) {
    case kLeakyRelu:
      return {kind, 0.01F};
    case kHardSigmoid:
      return {kind, 0.2F, 0.5F};
    case kScaledTanh:
      return {kind, 1, 1};
    case kAffine:
    case kThresholdedRelu:
    case kElu:
      return {kind, 1};
    default:
      return {kind};
  }
}

// Each function that takes an alpha or a beta consumes the next one of its list.
std::vector<GateFunction> read_gate_functions(const Conversion& node, const Recurrent& op) {
  using enum GateFunction::Kind;
  using Reals = std::vector<float>;
  const auto names = node.find<std::vector<std::string>>("activations");
  if (!names) return {};
  const Reals alphas = node.find<Reals>("activation_alpha").value_or(Reals());
  const Reals betas = node.find<Reals>("activation_beta").value_or(Reals());
  auto alpha = alphas.begin();
  auto beta = betas.begin();

  std::vector<GateFunction> functions;
  for (const std::string& name : *names) {
    GateFunction function = gate_function_named(name);
    const bool takes_beta =
        function.kind == kAffine || function.kind == kScaledTanh || function.kind == kHardSigmoid;
    if (function.alpha != 0 && alpha != alphas.end()) function.alpha = *alpha++;
    if (takes_beta && beta != betas.end()) function.beta = *beta++;
    functions.push_back(function);
  }
  // The standard's default for an RNN lists two functions whatever the direction.
  if (op.cell == Cell::kRnn && functions.size() == 2) functions.resize(op.directions());
  return functions;
}

Direction read_direction(const Conversion& node) {
  const std::string direction = node.text("direction", "forward");
  if (direction == "forward") return Direction::kForward;
  if (direction == "reverse") return Direction::kReverse;
  if (direction == "bidirectional") return Direction::kBoth;
  invalid("unknown direction '", direction, "'");
}

Recurrent read_recurrent(const Conversion& node) {
  Recurrent op = {
      .cell = node.op() == "LSTM"  ? Cell::kLstm
              : node.op() == "GRU" ? Cell::kGru
                                   : Cell::kRnn,
      .direction = read_direction(node),
      .clip = node.find<float>("clip"),
      .has_peepholes = node.optional_input(kP) != nullptr,
      .has_lengths = node.optional_input(kSequenceLens) != nullptr,
      .coupled_gates = node.flag("input_forget"),
      .linear_before_reset = node.flag("linear_before_reset"),
  };
  op.functions = read_gate_functions(node, op);
  return op;
}

Values convert_recurrent(Conversion& node) {
  const Recurrent op = read_recurrent(node);
  const std::int64_t layout = node.integer("layout", 0);
  if (layout != 0 && layout != 1) invalid("layout must be 0 or 1, got ", layout);
  const auto require_rank_three = [](Value* value) {
    if (value->rank() != 3) invalid("expected a tensor of rank 3, got ", value->type().to_string());
    return value;
  };
  const auto swap_layout = [&](Value* value) {
    return layout == 1 ? node.transpose(require_rank_three(value), {1, 0, 2}) : value;
  };

  Value* x = swap_layout(require_rank_three(node.input(kX)));
  Value* state_weights = require_rank_three(node.input(kR));
  const Dim units = state_weights->shape()[2];
  if (const auto declared = node.find<std::int64_t>("hidden_size")) {
    require_equal(*declared, units, "hidden_size and the width of R");
  }
  const Dim steps = x->shape()[0];
  const Dim batch = x->shape()[1];
  const Dim sides = op.directions();
  const auto zeros = [&](Shape shape) { return node.filled(x->element(), std::move(shape), 0); };

  Value* bias = node.optional_input(kB);
  if (bias == nullptr) bias = zeros({sides, units * 2 * gate_count(op.cell)});
  Values operands = {x, node.input(kW), state_weights, bias};
  for (int index = 0; index < state_count(op.cell); ++index) {
    Value* state = node.optional_input(kInitialH + index);
    operands.push_back(state != nullptr ? swap_layout(state) : zeros({sides, batch, units}));
  }
  if (op.has_peepholes) operands.push_back(node.input(kP));
  if (op.has_lengths) {
    // The standard asks for int32, but any integer type means the same.
    Value* lengths = node.input(kSequenceLens);
    operands.push_back(is_integer(lengths->element()) ? node.cast(lengths, ElementType::kInt32)
                                                      : lengths);
  }

  Values outputs = node.emit_all(op, std::move(operands));
  outputs[0] = node.transpose(node.reshape(outputs[0], {steps, batch, sides, units}),
                              layout == 1 ? std::vector{1, 0, 2, 3} : std::vector{0, 2, 1, 3});
  for (Value*& state : std::span(outputs).subspan(1)) state = swap_layout(state);
  return outputs;
}

}  // namespace

OpFamily recurrent_ops() {
  return {
      {"GRU", convert_recurrent, 6,
       "activation_alpha activation_beta activations clip direction hidden_size layout "
       "linear_before_reset"},
      {"LSTM", convert_recurrent, 8,
       "activation_alpha activation_beta activations clip direction hidden_size input_forget "
       "layout"},
      {"RNN", convert_recurrent, 6,
       "activation_alpha activation_beta activations clip direction hidden_size layout"},
  };
}

}  // namespace fuseline
