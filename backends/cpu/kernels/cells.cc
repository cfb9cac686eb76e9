#include "backends/cpu/kernels/cells.h"

#include <array>

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/cells.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/cpu/kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {
namespace {

HWY_NOINLINE void apply_to_lanes(const GateFunction& function, std::array<float, kLanes>& lanes) {
  for (float& lane : lanes) lane = static_cast<float>(function(lane));
}

HWY_INLINE Floats apply_function(const GateFunction& function, Floats x) {
  if (function.kind == GateFunction::Kind::kSigmoid) return vector_sigmoid(x);
  if (function.kind == GateFunction::Kind::kTanh) return vector_tanh(x);
  if (function.kind == GateFunction::Kind::kRelu) return hn::IfThenZeroElse(x < splat(0), x);
  std::array<float, kLanes> lanes;
  store(x, lanes.data());
  apply_to_lanes(function, lanes);
  return load(lanes.data());
}

// One vector of units.
struct Gates {
  const CellStep& step;
  std::int64_t unit;

  [[nodiscard]] HWY_INLINE Floats of(const float* gates, int gate) const {
    return load(gates + gate * step.gate_stride + unit);
  }
  [[nodiscard]] HWY_INLINE Floats sum(int gate) const {
    return of(step.input_sums, gate) + of(step.state_sums, gate);
  }
  [[nodiscard]] HWY_INLINE Floats activate(int function, Floats x) const {
    if (const auto& clip = step.op.clip) {
      x = keep_nan(x, hn::Min(hn::Max(x, splat(-*clip)), splat(*clip)));
    }
    return apply_function(step.functions[function], x);
  }
  [[nodiscard]] HWY_INLINE Floats lstm_gate(int gate, Floats state) const {
    return activate(0, step.peepholes == nullptr
                           ? sum(gate)
                           : hn::MulAdd(of(step.peepholes, gate), state, sum(gate)));
  }
};

// Two sweeps, each of which is short enough for the processor to overlap its iterations.
void advance_lstm(const CellStep& step) {
  for (Gates gates = {step, 0}; gates.unit < step.units; gates.unit += kLanes) {
    const Floats state = load(step.cell_state + gates.unit);
    const Floats input = gates.lstm_gate(0, state);
    const Floats forget = step.op.coupled_gates ? splat(1) - input : gates.lstm_gate(2, state);
    store(hn::MulAdd(forget, state, input * gates.activate(1, gates.sum(3))),
          step.cell_state + gates.unit);
  }
  for (Gates gates = {step, 0}; gates.unit < step.units; gates.unit += kLanes) {
    const Floats state = load(step.cell_state + gates.unit);
    store(gates.lstm_gate(1, state) * apply_function(step.functions[2], state),
          step.result + gates.unit);
  }
}

void advance_gru(const CellStep& step) {
  for (Gates gates = {step, 0}; gates.unit < step.units; gates.unit += kLanes) {
    Floats recalled = gates.of(step.state_sums, 2);
    if (step.op.linear_before_reset) recalled *= gates.activate(0, gates.sum(1));
    const Floats update = gates.activate(0, gates.sum(0));
    const Floats candidate = gates.activate(1, gates.of(step.input_sums, 2) + recalled);
    store(hn::MulAdd(splat(1) - update, candidate, update * load(step.hidden + gates.unit)),
          step.result + gates.unit);
  }
}

}  // namespace

void advance_units(const CellStep& step) {
  if (step.op.cell == Cell::kLstm) {
    advance_lstm(step);
  } else if (step.op.cell == Cell::kGru) {
    advance_gru(step);
  } else {
    for (Gates gates = {step, 0}; gates.unit < step.units; gates.unit += kLanes) {
      store(gates.activate(0, gates.sum(0)), step.result + gates.unit);
    }
  }
}

void reset_units(const CellStep& step) {
  for (Gates gates = {step, 0}; gates.unit < step.units; gates.unit += kLanes) {
    store(gates.activate(0, gates.sum(1)) * load(step.hidden + gates.unit),
          step.result + gates.unit);
  }
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(advance_units);
HWY_EXPORT(reset_units);

void advance_cell(const CellStep& step) { HWY_DYNAMIC_DISPATCH(advance_units)(step); }
void reset_hidden(const CellStep& step) { HWY_DYNAMIC_DISPATCH(reset_units)(step); }

}  // namespace fuseline::cpu
#endif
