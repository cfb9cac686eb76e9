// Ops without operands.
#pragma once

#include <optional>
#include <string>

#include "graph/graph.h"

namespace fuseline {

struct Constant {
  Tensor value;  // On the host, and never written.

  static std::string name() { return "Constant"; }
  // The elements of a small constant. This is the one op whose text does not identify it.
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

// A symbolic size as an int64 scalar.
struct SizeValue {
  Dim size;

  static std::string name() { return "SizeValue"; }
  [[nodiscard]] std::string attributes() const { return size.to_string(); }
  static Types infer(const Types& operands);
  void evaluate(const Evaluation& evaluation) const;
};

// The int64 vector 0, 1, ..., size - 1.
struct Iota {
  Dim size;

  static std::string name() { return "Iota"; }
  [[nodiscard]] std::string attributes() const { return size.to_string(); }
  [[nodiscard]] Types infer(const Types& operands) const;
  static void evaluate(const Evaluation& evaluation);
};

// The data of a constant, or null for any other value.
const Tensor* constant_of(const Value* value);
// The number in a constant of one element.
std::optional<double> scalar_of(const Value* value);

}  // namespace fuseline
