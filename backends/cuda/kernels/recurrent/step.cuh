// The pointwise part of one step of any recurrent layer; the library makes the products.
//
// A thread has one unit of one sequence in one direction. There are no tiles and no barriers: the
// state stays in global memory between launches.
#pragma once

#include "backends/cuda/kernels/recurrent/common.cuh"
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
#undef FUSELINE_GATE_FUNCTION

// `Config` gives Element, kCell, kDirections, kReversed, kBatchMajorInput, kBatchMajorOutput, kClip
// (0 for none), kCoupledGates, kResetsFirst, and `apply(index, x)`, which counts the functions of
// both directions in turn.
template <class Config>
class Step : Config {
 public:
  using Element = typename Config::Element;
  using Real = Compute<Element>;

  struct Arguments {
    int step;         // -1 takes up the initial state.
    int only_resets;  // Leaves the reset state in `operand`, for a GRU that resets first.
    int hidden;
    const Real* products;  // Of the input: [directions,gates,hidden] a frame.
    const Real* recalled;  // Of `operand`: [directions,batch,gates,hidden].
    Element* operand;      // [directions,batch,hidden], as `carried` is for each of the two states.
    Real* carried;
    const Element* bias;  // These three may be null.
    const Element* peepholes;
    Element* output;
    Batch batch;
    States<Element> states;
  };

  static __device__ void run(const Arguments& arguments) {
    const int64_t count = int64_t{Config::kDirections} * arguments.batch.rows * arguments.hidden;
    const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (index < count)
      Step(arguments, index).run_unit(arguments.carried[index], arguments.carried[count + index]);
  }

 private:
  using Config::kCell;
  static constexpr int kFunctions = kCell == Cell::kLstm ? 3 : kCell == Cell::kGru ? 2 : 1;

  __device__ Step(const Arguments& arguments, int64_t index)
      : arguments_(arguments), batch_(arguments.batch), index_(index) {}

  __device__ void run_unit(Real& hidden, Real& cell) const {
    const auto& [initial_hidden, initial_cell, final_hidden, final_cell] = arguments_.states;
    const bool is_live = time_ < batch_.length(row_);
    if (arguments_.step < 0) {
      hidden = batch_.has_state(row_) ? read(initial_hidden, index_) : 0;
      cell = batch_.has_state(row_) ? read(initial_cell, index_) : 0;
    } else if (Config::kResetsFirst && arguments_.only_resets != 0) {
      arguments_.operand[index_] = narrow<Element>(activate(0, input(1) + recalled(1)) * hidden);
      return;
    } else {
      if (is_live) hidden = next_hidden(hidden, cell);
      const int64_t frame = batch_.frame<Config::kBatchMajorOutput>(time_, row_);
      write(arguments_.output, (frame * Config::kDirections + side_) * units_ + unit_,
            is_live ? hidden : 0);
    }
    arguments_.operand[index_] = narrow<Element>(hidden);
    if (arguments_.step + 1 == batch_.steps) {
      write(final_hidden, index_, hidden);
      write(final_cell, index_, cell);
    }
  }

  __device__ Real next_hidden(Real hidden, Real& cell) const {
    if constexpr (kCell == Cell::kLstm) {
      const auto gate = [&](int index) {
        const Real peek =
            arguments_.peepholes == nullptr
                ? 0
                : widen(arguments_.peepholes[(side_ * 3 + index) * units_ + unit_]) * cell;
        return activate(0, input(index) + recalled(index) + peek);
      };
      const Real admit = gate(0);
      cell = (Config::kCoupledGates ? 1 - admit : gate(2)) * cell +
             admit * activate(1, input(3) + recalled(3));
      return gate(1) * Config::apply(side_ * kFunctions + 2, cell);
    } else if constexpr (kCell == Cell::kGru) {
      const Real update = activate(0, input(0) + recalled(0));
      const Real reset = Config::kResetsFirst ? 1 : activate(0, input(1) + recalled(1));
      return (1 - update) * activate(1, input(2) + reset * recalled(2)) + update * hidden;
    } else {
      return activate(0, input(0) + recalled(0));
    }
  }

  __device__ Real activate(int function, Real sum) const {
    if constexpr (Config::kClip > 0) {
      sum = scalar::minimum<Real>(scalar::maximum<Real>(sum, -Config::kClip), Config::kClip);
    }
    return Config::apply(side_ * kFunctions + function, sum);
  }

  // A gate's product with the input, or with the state, and its bias.
  __device__ Real input(int gate) const {
    const int64_t frame = batch_.frame<Config::kBatchMajorInput>(time_, row_);
    return arguments_.products[at(frame * Config::kDirections + side_, gate)] +
           read(arguments_.bias, at(2 * side_, gate));
  }
  __device__ Real recalled(int gate) const {
    return arguments_.recalled[at(index_ / units_, gate)] +
           read(arguments_.bias, at(2 * side_ + 1, gate));
  }
  __device__ int64_t at(int64_t row, int gate) const {
    return (row * kGates<kCell> + gate) * units_ + unit_;
  }

  static __device__ Real read(const Element* from, int64_t index) {
    return from != nullptr ? widen(from[index]) : 0;
  }
  static __device__ void write(Element* to, int64_t index, Real value) {
    if (to != nullptr) to[index] = narrow<Element>(value);
  }

  const Arguments& arguments_;
  const Batch batch_;
  const int64_t index_;
  const int units_ = arguments_.hidden;
  const int unit_ = index_ % units_;
  const int row_ = index_ / units_ % batch_.rows;
  const int side_ = index_ / units_ / batch_.rows;
  const int time_ =
      Config::kReversed || side_ == 1 ? batch_.steps - 1 - arguments_.step : arguments_.step;
};

}  // namespace fuseline::cuda::recurrent
