// Weights as scaled float16. For the order that they have on chip, see
// kernels/recurrent/persistent.cuh.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cuda/lowering.h"
#include "ops/recurrent_stack.h"

namespace fuseline::cuda {

// How a layer's matrix is dealt out. Each warp takes a group of units and a run of columns; the
// runs of one group come together. What lies past the matrix is zero.
struct WarpShare {
  int units;    // A multiple of 8.
  int columns;  // A multiple of 32.
  int groups;
  int runs;
  int parts;

  // What of one warp's share does not fit in its registers.
  [[nodiscard]] int shared_bytes() const;
};

struct PackedWeights {
  Location values;
  Location scales;  // float [layer,direction]: what the values must be multiplied by.
};

// Packs the input weights or the state weights of each layer, as `operand` says: a ResidentWeights
// for each [layer,direction,group,run].
PackedWeights pack_weights(std::span<const Node* const> layers, Recurrent::Operand operand,
                           const WarpShare& share, const LoweringContext& context);

// A layer's state weights in their own order, for the library.
PackedWeights narrow_state_weights(const Node& layer, const LoweringContext& context);

// float [layer,direction,units,4]: each gate's two biases summed, but for a GRU's last gate, whose
// state bias comes fourth.
Location pack_biases(const RecurrentStack& stack, int units, const LoweringContext& context);

// float [columns,units + 1], with the bias last.
Location pack_head(const RecurrentStack::Head& head, int units, const LoweringContext& context);

}  // namespace fuseline::cuda
