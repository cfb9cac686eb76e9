#pragma once

#include <cstdint>

#include "fuseline/model.h"

namespace fuseline {

// Small models have widths of up to 128. Large ones have widths of up to 384, and odder ones.
enum class ModelScale : std::uint8_t { kSmall, kLarge };

// A float32 model that depends only on the arguments, with the open sizes "b" and "n".
//
// It strings together the patterns that Fuseline fuses, each of which is often a near miss: another
// axis or constant, swapped operands, another broadcast, a weight that is an input, or a value from
// the inside that is used again or is an output.
Model random_model(std::uint64_t seed, ModelScale scale);

struct AttentionModel {
  Model model;
  // If so, a fusion may ignore a NaN in a hidden key or value, which the unfused graph spreads.
  bool is_causal;
};

// Likewise, a model around one attention, in any spelling, or a near miss of it.
AttentionModel random_attention_model(std::uint64_t seed, ModelScale scale);

}  // namespace fuseline
