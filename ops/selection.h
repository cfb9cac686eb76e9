// Ops that select a number of elements which only the data can tell. Their last result is that
// number, an int64 scalar. The others have room for the most, and are zero past it.
#pragma once

#include <string>

#include "graph/op.h"

namespace fuseline {

// For each image and class: takes boxes by falling score, and passes over each that overlaps one
// already taken.
//
//   operands   float32 boxes [images, boxes, 4] and scores [images, classes, boxes], then float32
//              scalars: the most that a box may overlap another, as a share of their union, and the
//              score that a box must exceed
//   results    the offsets in `scores` of the boxes taken, and their number
struct SuppressOverlaps {
  Dim most_per_class;
  // A box is [x, y, width, height] about its center, and not two opposite corners.
  bool centered = false;

  static constexpr OpTraits kTraits = {.runs_on_host = true};
  static std::string name() { return "SuppressOverlaps"; }
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

// Finds the distinct rows of a matrix. NaN equals itself here, and sorts above every number.
//
//   results    int64 vectors: where each distinct row first occurs, which of them each row is, and
//              how often each occurs; then their number
struct DistinctRows {
  bool sorted = true;  // Otherwise they are in the order in which they first occur.

  static constexpr OpTraits kTraits = {.runs_on_host = true};
  static std::string name() { return "DistinctRows"; }
  [[nodiscard]] std::string attributes() const { return sorted ? "sorted" : ""; }
  static Types infer(const Types& operands);
  void evaluate(const Evaluation& evaluation) const;
};

}  // namespace fuseline
