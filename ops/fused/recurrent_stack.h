// The body of a recurrent fusion, as back ends read it.
#pragma once

#include <optional>
#include <vector>

#include "ops/fused/fusion.h"
#include "ops/recurrent.h"

namespace fuseline {

constexpr FusionKind kRecurrentFusion = {"recurrent"};

// Layers that each read the sequence of the one before. They share one op and one hidden size, and
// their weights and biases are weights in the sense of ops/weights.h, computed inside the body. A
// bidirectional layer stands alone.
//
// Every pointer is into the body. An initial state is an input of the body, a constant, or zeros.
// A final state is an output of the body, or is not wanted. Lengths are common to all layers.
struct RecurrentStack {
  // A sequence outside the stack: [T,B,width], or [B,T,width] if it is batch major.
  struct Sequence {
    const Value* value;
    bool is_batch_major = false;
  };

  // result[B,M] = the last layer's hidden state at the last step x weights[H,M] + bias[M].
  struct Head {
    const Value* result;
    Value* weights;
    Value* bias = nullptr;
  };

  std::vector<const Node*> layers;
  Sequence input;
  std::optional<Sequence> output;  // Unset if it is not wanted.
  std::optional<Head> head;

  [[nodiscard]] const Recurrent& op() const { return *layers.front()->as<Recurrent>(); }
  [[nodiscard]] ElementType element() const { return input.value->element(); }
  [[nodiscard]] std::int64_t hidden() const {
    return layers.front()->operand(Recurrent::kStateWeights)->shape()[2].constant();
  }
};

RecurrentStack describe_recurrent_stack(const Graph& body);

// Whether `value` is a constant of zeros, or is broadcast, sliced or reshaped from one.
bool is_zeros(const Value* value);

// Whether `node` swaps the first two of three axes.
bool swaps_time_and_batch(const Node& node);

}  // namespace fuseline
