#include "backends/cpu/recurrent/recurrent_weights.h"

#include <algorithm>

#include "backends/cpu/threads/parallel.h"
#include "graph/host_tensor.h"
#include "ops/shared_copy.h"
#include "ops/source.h"

namespace fuseline::cpu {
namespace {

constexpr int kPeepholeGates = 3;

// The operands that Sources lists. Without peepholes, the bias stands in for them.
std::array<int, 4> weight_operands(const Recurrent& op) {
  return {Recurrent::kInputWeights, Recurrent::kStateWeights, Recurrent::kBias,
          op.has_peepholes ? Recurrent::kPeepholes : Recurrent::kBias};
}

}  // namespace

RecurrentLayer::RecurrentLayer(const Node& node)
    : op(*node.as<Recurrent>()),
      inputs(node.operand(Recurrent::kInputWeights)->shape()[2].constant()),
      units(node.operand(Recurrent::kStateWeights)->shape()[2].constant()),
      padded(round_up(units, kVectorFloats)),
      width(padded * gate_count(op.cell)) {
  for (int side = 0; side < op.directions(); ++side) {
    gates.push_back(
        {op.functions_of(side), op.functions_of(side) == default_gate_functions(op.cell) &&
                                    !op.clip && !op.has_peepholes && !op.coupled_gates});
  }
  Sources sources = {};
  for (float** source = sources.data(); const int operand : weight_operands(op)) {
    const Tensor* constant = constant_of(node.operand(operand));
    if (constant == nullptr) return;
    *source++ = static_cast<float*>(constant->data());
  }
  const Tensor arranged =
      host_tensor(ElementType::kFloat32, {op.directions(), direction_floats(true)});
  const std::span<float> own = arranged.values<float>();
  std::ranges::fill(own, 0);
  constant_ = arrange(sources, own.data(), true, 1);
  memory_ = shared_copy(arranged);
  const auto shared = [&](const float* place) {
    return memory_.values<float>().data() + (place - own.data());
  };
  for (DirectionWeights& side : std::span(*constant_).first(op.directions())) {
    side = {WeightMatrix::in_panels(shared(side.input.panels()), inputs, width),
            WeightMatrix::in_panels(shared(side.state.panels()), units, width), shared(side.biases),
            shared(side.peepholes)};
  }
}

std::int64_t RecurrentLayer::direction_floats(bool packs) const {
  return 2 * width + kPeepholeGates * padded + (packs ? (inputs + units) * width : 0);
}

std::int64_t RecurrentLayer::scratch_bytes(std::int64_t frames) const {
  return constant_ ? 0 : op.directions() * direction_floats(repays_packing(frames)) * 4;
}

LayerWeights RecurrentLayer::weights(const Frame& frame, float* scratch, std::int64_t frames,
                                     int threads) const {
  if (constant_) return *constant_;
  Sources sources = {};
  std::ranges::transform(weight_operands(op), sources.begin(),
                         [&](int operand) { return frame.operand<float>(operand); });
  return arrange(sources, scratch, repays_packing(frames), threads);
}

LayerWeights RecurrentLayer::arrange(const Sources& sources, float* memory, bool packs,
                                     int threads) const {
  const std::int64_t count = gate_count(op.cell);
  const auto append_gate = [&](const float* from, std::int64_t block) {
    std::fill(std::copy_n(from + block * units, units, memory), memory + padded, 0);
    memory += padded;
  };
  const auto matrix = [&](float* from, int side, std::int64_t depth) {
    const WeightMatrix stored = WeightMatrix::in_place(
        ElementType::kFloat32, {from + side * count * units * depth, 1, depth}, depth,
        count * units);
    if (!packs) return stored;
    const WeightMatrix panels = WeightMatrix::in_panels(memory, depth, width);
    memory += depth * width;
    parallel_for(threads_for(kElementWork * static_cast<double>(depth * width), threads), count,
                 [&](int, std::int64_t first, std::int64_t last) {
                   for (std::int64_t gate = first; gate < last; ++gate) {
                     gate_of(stored, gate).pack_into(panels, gate * padded);
                   }
                 });
    return panels;
  };

  LayerWeights all = {};
  for (int side = 0; side < op.directions(); ++side) {
    all[side].biases = memory;
    for (std::int64_t block = 0; block < 2 * count; ++block) {
      append_gate(sources[2],
                  (2 * side + block / count) * count + op.gate_positions[block % count]);
    }
    all[side].peepholes = memory;
    for (int gate = 0; op.has_peepholes && gate < kPeepholeGates; ++gate) {
      append_gate(sources[3], side * kPeepholeGates + gate);
    }
    all[side].input = matrix(sources[0], side, inputs);
    all[side].state = matrix(sources[1], side, units);
  }
  return all;
}

}  // namespace fuseline::cpu
