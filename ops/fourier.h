#pragma once

#include <cstdint>
#include <string>

#include "graph/op.h"

namespace fuseline {

// A discrete Fourier transform, in float32 or float64. The inverse divides by `points`.
//
//   operand   [..., samples, parts], with one part for real numbers and two for complex ones. The
//             count of samples is fixed, and those that are missing count as zero
//   result    [..., result_size, result_parts]
struct Fourier {
  std::int64_t points;
  bool is_inverse = false;
  bool is_onesided = false;  // Whether the spectrum leaves out the half that mirrors the other.

  [[nodiscard]] std::int64_t spectrum_size() const { return is_onesided ? points / 2 + 1 : points; }
  [[nodiscard]] std::int64_t source_size() const { return is_inverse ? spectrum_size() : points; }
  [[nodiscard]] std::int64_t result_size() const { return is_inverse ? points : spectrum_size(); }
  [[nodiscard]] std::int64_t result_parts() const { return is_inverse && is_onesided ? 1 : 2; }
  // Of the matrix that `expand` multiplies `operand` by.
  [[nodiscard]] Extents matrix_shape(const Type& operand) const;

  static constexpr OpTraits kTraits = {.is_costly = true};
  static std::string name() { return "Fourier"; }
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
  Values expand(Builder& builder, const Values& operands) const;
};

}  // namespace fuseline
