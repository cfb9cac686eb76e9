// One layer of an LSTM, a GRU or a plain RNN, in one direction or both.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/op.h"

namespace fuseline {

// The gates stand in ONNX's order. LSTM: input, output, forget, cell. GRU: update, reset, hidden.
enum class Cell : std::uint8_t { kRnn, kGru, kLstm };

constexpr int gate_count(Cell cell) { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }
// The hidden state, and for an LSTM the cell state.
constexpr int state_count(Cell cell) { return cell == Cell::kLstm ? 2 : 1; }

// For each gate in ONNX's order, its place among the blocks of a layer's weights and biases.
using GatePositions = std::array<int, 4>;
constexpr GatePositions kOnnxGatePositions = {0, 1, 2, 3};

enum class Direction : std::uint8_t { kForward, kReverse, kBoth };

// One of the functions that ONNX allows in a recurrent cell.
struct GateFunction {
  enum class Kind : std::uint8_t {
    kSigmoid,
    kTanh,
    kRelu,
    kAffine,
    kLeakyRelu,
    kThresholdedRelu,
    kScaledTanh,
    kHardSigmoid,
    kElu,
    kSoftsign,
    kSoftplus,
  };
  // ONNX's names, in the order of Kind.
  static constexpr std::array kNames = {
      "Sigmoid",    "Tanh",        "Relu", "Affine",   "LeakyRelu", "ThresholdedRelu",
      "ScaledTanh", "HardSigmoid", "Elu",  "Softsign", "Softplus"};

  Kind kind;
  float alpha = 0;
  float beta = 0;

  [[nodiscard]] double operator()(double x) const;
  bool operator==(const GateFunction&) const = default;
};

// One direction's usual functions: ONNX's f for an RNN, f and g for a GRU, f, g and h for an LSTM.
std::vector<GateFunction> default_gate_functions(Cell cell);

// With T steps, B sequences, I inputs, H hidden units, D directions and G gates:
//
//   operands  x [T,B,I], input weights [D,GH,I], state weights [D,GH,H], bias [D,2GH] (that of the
//             input product, then that of the state product), initial hidden state [D,B,H];
//             for an LSTM, the initial cell state [D,B,H];
//             if `has_peepholes`, [D,3H] for the input, output and forget gates;
//             if `has_lengths`, last, int32 [B].
//   results   the sequence [T,B,DH], the final hidden state [D,B,H], and an LSTM's final cell
//   state.
//
// A length outside [0,T] fails the call. A sequence is zero past its length, and the reverse
// direction starts from its last step. With lengths, a sequence of no steps has final states of
// zero.
struct Recurrent {
  enum Operand : std::uint8_t {
    kInput,
    kInputWeights,
    kStateWeights,
    kBias,
    kHidden,
    kCellState,
    kPeepholes
  };
  enum Result : std::uint8_t { kSequence, kFinalHidden, kFinalCellState };

  Cell cell;
  Direction direction = Direction::kForward;
  // Those of each direction in turn. Empty stands for the usual ones.
  std::vector<GateFunction> functions;
  std::optional<float> clip;  // Bounds the arguments of f and g.
  bool has_peepholes = false;
  bool has_lengths = false;
  bool coupled_gates = false;        // LSTM: the forget gate is one less the input gate.
  bool linear_before_reset = false;  // GRU: the reset gate scales the state's product and its bias.
  GatePositions gate_positions = kOnnxGatePositions;  // Always these for a GRU that resets first.

  [[nodiscard]] int directions() const { return direction == Direction::kBoth ? 2 : 1; }
  [[nodiscard]] bool is_reversed(int index) const {
    return direction == Direction::kReverse || index == 1;
  }
  // Whether a step takes a second state product, of the state after the reset gate.
  [[nodiscard]] bool resets_first() const { return cell == Cell::kGru && !linear_before_reset; }
  [[nodiscard]] std::vector<GateFunction> functions_of(int index) const;
  // Whether it has the usual functions, and no clip, peepholes, lengths or coupled gates.
  [[nodiscard]] bool is_plain() const;

  static constexpr OpTraits kTraits = {.is_costly = true};
  [[nodiscard]] std::string name() const;
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

// Throws if one of the lengths is outside [0, steps].
void require_lengths_within(std::span<const std::int32_t> lengths, std::int64_t steps);

}  // namespace fuseline
