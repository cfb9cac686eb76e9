#pragma once

#include <string>

#include "graph/op.h"

namespace fuseline {

// For each image and class: takes boxes by falling score, and passes over each that overlaps one
// already taken. Of equal scores the earlier comes first. Each operation of the overlap's formula
// rounds to float32, so every back end takes the same boxes.
//
//   operands   float32 boxes [images, boxes, 4] and scores [images, classes, boxes], then float32
//              scalars: the most that a box may overlap another, as a share of their union, and the
//              score that a box must exceed
//   results    the int64 offsets in `scores` of the boxes taken, with room for the most and zero
//              past their number; and that number
struct SuppressOverlaps {
  Dim most_per_class;
  // A box is [x, y, width, height] about its center, and not two opposite corners.
  bool centered = false;

  static std::string name() { return "SuppressOverlaps"; }
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

}  // namespace fuseline
