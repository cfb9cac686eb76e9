// The pointwise part of one step of any recurrent layer. The library makes the matmuls, or else
// tiled_step.cuh does.
//
// A thread has one unit of one sequence in one direction. There are no tiles and no barriers: the
// state stays in global memory between launches. The grid is [batch,runs of units,directions],
// but narrow sequences share a block.
#pragma once

#include "backends/cuda/kernels/approximate.cuh"
#include "backends/cuda/kernels/recurrent/common.cuh"
#include "backends/cuda/kernels/simple.cuh"
#include "ops/scalar_functions.h"

namespace fuseline::cuda::recurrent {

// The functions that ONNX allows in a cell, under its names.
#define FUSELINE_GATE_FUNCTION(name, ...)                   \
  template <class T>                                        \
  __device__ __forceinline__ T name(T x, T alpha, T beta) { \
    return __VA_ARGS__;                                     \
  }
FUSELINE_GATE_FUNCTION(Sigmoid, scalar::sigmoid(x))
FUSELINE_GATE_FUNCTION(Tanh, tanh(x))
FUSELINE_GATE_FUNCTION(Relu, scalar::relu(x))
FUSELINE_GATE_FUNCTION(Affine, fma(alpha, x, beta))
FUSELINE_GATE_FUNCTION(LeakyRelu, x < 0 ? (alpha * x) : x)
FUSELINE_GATE_FUNCTION(ThresholdedRelu, x < alpha ? T(0) : x)
FUSELINE_GATE_FUNCTION(ScaledTanh, (alpha * tanh(beta * x)))
FUSELINE_GATE_FUNCTION(HardSigmoid, scalar::minimum(scalar::relu(fma(alpha, x, beta)), T(1)))
FUSELINE_GATE_FUNCTION(Elu, x < 0 ? (alpha * expm1(x)) : x)
FUSELINE_GATE_FUNCTION(Softsign, x / (1 + fabs(x)))
FUSELINE_GATE_FUNCTION(Softplus, scalar::softplus(x))
FUSELINE_GATE_FUNCTION(ApproximateSigmoid, approximate::binary_sigmoid(approximate::kLog2E* x))
FUSELINE_GATE_FUNCTION(ApproximateTanh, ptx::approximate_tanh(x))
#undef FUSELINE_GATE_FUNCTION

// `Config` gives Element, kCell, kDirections, kReversed, kBatchMajorInput, kBatchMajorOutput, kClip
// (0 for none), kCoupledGates, kResetsFirst, kPeepholes, and
//   kHidden                the hidden size, or 0 if it differs from call to call;
//   kLanes                 the threads of a sequence if it has less than a warp, and else 32;
//   Operand                the type in which the state is multiplied: Element, or scaled float16;
//   apply(side, index, x)  one of a direction's gate functions.
// The matmuls of the input are stored as `Projected`.
template <class Config, class Projected = typename Config::Real>
class Step : Config {
 public:
  using Element = typename Config::Element;
  using Operand = typename Config::Operand;
  using Real = Compute<Element>;
  using Config::kCell;

  struct Arguments {
    int step;         // -1 takes up the initial state.
    int only_resets;  // Leaves the reset state in `operand`, for a GRU that resets first.
    int hidden;
    const void* matmuls;   // Of the input: [directions,gates,hidden] a frame.
    const Real* recalled;  // Of `operand`: [directions,batch,gates,hidden].
    Operand* operand;      // [directions,batch,hidden], as `carried` is for each of the two states.
    Real* carried;
    float* peaks;                // [directions,batch]. These two serve a scaled operand.
    const float* weight_scales;  // [directions,gates,hidden]
    const Element* bias;         // This and the output may be null.
    const Element* peepholes;
    Element* output;
    Batch batch;
    States<Element> states;
  };

  struct State {
    Real hidden;
    Real cell;
  };

  // All that a step reads, but for the matmuls of the state.
  struct Loaded {
    State state;
    struct {
      Real matmul;  // Of the input.
      Real input_bias;
      Real recalled_bias;
      Real recalled_scale;
    } gates[kGates<kCell>];
  };

  static __device__ void run(const Arguments& arguments) {
    take_turn();
    if constexpr (Config::kLanes == kWarpThreads) {
      Step(arguments, blockIdx.x, blockIdx.y * blockDim.x + threadIdx.x).run_unit();
    } else {
      // A thread past the batch has no unit, but its warp needs it.
      const int64_t row = thread_in_grid() / Config::kLanes;
      const bool has_row = row < arguments.batch.rows;
      Step(arguments, has_row ? row : 0, has_row ? threadIdx.x % Config::kLanes : Config::kLanes)
          .run_unit();
    }
  }

  __device__ Step(const Arguments& arguments, int row, int unit)
      : arguments_(arguments), unit_(unit), row_(row) {}

  __device__ __forceinline__ Loaded load() const {
    Loaded loaded = {{carried(0), kCell == Cell::kLstm ? carried(1) : 0}};
#pragma unroll
    for (int gate = 0; gate < kGates<kCell>; ++gate) {
      const auto bias = [&](int which) -> Real {
        return arguments_.bias != nullptr ? widen(arguments_.bias[at(2 * side_ + which, gate)]) : 0;
      };
      loaded.gates[gate] = {widen(*matmul(step_, gate)), bias(0), bias(1),
                            kScaled ? arguments_.weight_scales[at(side_, gate)] : 1};
    }
    return loaded;
  }

  // `recalled(gate)` is the gate's matmul with `operand`.
  template <class Recalled>
  __device__ __forceinline__ void finish(const Loaded& loaded, Recalled recalled) const {
    const State state = loaded.state;
    Sums sums[kGates<kCell>];
#pragma unroll
    for (int gate = 0; gate < kGates<kCell>; ++gate) {
      const auto& own = loaded.gates[gate];
      const Real scale = kScaled ? state_scale(step_).down * own.recalled_scale : 1;
      sums[gate] = {own.matmul + own.input_bias, recalled(gate) * scale + own.recalled_bias};
    }
    if constexpr (Config::kResetsFirst) {
      if (arguments_.only_resets != 0) {
        store_operand(activate(0, sums[1].input + sums[1].recalled) * state.hidden);
        return;
      }
    }
    const State moved = advance(state, sums);
    const bool is_live = time_of(step_) < state_row_.length;
    const int64_t frame = batch_.frame<Config::kBatchMajorOutput>(time_of(step_), row_);
    write(arguments_.output, (frame * Config::kDirections + side_) * units_ + unit_,
          is_live ? moved.hidden : 0);
    store(is_live ? moved : state);
  }

 private:
  static constexpr bool kScaled = !kIsSame<Operand, Element>;

  // A gate's matmuls with the input and with the state, each with its bias.
  struct Sums {
    Real input;
    Real recalled;
  };

  __device__ void run_unit() const {
    if (unit_ >= units_) return;
    if (step_ < 0) {
      if (kScaled && unit_ == 0) arguments_.peaks[sequence_] = state_row_.peak;
      store({initial(arguments_.states.initial_hidden)[unit_],
             initial(arguments_.states.initial_cell)[unit_]});
      return;
    }
    finish(load(), [&](int gate) { return arguments_.recalled[at(sequence_, gate)]; });
  }

  // Keeps the state for the next step, or returns it after the last.
  __device__ void store(State state) const {
    if (step_ + 1 == batch_.steps) {
      write(arguments_.states.final_hidden, index_, state.hidden);
      write(arguments_.states.final_cell, index_, state.cell);
      return;
    }
    carried(0) = state.hidden;
    if (kCell == Cell::kLstm) carried(1) = state.cell;
    store_operand(state.hidden);
    // These come from DRAM while the library multiplies.
    for (int gate = 0; gate < kGates<kCell>; ++gate) ptx::prefetch_line(matmul(step_ + 1, gate));
  }

  __device__ Real& carried(int which) const {
    return arguments_.carried[int64_t{which} * Config::kDirections * batch_.rows * units_ + index_];
  }
  __device__ InitialState<Element> initial(const Element* states) const {
    return {states, batch_, side_, row_, units_};
  }
  __device__ float initial_peak() const {
    if (!kScaled) return 0;
    return step_ < 0 ? initial(arguments_.states.initial_hidden).template peak<Config::kLanes>()
                     : arguments_.peaks[sequence_];
  }
  __device__ Scale state_scale(int step) const {
    return state_row_.scale_before(step, batch_, is_reversed_);
  }
  __device__ void store_operand(Real value) const {
    arguments_.operand[index_] =
        narrow<Operand>(kScaled ? value * state_scale(step_ + 1).up : value);
  }

  __device__ State advance(State state, const Sums* sums) const {
    const auto total = [&](int gate) { return sums[gate].input + sums[gate].recalled; };
    if constexpr (kCell == Cell::kLstm) {
      const auto gate = [&](int index, Real cell) {
        if (!Config::kPeepholes) return activate(0, total(index));
        const Real peephole = widen(arguments_.peepholes[(side_ * 3 + index) * units_ + unit_]);
        return activate(0, total(index) + peephole * cell);
      };
      const Real admit = gate(0, state.cell);
      const Real keep = Config::kCoupledGates ? 1 - admit : gate(2, state.cell);
      const Real cell = keep * state.cell + admit * activate(1, total(3));
      return {gate(1, cell) * Config::apply(side_, 2, cell), cell};
    } else if constexpr (kCell == Cell::kGru) {
      const Real update = activate(0, total(0));
      const Real reset = Config::kResetsFirst ? 1 : activate(0, total(1));
      const Real candidate = activate(1, sums[2].input + reset * sums[2].recalled);
      return {(1 - update) * candidate + update * state.hidden, 0};
    } else {
      return {activate(0, total(0)), 0};
    }
  }

  __device__ Real activate(int function, Real sum) const {
    if constexpr (Config::kClip > 0) {
      sum = scalar::minimum<Real>(scalar::maximum<Real>(sum, -Config::kClip), Config::kClip);
    }
    return Config::apply(side_, function, sum);
  }

  __device__ int time_of(int step) const { return is_reversed_ ? batch_.steps - 1 - step : step; }
  __device__ const Projected* matmul(int step, int gate) const {
    const int64_t frame = batch_.frame<Config::kBatchMajorInput>(time_of(step), row_);
    return static_cast<const Projected*>(arguments_.matmuls) +
           at(frame * Config::kDirections + side_, gate);
  }

  __device__ int64_t at(int64_t row, int gate) const {
    return (row * kGates<kCell> + index_of_gate<Config>(gate)) * units_ + unit_;
  }

  static __device__ void write(Element* to, int64_t index, Real value) {
    if (to != nullptr) to[index] = narrow<Element>(value);
  }

  const Arguments& arguments_;
  const Batch batch_ = arguments_.batch;
  const int step_ = arguments_.step;
  const int units_ = Config::kHidden > 0 ? Config::kHidden : arguments_.hidden;
  const int unit_;
  const int row_;
  const int side_ = Config::kDirections == 1 ? 0 : blockIdx.z;
  const bool is_reversed_ = Config::kReversed || side_ == 1;
  const int64_t sequence_ = int64_t{side_} * batch_.rows + row_;
  const int64_t index_ = sequence_ * units_ + unit_;
  const Row<kCell> state_row_ = {initial_peak(), batch_.length(row_)};
};

}  // namespace fuseline::cuda::recurrent
