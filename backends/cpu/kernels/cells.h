// The gates of a recurrent step, from the two products to the new states in one pass.
#pragma once

#include <cstdint>
#include <span>

#include "ops/recurrent.h"

namespace fuseline::cpu {

// Some hidden units of one sequence. Every array is padded to whole vectors, and points at the
// first of the units.
struct CellStep {
  const Recurrent& op;
  std::span<const GateFunction> functions;
  // ONNX's default functions, and no clip, peepholes or coupled gates.
  bool has_usual_gates;
  std::int64_t units;
  std::int64_t gate_stride;  // From one gate to the next, in the sums and the peepholes.
  const float* input_sums;   // Each product with its bias.
  const float* state_sums;
  const float* peepholes;  // Or null.
  const float* hidden;
  float* cell_state;  // Updated in place.
  float* result;
};

// Writes the next hidden state. For a GRU without linear_before_reset, the last gate's state sums
// are those of the state that `reset_hidden` gives.
void advance_cell(const CellStep& step);

// Writes a GRU's hidden state times its reset gate.
void reset_hidden(const CellStep& step);

}  // namespace fuseline::cpu
