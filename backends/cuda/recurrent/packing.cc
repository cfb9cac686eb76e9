#include "backends/cuda/recurrent/packing.h"

#include <algorithm>
#include <cmath>

#include "graph/host_tensor.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

constexpr int kFragmentElements = 16 * 16;
constexpr int kRegisterFragments = 32;
constexpr float kRestScale = 2048;

// One direction's [gates,hidden,columns] weights, scaled to the top of float16's range.
class ScaledMatrix {
 public:
  ScaledMatrix(const Tensor& weights, int direction, int gates)
      : gates_(gates),
        hidden_(weights.shape()[1] / gates),
        columns_(weights.shape()[2]),
        values_(gates * hidden_ * columns_) {
    float peak = 0;
    std::int64_t index = direction * std::ssize(values_);
    for (float& value : values_) {
      value = static_cast<float>(real_at(weights, index++));
      if (std::isfinite(value)) peak = std::max(peak, std::abs(value));
    }
    scale_ = std::ldexp(1.0F, std::max(std::ilogb(peak), -100) - 14);
  }

  [[nodiscard]] float scale() const { return scale_; }

  [[nodiscard]] std::uint16_t at(int part, int gate, int unit, int column) const {
    if (gate >= gates_ || unit >= hidden_ || column >= columns_) return 0;
    const float value = values_[(gate * hidden_ + unit) * columns_ + column] / scale_;
    const std::uint16_t rounded = float_to_float16(value);
    return part == 0 ? rounded : float_to_float16((value - float16_to_float(rounded)) * kRestScale);
  }

 private:
  std::int64_t gates_;
  std::int64_t hidden_;
  std::int64_t columns_;
  std::vector<float> values_;
  float scale_;
};

int fragment_count(const WarpShare& share) {
  return share.parts * (share.units / 4) * (share.columns / 16);
}

// Writes one warp's fragments. In each, a lane has four pairs of columns: for its unit's first
// gate, for its second, and both again 8 columns on.
std::uint16_t* pack_share(const ScaledMatrix& matrix, const WarpShare& share, int first_unit,
                          int first_column, std::uint16_t* to) {
  const int tiles = share.units / 4;
  const int steps = share.columns / 16;
  for (int fragment = 0; fragment < fragment_count(share); ++fragment) {
    const int part = fragment / steps / tiles;
    const int tile = fragment / steps % tiles;
    const int step = fragment % steps;
    for (int index = 0; index < kFragmentElements; ++index) {
      const int lane = index / 8;
      const int pair = index / 2 % 4;
      *to++ = matrix.at(part, 2 * (tile % 2) + pair % 2, first_unit + 8 * (tile / 2) + lane / 4,
                        first_column + 16 * step + 8 * (pair / 2) + 2 * (lane % 4) + index % 2);
    }
  }
  return to;
}

Location add_floats(const std::vector<double>& values, const LoweringContext& context) {
  return context.add_constant(tensor_of_reals(ElementType::kFloat32, {std::ssize(values)}, values));
}

}  // namespace

int WarpShare::shared_bytes() const {
  return std::max(fragment_count(*this) - kRegisterFragments, 0) * kFragmentElements * 2;
}

PackedWeights pack_weights(std::span<const Node* const> layers, Recurrent::Operand operand,
                           const WarpShare& share, const LoweringContext& context) {
  const Recurrent& op = *layers.front()->as<Recurrent>();
  const Tensor fragments =
      host_tensor(ElementType::kFloat16, {std::ssize(layers), op.directions(), share.groups,
                                          share.runs, fragment_count(share), kFragmentElements});
  auto* next = static_cast<std::uint16_t*>(fragments.data());
  std::vector<double> scales;
  for (const Node* layer : layers) {
    for (int direction = 0; direction < op.directions(); ++direction) {
      const ScaledMatrix matrix(*constant_of(layer->operand(operand)), direction,
                                gate_count(op.cell));
      scales.push_back(matrix.scale());
      for (int warp = 0; warp < share.groups * share.runs; ++warp) {
        next = pack_share(matrix, share, warp / share.runs * share.units,
                          warp % share.runs * share.columns, next);
      }
    }
  }
  return {context.add_constant(fragments), add_floats(scales, context)};
}

PackedWeights narrow_state_weights(const Node& layer, const LoweringContext& context) {
  const Tensor& weights = *constant_of(layer.operand(Recurrent::kStateWeights));
  const Tensor narrowed = host_tensor(ElementType::kFloat16, weights.shape());
  auto* next = static_cast<std::uint16_t*>(narrowed.data());
  std::vector<double> scales;
  for (int direction = 0; direction < weights.shape()[0]; ++direction) {
    const ScaledMatrix matrix(weights, direction, 1);
    scales.push_back(matrix.scale());
    for (int row = 0; row < weights.shape()[1]; ++row) {
      for (int column = 0; column < weights.shape()[2]; ++column) {
        *next++ = matrix.at(0, 0, row, column);
      }
    }
  }
  return {context.add_constant(narrowed), add_floats(scales, context)};
}

Location pack_biases(const RecurrentStack& stack, int units, const LoweringContext& context) {
  const Recurrent& op = stack.op();
  const std::int64_t gates = gate_count(op.cell);
  std::vector<double> packed(stack.layers.size() * op.directions() * units * 4);
  for (std::size_t layer = 0; layer < stack.layers.size(); ++layer) {
    const Tensor* bias = constant_of(stack.layers[layer]->operand(Recurrent::kBias));
    if (bias == nullptr) continue;  // It is zeros.
    const std::int64_t hidden = bias->shape()[1] / (2 * gates);
    for (std::int64_t index = 0; index < bias->size(); ++index) {
      const std::int64_t direction = index / hidden / (2 * gates);
      const std::int64_t gate = index / hidden % (2 * gates);
      const std::int64_t slot = op.cell == Cell::kGru && gate == 5 ? 3 : gate % gates;
      packed[((layer * op.directions() + direction) * units + index % hidden) * 4 + slot] +=
          real_at(*bias, index);
    }
  }
  return add_floats(packed, context);
}

Location pack_head(const RecurrentStack::Head& head, int units, const LoweringContext& context) {
  const std::int64_t columns = head.weights.shape()[1];
  std::vector<double> packed(columns * (units + 1));
  for (std::int64_t index = 0; index < head.weights.size(); ++index) {
    packed[index % columns * (units + 1) + index / columns] = real_at(head.weights, index);
  }
  for (std::int64_t column = 0; head.bias && column < columns; ++column) {
    packed[column * (units + 1) + units] = real_at(*head.bias, column);
  }
  return add_floats(packed, context);
}

}  // namespace fuseline::cuda
