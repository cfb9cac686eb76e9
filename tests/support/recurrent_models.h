#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fuseline/graph_builder.h"
#include "tools/conformance/inputs.h"

namespace fuseline {

// A stack of layers as PyTorch exports it, with random weights under which the input matters.
// Inputs: x, h0, c0 and lengths. Outputs: y, sequence, hn and cn. Symbols: batch and steps.
struct StackModel {
  std::string op = "LSTM";
  int layers = 2;
  std::int64_t inputs = 12;
  std::int64_t hidden = 20;
  std::string direction = "forward";
  ElementType element = ElementType::kFloat32;
  bool batch_first = true;
  bool has_states = true;  // Whether h0 and c0 are inputs.
  bool has_bias = true;
  bool has_long_memory = false;  // Whether some units keep their state for hundreds of steps.
  bool has_lengths = false;
  bool has_peepholes = false;
  bool weights_are_inputs = false;
  std::int64_t head = 5;  // The width of the Linear on the last step, or 0 for none.
  // For each layer. Without any, a GRU has linear_before_reset.
  std::vector<GraphBuilder::Attribute> attributes;

  [[nodiscard]] Model build() const;
};

inline InputSpec sequences(std::int64_t batch, std::int64_t steps) {
  return {.sizes = {{"batch", batch}, {"steps", steps}}};
}

}  // namespace fuseline
