#include "ops/recurrent.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "graph/host_tensor.h"
#include "graph/interrupt.h"
#include "ops/scalar_functions.h"

namespace fuseline {
namespace {

using Reals = std::vector<double>;

// Slice `index` along the first axis of `tensor`, whose slices hold `size` elements each.
Reals read_slice(const Tensor& tensor, std::int64_t index, std::int64_t size) {
  Reals values(size);
  for (std::int64_t i = 0; i < size; ++i) values[i] = real_at(tensor, index * size + i);
  return values;
}

void write_slice(const Tensor& tensor, std::int64_t index, const Reals& values) {
  const auto size = std::ssize(values);
  for (std::int64_t i = 0; i < size; ++i) set_real(tensor, index * size + i, values[i]);
}

// One direction of a layer, which takes one sequence through one step.
class ReferenceCell {
 public:
  ReferenceCell(const Recurrent& op, std::span<const Tensor> operands, int direction)
      : op_(op),
        functions_(op.functions_of(direction)),
        units_(operands[Recurrent::kStateWeights].shape()[2]),
        rows_(units_ * gate_count(op.cell)),
        input_weights_(read_slice(operands[Recurrent::kInputWeights], direction,
                                  rows_ * operands[Recurrent::kInput].shape()[2])),
        state_weights_(read_slice(operands[Recurrent::kStateWeights], direction, rows_ * units_)),
        bias_(read_slice(operands[Recurrent::kBias], direction, 2 * rows_)),
        peepholes_(op.has_peepholes
                       ? read_slice(operands[Recurrent::kPeepholes], direction, 3 * units_)
                       : Reals(3 * units_)) {}

  void step(const Reals& x, Reals& hidden, Reals& cell_state) const {
    Reals next(units_);
    if (op_.cell == Cell::kGru) {
      next = step_gru(x, hidden);
    } else {
      for (std::int64_t unit = 0; unit < units_; ++unit) {
        next[unit] = op_.cell == Cell::kLstm ? step_lstm(x, hidden, unit, cell_state[unit])
                                             : activate(0, gate_sum(0, unit, x, hidden));
      }
    }
    hidden = std::move(next);
  }

 private:
  [[nodiscard]] double input_sum(int gate, std::int64_t unit, const Reals& x) const {
    const std::int64_t row = op_.gate_positions[gate] * units_ + unit;
    return std::inner_product(x.begin(), x.end(), input_weights_.data() + row * std::ssize(x),
                              bias_[row]);
  }

  [[nodiscard]] double state_sum(int gate, std::int64_t unit, const Reals& hidden) const {
    const std::int64_t row = op_.gate_positions[gate] * units_ + unit;
    return std::inner_product(hidden.begin(), hidden.end(), state_weights_.data() + row * units_,
                              bias_[rows_ + row]);
  }

  [[nodiscard]] double gate_sum(int gate, std::int64_t unit, const Reals& x,
                                const Reals& hidden) const {
    return input_sum(gate, unit, x) + state_sum(gate, unit, hidden);
  }

  [[nodiscard]] double activate(int function, double sum) const {
    return functions_[function](op_.clip ? std::clamp<double>(sum, -*op_.clip, *op_.clip) : sum);
  }

  double step_lstm(const Reals& x, const Reals& hidden, std::int64_t unit, double& state) const {
    const auto gate = [&](int index) {
      const double peek = op_.has_peepholes ? peepholes_[index * units_ + unit] * state : 0;
      return activate(0, gate_sum(index, unit, x, hidden) + peek);
    };
    const double input = gate(0);
    const double forget = op_.coupled_gates ? 1 - input : gate(2);
    state = forget * state + input * activate(1, gate_sum(3, unit, x, hidden));
    return gate(1) * functions_[2](state);
  }

  [[nodiscard]] Reals step_gru(const Reals& x, const Reals& hidden) const {
    Reals reset(units_);
    Reals kept(units_);
    for (std::int64_t unit = 0; unit < units_; ++unit) {
      reset[unit] = activate(0, gate_sum(1, unit, x, hidden));
      kept[unit] = reset[unit] * hidden[unit];
    }
    Reals next(units_);
    for (std::int64_t unit = 0; unit < units_; ++unit) {
      const double update = activate(0, gate_sum(0, unit, x, hidden));
      const double recalled = op_.linear_before_reset ? reset[unit] * state_sum(2, unit, hidden)
                                                      : state_sum(2, unit, kept);
      const double candidate = activate(1, input_sum(2, unit, x) + recalled);
      next[unit] = (1 - update) * candidate + update * hidden[unit];
    }
    return next;
  }

  const Recurrent& op_;
  std::vector<GateFunction> functions_;
  std::int64_t units_;
  std::int64_t rows_;
  Reals input_weights_;
  Reals state_weights_;
  Reals bias_;
  Reals peepholes_;
};

void require_layer_shape(const Type& type, const Shape& expected, const char* what) {
  if (type.shape.size() != expected.size()) {
    invalid("expected ", to_string(expected), " for ", what, ", got ", to_string(type.shape));
  }
  for (int axis = 0; axis < type.rank(); ++axis) {
    require_equal(type.shape[axis], expected[axis], absl::StrCat("the sizes of ", what).c_str());
  }
}

}  // namespace

double GateFunction::operator()(double x) const {
  switch (kind) {
    case Kind::kSigmoid:
      return scalar::sigmoid(x);
    case Kind::kTanh:
      return std::tanh(x);
    case Kind::kRelu:
      return scalar::relu(x);
    case Kind::kAffine:
      return alpha * x + beta;
    case Kind::kLeakyRelu:
      return x < 0 ? alpha * x : x;
    case Kind::kThresholdedRelu:
      return x < alpha ? 0 : x;
    case Kind::kScaledTanh:
      return alpha * std::tanh(beta * x);
    case Kind::kHardSigmoid:
      return std::clamp(alpha * x + beta, 0.0, 1.0);
    case Kind::kElu:
      return x < 0 ? alpha * std::expm1(x) : x;
    case Kind::kSoftsign:
      return x / (1 + std::abs(x));
    case Kind::kSoftplus:
      return scalar::softplus(x);
  }
  internal_error("no such gate function");
}

std::vector<GateFunction> default_gate_functions(Cell cell) {
  using enum GateFunction::Kind;
  if (cell == Cell::kLstm) return {{kSigmoid}, {kTanh}, {kTanh}};
  if (cell == Cell::kGru) return {{kSigmoid}, {kTanh}};
  return {{kTanh}};
}

std::vector<GateFunction> Recurrent::functions_of(int index) const {
  std::vector<GateFunction> own = default_gate_functions(cell);
  if (!functions.empty()) {
    std::copy_n(functions.begin() + index * std::ssize(own), own.size(), own.begin());
  }
  return own;
}

bool Recurrent::is_plain() const {
  const std::vector<GateFunction> usual = default_gate_functions(cell);
  return functions_of(0) == usual && functions_of(directions() - 1) == usual && !clip &&
         !has_peepholes && !has_lengths && !coupled_gates;
}

std::string Recurrent::name() const {
  constexpr std::array kNames = {"RNN", "GRU", "LSTM"};
  return kNames.at(static_cast<std::size_t>(cell));
}

std::string Recurrent::attributes() const {
  constexpr std::array kNames = {"forward", "reverse", "bidirectional"};
  std::string text = kNames.at(static_cast<std::size_t>(direction));
  for (const GateFunction& function : functions) {
    absl::StrAppendFormat(&text, " %s(%.9g,%.9g)",
                          GateFunction::kNames.at(static_cast<std::size_t>(function.kind)),
                          function.alpha, function.beta);
  }
  if (clip) absl::StrAppendFormat(&text, " clip=%.9g", *clip);
  if (has_peepholes) text += " peepholes";
  if (has_lengths) text += " lengths";
  if (coupled_gates) text += " coupled_gates";
  if (linear_before_reset) text += " linear_before_reset";
  if (gate_positions != kOnnxGatePositions) {
    absl::StrAppend(&text, " gates_at=", absl::StrJoin(gate_positions, ","));
  }
  return text;
}

Types Recurrent::infer(const Types& operands) const {
  const int reals = kHidden + state_count(cell) + (has_peepholes ? 1 : 0);
  require_operand_count(operands, reals + (has_lengths ? 1 : 0));
  if (has_peepholes && cell != Cell::kLstm) invalid("only an LSTM has peepholes");
  const std::size_t wanted = default_gate_functions(cell).size() * directions();
  if (!functions.empty() && functions.size() != wanted) {
    invalid("expected ", wanted, " activations, got ", functions.size());
  }
  if (clip && (*clip <= 0 || std::isnan(*clip))) invalid("clip must be positive, got ", *clip);

  const Type& x = operands[kInput];
  require_real(x);
  for (int index = 1; index < reals; ++index) require_same_element(x, operands[index]);
  if (x.rank() != 3 || operands[kStateWeights].rank() != 3) {
    invalid("the input and the weights must have rank 3, got ", x.to_string(), " and ",
            operands[kStateWeights].to_string());
  }
  const Dim& batch = x.shape[1];
  const Dim& units = operands[kStateWeights].shape[2];
  const Dim rows = units * gate_count(cell);
  const Type state = {x.element, {directions(), batch, units}};
  require_layer_shape(operands[kInputWeights], {directions(), rows, x.shape[2]},
                      "the input weights");
  require_layer_shape(operands[kStateWeights], {directions(), rows, units}, "the state weights");
  require_layer_shape(operands[kBias], {directions(), rows * 2}, "the bias");
  if (has_peepholes) {
    require_layer_shape(operands[kPeepholes], {directions(), units * 3}, "the peepholes");
  }
  if (has_lengths) {
    require_layer_shape(operands.back(), {batch}, "the sequence lengths");
    if (operands.back().element != ElementType::kInt32) {
      invalid("the sequence lengths must be int32, got ", operands.back().to_string());
    }
  }

  Types results = {{x.element, {x.shape[0], batch, units * directions()}}};
  for (int index = 0; index < state_count(cell); ++index) {
    require_layer_shape(operands[kHidden + index], state.shape, "the initial state");
    results.push_back(state);
  }
  return results;
}

void require_lengths_within(std::span<const std::int32_t> lengths, std::int64_t steps) {
  for (const std::int32_t length : lengths) {
    if (length < 0 || length > steps) {
      invalid("a sequence length of ", length, " is outside 0 to ", steps, ", the number of steps");
    }
  }
}

void Recurrent::evaluate(const Evaluation& evaluation) const {
  const auto& [operands, results, sizes] = evaluation;
  const Tensor& x = operands[kInput];
  const std::int64_t steps = x.shape()[0];
  const std::int64_t batch = x.shape()[1];
  const std::int64_t units = operands[kStateWeights].shape()[2];
  const Reals zeros(units);
  if (has_lengths) require_lengths_within(operands.back().values<std::int32_t>(), steps);

  for (int side = 0; side < directions(); ++side) {
    const ReferenceCell layer(*this, operands, side);
    for (std::int64_t row = 0; row < batch; ++row) {
      const std::int64_t length = has_lengths ? integer_at(operands.back(), row) : steps;
      std::array<Reals, 2> states = {zeros, zeros};
      for (int i = 0; i < state_count(cell) && (length > 0 || !has_lengths); ++i) {
        states[i] = read_slice(operands[kHidden + i], side * batch + row, units);
      }
      for (std::int64_t step = 0; step < steps; ++step) {
        poll_interrupt();
        const bool is_live = step < length;
        const std::int64_t time = is_live && is_reversed(side) ? length - 1 - step : step;
        const std::int64_t frame = time * batch + row;
        if (is_live) layer.step(read_slice(x, frame, x.shape()[2]), states[0], states[1]);
        write_slice(results[kSequence], frame * directions() + side, is_live ? states[0] : zeros);
      }
      for (int i = 0; i < state_count(cell); ++i) {
        write_slice(results[kFinalHidden + i], side * batch + row, states[i]);
      }
    }
  }
}

}  // namespace fuseline
