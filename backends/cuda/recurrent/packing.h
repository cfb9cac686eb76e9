// A stack's weights as the recurrent kernels read them. For the order that they have on chip, see
// kernels/recurrent/persistent.cuh.
#pragma once

#include <cstdint>

#include "backends/cuda/weights/packer.h"
#include "ops/fused/recurrent_stack.h"

namespace fuseline::cuda {

// How a layer's matrix is dealt out. Each warp takes a group of units and a run of columns; the
// runs of one group come together. What lies past the matrix is zero.
struct WarpShare {
  int units;    // A multiple of 8.
  int columns;  // A multiple of 32.
  int groups;
  int runs;
  int parts;
  // Whether the matmuls are TF32 rather than float16. Such a matrix is packed as it is, in one
  // part and without scales.
  bool is_tf32 = false;

  [[nodiscard]] int padded_units() const { return groups * units; }
  // What of one warp's share does not fit in its registers.
  [[nodiscard]] int shared_bytes() const;
};

// Each row of a float16 matrix is scaled to the top of its range.
struct PackedWeights {
  Location values;
  Location scales;  // What each row must be multiplied by, as float.
};

// All of these take the stack's fusion.

// The input or the state weights, as `operand` says, of `count` layers from `first` on: a
// ResidentWeights for each [layer,direction,group,run], and scales [layer,direction,units,4].
PackedWeights pack_weights(const Node& fusion, int first, int count, Recurrent::Operand operand,
                           const WarpShare& share, WeightPacker& packer);

// A layer's state weights in their own order, for the library.
PackedWeights narrow_state_weights(const Node& fusion, WeightPacker& packer);

// float [layer,direction,units,4]: each gate's two biases summed, but for a GRU's last gate, whose
// state bias comes fourth.
Location pack_biases(const Node& fusion, int units, WeightPacker& packer);

// float [columns,units + 1], with the bias last.
Location pack_head(const Node& fusion, int units, WeightPacker& packer);

}  // namespace fuseline::cuda
