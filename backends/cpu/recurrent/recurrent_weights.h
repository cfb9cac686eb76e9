// A recurrent layer's weights as its kernel reads them: the gates in ONNX's order, each padded to
// whole vectors. Constant ones are packed once. Live ones are packed by each call that has enough
// frames to repay it, and any other call reads the matrices where they lie.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "backends/cpu/lowering.h"
#include "backends/cpu/matmul/packed_weights.h"
#include "ops/recurrent.h"

namespace fuseline::cpu {

struct DirectionWeights {
  WeightMatrix input;
  WeightMatrix state;
  const float* biases;  // Of the input matmul, then of the state matmul.
  const float* peepholes;
};

using LayerWeights = std::array<DirectionWeights, 2>;

struct DirectionGates {
  std::vector<GateFunction> functions;
  bool are_usual;
};

class RecurrentLayer {
 public:
  // The node's weights are float32, of fixed shape, and not empty.
  explicit RecurrentLayer(const Node& node);

  // A call of `frames` frames lends this much scratch to `weights`.
  [[nodiscard]] std::int64_t scratch_bytes(std::int64_t frames) const;
  LayerWeights weights(const Frame& frame, float* scratch, std::int64_t frames, int threads) const;

  // The columns of one gate in a matrix that is not packed.
  [[nodiscard]] WeightMatrix gate_of(const WeightMatrix& matrix, std::int64_t gate) const {
    return matrix.columns(op.gate_positions[gate] * units, units);
  }

  const Recurrent& op;
  const std::int64_t inputs;
  const std::int64_t units;
  const std::int64_t padded;
  const std::int64_t width;  // Of a row of sums.
  std::vector<DirectionGates> gates;

 private:
  // The input weights, the state weights, the bias and any peepholes.
  using Sources = std::array<float*, 4>;

  [[nodiscard]] std::int64_t direction_floats(bool packs) const;
  LayerWeights arrange(const Sources& sources, float* memory, bool packs, int threads) const;

  Tensor memory_;
  std::optional<LayerWeights> constant_;
};

}  // namespace fuseline::cpu
