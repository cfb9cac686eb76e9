// What each part of a projection body reads and writes, in the terms that its kernel needs.
#pragma once

#include <vector>

#include "passes/projection/body.h"

namespace fuseline::cuda {

constexpr int kSlabChannels = 32;
constexpr int kTileRows = 64;

// The full-width values that one branch or one section takes from memory or gives to it.
struct Traffic {
  int width = 0;
  Values row_major_inputs;  // Inputs of the body, and weights that vary along the rows.
  Values plane_inputs;      // Results of FromPlanes.
  Values scaled_inputs;     // Results of Unscale, each of a row-major input.
  Values channel_weights;
  Values biases;  // For each matmul of a section: the channel weight that starts its sums, or null.
  Values row_major_outputs;
  Values plane_outputs;  // Results of ToPlanes.

  [[nodiscard]] int slabs() const { return width / kSlabChannels; }
  // How many neighbouring channels a lane holds: as many as 16 bytes of the widest row-major type,
  // or, with planes alone, the two that keep their transposition free of bank conflicts.
  [[nodiscard]] int run() const;
  // Those of its channel weights, and two for each channel of a bias.
  [[nodiscard]] int channel_floats() const;
  // The registers that `channels` channels of all row-major inputs take in each thread.
  [[nodiscard]] int input_registers(int channels) const;
};

// A chain is bound by the instructions between its matmuls. So what it would add to their sums
// starts them instead, and `body` lacks those additions.
struct ProjectionDataflow {
  Graph body;
  ProjectionBody parts;
  Value* residual = nullptr;  // The one input of the one branch, if it starts the chain's sums.
  std::vector<Traffic> branches;
  std::vector<Traffic> sections;
  Values plane_inputs;  // Of all parts, each once, in their order in shared memory.
  // The row-major inputs that are not broadcast, each once: those worth prefetching.
  Values streamed_inputs;

  explicit ProjectionDataflow(const Graph& fused);

  // The branches, and then the sections.
  [[nodiscard]] std::vector<const Traffic*> traffic() const;
  // A bit for each row axis along which `value` is not broadcast.
  [[nodiscard]] unsigned axes_of(const Value* value) const;
};

inline int width_of(const Value* value) {
  return static_cast<int>(value->shape().back().constant());
}

// The channel that a slab's layout puts at `place` (0 to 7) of lane `quad_lane` (0 to 3).
constexpr int slab_channel(int run, int quad_lane, int place) {
  return place / run * 4 * run + quad_lane * run + place % run;
}

}  // namespace fuseline::cuda
