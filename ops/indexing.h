// Ops that read or write at indices, or find them.
//
// Indices are int32 or int64, and a negative one counts from the end. One out of range is an error.
#pragma once

#include <cstdint>
#include <string>

#include "graph/op.h"

namespace fuseline {

// Operands: data and indices, of one rank. With axis 1, result[i,j,k] = data[i, indices[i,j,k], k].
// The result has the indices' size along `axis` and the data's along the others. There, the indices
// have the data's size too, or have size 1 and are broadcast.
struct Gather {
  int axis;
  // A promise that no index is negative or out of range, so that a kernel need not report one.
  bool is_in_range = false;

  static std::string name() { return "Gather"; }
  [[nodiscard]] std::string attributes() const {
    return absl::StrCat("axis=", axis, is_in_range ? " in range" : "");
  }
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

enum class ScatterKind : std::uint8_t { kReplace, kAdd, kMul, kMin, kMax };

// Operands: data, indices and updates, which have the type that Gather gives for the first two. The
// result is the data, with each update combined into the element that Gather would have read.
// Updates of one element apply in any order. Reals are added or multiplied in a wider type, if
// there is one, and rounded once.
struct Scatter {
  int axis;
  ScatterKind kind = ScatterKind::kReplace;

  static std::string name() { return "Scatter"; }
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

// The first `count` elements of each row (the last axis) in sorted order, and their int64 indices.
// Equal elements keep their order, and NaN sorts above every number. ArgMax is a count of 1.
struct TopK {
  Dim count;
  bool largest = true;

  static std::string name() { return "TopK"; }
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

// The int64 numbers of a matrix's rows, in rising lexicographic order. Equal rows keep their order.
// NaN equals itself here, and sorts above every number.
struct RowOrder {
  static std::string name() { return "RowOrder"; }
  static Types infer(const Types& operands);
  static void evaluate(const Evaluation& evaluation);
};

// Each element plus all before it in its row (the last axis). Reals sum in float32 or better.
struct CumSum {
  static std::string name() { return "CumSum"; }
  static Types infer(const Types& operands);
  static void evaluate(const Evaluation& evaluation);
};

// The int64 places of the true elements of a bool vector, in order. There must be `count` of them.
struct TruePlaces {
  Dim count;

  static std::string name() { return "TruePlaces"; }
  [[nodiscard]] std::string attributes() const { return count.to_string(); }
  [[nodiscard]] Types infer(const Types& operands) const;
  static void evaluate(const Evaluation& evaluation);
  Values expand(Builder& builder, const Values& operands) const;
};

}  // namespace fuseline
