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

// One vector of units. The usual gates are known to the compiler, and so take no branches.
template <bool kIsUsual>
struct Gates {
  CellStep step;  // A copy, which no store can change.
  std::int64_t unit = 0;

  [[nodiscard]] HWY_INLINE Floats of(const float* gates, int gate) const {
    return load(gates + gate * step.gate_stride + unit);
  }
  [[nodiscard]] HWY_INLINE Floats sum(int gate) const {
    return of(step.input_sums, gate) + of(step.state_sums, gate);
  }
  [[nodiscard]] HWY_INLINE Floats apply(int function, Floats x) const {
    if (!kIsUsual) return apply_function(step.functions[function], x);
    return function == 0 ? vector_sigmoid(x) : vector_tanh(x);
  }
  [[nodiscard]] HWY_INLINE Floats activate(int function, Floats x) const {
    if (const auto& clip = step.op.clip; !kIsUsual && clip) {
      x = keep_nan(x, hn::Min(hn::Max(x, splat(-*clip)), splat(*clip)));
    }
    return apply(function, x);
  }
  [[nodiscard]] HWY_INLINE Floats lstm_gate(int gate, Floats state) const {
    return activate(0, kIsUsual || step.peepholes == nullptr
                           ? sum(gate)
                           : hn::MulAdd(of(step.peepholes, gate), state, sum(gate)));
  }
};

// Two sweeps, each of which is short enough for the processor to overlap its iterations.
template <bool kIsUsual>
void advance_lstm(Gates<kIsUsual> gates) {
  const CellStep& step = gates.step;
  for (; gates.unit < step.units; gates.unit += kLanes) {
    const Floats state = load(step.cell_state + gates.unit);
    const Floats input = gates.lstm_gate(0, state);
    const Floats forget =
        !kIsUsual && step.op.coupled_gates ? splat(1) - input : gates.lstm_gate(2, state);
    store(hn::MulAdd(forget, state, input * gates.activate(1, gates.sum(3))),
          step.cell_state + gates.unit);
  }
  for (gates.unit = 0; gates.unit < step.units; gates.unit += kLanes) {
    const Floats state = load(step.cell_state + gates.unit);
    store(gates.lstm_gate(1, state) * gates.apply(2, state), step.result + gates.unit);
  }
}

template <bool kIsUsual>
void advance_gru(Gates<kIsUsual> gates) {
  const CellStep& step = gates.step;
  for (; gates.unit < step.units; gates.unit += kLanes) {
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
    step.has_usual_gates ? advance_lstm<true>({step}) : advance_lstm<false>({step});
  } else if (step.op.cell == Cell::kGru) {
    step.has_usual_gates ? advance_gru<true>({step}) : advance_gru<false>({step});
  } else {
    for (Gates<false> gates = {step}; gates.unit < step.units; gates.unit += kLanes) {
      store(gates.activate(0, gates.sum(0)), step.result + gates.unit);
    }
  }
}

void reset_units(const CellStep& step) {
  for (Gates<false> gates = {step}; gates.unit < step.units; gates.unit += kLanes) {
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
