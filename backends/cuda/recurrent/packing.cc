#include "backends/cuda/recurrent/packing.h"

#include <algorithm>

#include "ops/fused/fusion.h"
#include "ops/weights.h"

namespace fuseline::cuda {
namespace {

constexpr int kFragmentBytes = 512;
constexpr int kRegisterFragments = 32;
constexpr double kRestScale = 2048;
constexpr int kGateSlots = 4;

// A copy of a stack's body, in which to derive what is packed. Constants fold as they are derived.
struct StackCopy {
  explicit StackCopy(const Node& fusion)
      : graph(fusion_body(fusion, kRecurrentFusion)->clone()),
        stack(describe_recurrent_stack(graph)) {}

  Value* number(double value) { return builder.scalar(ElementType::kFloat32, value); }
  Value* floats(Value* x, Shape shape) {
    return builder.cast(builder.reshape(x, std::move(shape)), ElementType::kFloat32);
  }
  // [directions * gates * hidden, columns]
  Value* matrix(int layer, Recurrent::Operand operand) {
    Value* weights = stack.layers[layer]->operand(operand);
    const Shape& shape = weights->shape();
    return floats(weights, {shape[0] * shape[1], shape[2]});
  }

  Graph graph;
  RecurrentStack stack;
  Builder builder{graph};
};

// A matrix as float16 parts, and the scale of each row.
struct ScaledMatrix {
  ScaledMatrix(StackCopy& copy, Value* matrix, int count) {
    Builder& builder = copy.builder;
    Value* up = float16_scales(builder, peaks_along(builder, matrix, 1));
    Value* scaled = builder.mul(matrix, up);
    parts.push_back(builder.cast(scaled, ElementType::kFloat16));
    if (count == 2) {
      Value* rest = builder.sub(scaled, builder.cast(parts[0], ElementType::kFloat32));
      parts.push_back(
          builder.cast(builder.mul(rest, copy.number(kRestScale)), ElementType::kFloat16));
    }
    scales = builder.div(copy.number(1), up);
  }

  Values parts;
  Value* scales;
};

// `offset(direction, gate, unit)` for each row of a layer's matrix, and then for the rows of zeros
// that pad it to four gates of `units` units.
template <class Offset>
Offsets gate_row_offsets(const RecurrentStack& stack, int units, Offset offset) {
  const Recurrent& op = stack.op();
  const std::int64_t gates = gate_count(op.cell);
  Offsets rows(op.directions() * gates * stack.hidden());
  for (int direction = 0; direction < op.directions(); ++direction) {
    for (int gate = 0; gate < kGateSlots; ++gate) {
      for (int unit = 0; unit < units; ++unit) {
        const int place = offset(direction, gate, unit);
        if (gate < gates && unit < stack.hidden()) {
          rows[(direction * gates + op.gate_positions[gate]) * stack.hidden() + unit] = place;
        } else {
          rows.push_back(place);
        }
      }
    }
  }
  return rows;
}

// A fragment is 16 rows by 8 words of k. In it, a lane has four words: one for its unit's first
// gate, one for its second, and both again 4 words on.
class FragmentLayout {
 public:
  explicit FragmentLayout(const WarpShare& share)
      : share_(share),
        per_word_(share.is_tf32 ? 1 : 2),
        steps_(share.columns / (8 * per_word_)),
        part_words_(share.units / 4 * steps_ * kFragmentWords),
        warp_words_(part_words_ * (share.is_tf32 ? 1 : share.parts)) {}

  [[nodiscard]] int part_fragments() const { return part_words_ / kFragmentWords; }
  [[nodiscard]] std::int64_t part_bytes() const { return std::int64_t{4} * part_words_; }
  [[nodiscard]] std::int64_t direction_bytes() const {
    return std::int64_t{4} * share_.groups * share_.runs * warp_words_;
  }

  [[nodiscard]] int row_offset(int direction, int gate, int unit) const {
    const int group = direction * share_.groups + unit / share_.units;
    const int tile = unit % share_.units / 8 * 2 + gate / 2;
    return per_word_ * (group * share_.runs * warp_words_ + tile * steps_ * kFragmentWords +
                        unit % 8 * 16 + gate % 2);
  }

  [[nodiscard]] Offsets column_offsets() const {
    Offsets offsets;
    for (int column = 0; column < share_.runs * share_.columns; ++column) {
      const int word = column % share_.columns / per_word_;
      offsets.push_back(per_word_ * (column / share_.columns * warp_words_ +
                                     word / 8 * kFragmentWords + word % 4 * 4 + word % 8 / 4 * 2) +
                        column % per_word_);
    }
    return offsets;
  }

 private:
  static constexpr int kFragmentWords = kFragmentBytes / 4;

  WarpShare share_;
  int per_word_;
  int steps_;
  int part_words_;
  int warp_words_;
};

// [directions, slots * hidden], for as many of the four slots as the cell uses.
Value* summed_biases(StackCopy& copy, const Node& layer) {
  Builder& builder = copy.builder;
  const Recurrent& op = copy.stack.op();
  const int gates = gate_count(op.cell);
  const std::int64_t hidden = copy.stack.hidden();
  Value* bias = layer.operand(Recurrent::kBias);
  bias = is_zeros(bias) ? builder.broadcast(copy.number(0), bias->shape())
                        : builder.cast(bias, ElementType::kFloat32);
  const auto of_gate = [&](int matmul, int gate) {
    return builder.slice(bias, 1, (matmul * gates + op.gate_positions[gate]) * hidden, hidden);
  };
  Values slots;
  for (int gate = 0; gate < gates; ++gate) {
    if (op.cell == Cell::kGru && gate == 2) {
      slots.insert(slots.end(), {of_gate(0, gate), of_gate(1, gate)});
    } else {
      slots.push_back(builder.add(of_gate(0, gate), of_gate(1, gate)));
    }
  }
  return builder.concat(slots, 1);
}

}  // namespace

int WarpShare::shared_bytes() const {
  return std::max(parts * FragmentLayout(*this).part_fragments() - kRegisterFragments, 0) *
         kFragmentBytes;
}

PackedWeights pack_weights(const Node& fusion, int first, int count, Recurrent::Operand operand,
                           const WarpShare& share, WeightPacker& packer) {
  StackCopy copy(fusion);
  const FragmentLayout layout(share);
  const int units = share.padded_units();
  const Offsets rows = gate_row_offsets(copy.stack, units, [&](int direction, int gate, int unit) {
    return layout.row_offset(direction, gate, unit);
  });
  const Offsets scale_places =
      gate_row_offsets(copy.stack, units, [&](int direction, int gate, int unit) {
        return (direction * units + unit) * kGateSlots + gate;
      });
  const std::int64_t matrix_bytes = copy.stack.op().directions() * layout.direction_bytes();
  const std::int64_t scale_bytes = share.is_tf32 ? 0 : 4 * std::ssize(scale_places);

  std::vector<PackJob> jobs(count);
  for (int layer = 0; layer < count; ++layer) {
    Value* matrix = copy.matrix(first + layer, operand);
    const auto add_part = [&](const Value* part) {
      jobs[layer].push_back(
          {.weight = part,
           .type = part->element(),
           .length = matrix->shape()[1].constant(),
           .lines = rows,
           .elements = layout.column_offsets(),
           .start = layer * matrix_bytes + std::ssize(jobs[layer]) * layout.part_bytes()});
    };
    if (share.is_tf32) {
      add_part(matrix);
      continue;
    }
    const ScaledMatrix scaled(copy, matrix, share.parts);
    std::ranges::for_each(scaled.parts, add_part);
    jobs[layer].push_back({.weight = scaled.scales,
                           .type = ElementType::kFloat32,
                           .length = 1,
                           .lines = scale_places,
                           .start = count * matrix_bytes + layer * scale_bytes});
  }
  const Location packed = packer.pack(fusion, count * (matrix_bytes + scale_bytes), jobs);
  return {packed, packed + count * matrix_bytes};
}

PackedWeights narrow_state_weights(const Node& fusion, WeightPacker& packer) {
  StackCopy copy(fusion);
  const ScaledMatrix scaled(copy, copy.matrix(0, Recurrent::kStateWeights), 1);
  return {packer.keep(fusion, scaled.parts[0]), packer.keep(fusion, scaled.scales)};
}

Location pack_biases(const Node& fusion, int units, WeightPacker& packer) {
  StackCopy copy(fusion);
  const Recurrent& op = copy.stack.op();
  const int used_slots = op.cell == Cell::kRnn ? 1 : kGateSlots;
  Offsets slots;
  for (const bool is_used : {true, false}) {
    for (int slot = 0; slot < op.directions() * kGateSlots; ++slot) {
      if ((slot % kGateSlots < used_slots) != is_used) continue;
      slots.push_back(slot / kGateSlots * units * kGateSlots + slot % kGateSlots);
    }
  }
  std::vector<PackJob> jobs;
  std::int64_t bytes = 0;
  for (const Node* layer : copy.stack.layers) {
    jobs.push_back({{.weight = summed_biases(copy, *layer),
                     .type = ElementType::kFloat32,
                     .length = copy.stack.hidden(),
                     .lines = slots,
                     .elements = evenly_spaced(units, kGateSlots),
                     .start = bytes}});
    bytes += 4 * std::ssize(slots) * units;
  }
  return packer.pack(fusion, bytes, jobs);
}

Location pack_head(const Node& fusion, int units, WeightPacker& packer) {
  StackCopy copy(fusion);
  const RecurrentStack::Head head = copy.stack.head.value_or(RecurrentStack::Head());
  const std::int64_t columns = head.weights->shape()[1].constant();
  const Offsets lines = evenly_spaced(columns, units + 1);
  const PackJob job = {
      {.weight = head.weights,
       .type = ElementType::kFloat32,
       .length = copy.stack.hidden(),
       .by_columns = true,
       .lines = lines,
       .elements = evenly_spaced(units)},
      {.weight =
           head.bias != nullptr ? head.bias : copy.builder.broadcast(copy.number(0), {columns}),
       .type = ElementType::kFloat32,
       .length = 1,
       .lines = lines,
       .elements = {units}}};
  return packer.pack(fusion, 4 * columns * (units + 1), {&job, 1});
}

}  // namespace fuseline::cuda
