// Ops that combine the elements along some axes. All accumulate in float32 or better.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "graph/op.h"

namespace fuseline {

// kVariance is the biased one: the mean square distance from the mean.
enum class ReduceKind : std::uint8_t { kSum, kMean, kVariance, kProduct, kMin, kMax };

// Reduced axes stay, with size 1. The minimum and maximum pass NaN on; over no elements they give
// the type's largest and smallest value.
struct Reduce {
  ReduceKind kind;
  std::vector<int> axes;  // Ascending.

  [[nodiscard]] std::string name() const;
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

// (x - mean) / sqrt(variance + epsilon) over the last axis: LayerNorm without its scale and bias.
// Uncentered, the mean counts as zero, which is RMSNorm.
struct Normalize {
  double epsilon;
  bool centered = true;

  static std::string name() { return "Normalize"; }
  [[nodiscard]] std::string attributes() const;
  static Types infer(const Types& operands);
  void evaluate(const Evaluation& evaluation) const;
};

// Softmax, or its logarithm, over the last axis.
struct Softmax {
  bool logarithm = false;

  [[nodiscard]] std::string name() const { return logarithm ? "LogSoftmax" : "Softmax"; }
  static Types infer(const Types& operands);
  void evaluate(const Evaluation& evaluation) const;
  Range range(const Node& node, RangeFinder& finder) const;
};

}  // namespace fuseline
