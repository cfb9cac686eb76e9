// Cuts a convolution into smaller ones, which threads can take one at a time.
#pragma once

#include <compare>

#include "ops/window.h"

namespace fuseline::cpu {

// Some images, or a band of one image's rows, for some slices of the result's channels. Rows lie
// along the first spatial axis.
struct ConvolutionPiece {
  struct Shape {
    std::int64_t images;
    std::int64_t input_rows;
    std::int64_t result_rows;
    std::int64_t pad_before;
    std::int64_t pad_after;

    auto operator<=>(const Shape&) const = default;
  };

  Shape shape;
  // Where it starts.
  std::int64_t image = 0;
  std::int64_t input_row = 0;
  std::int64_t result_row = 0;
  std::int64_t first_slice = 0;
  std::int64_t last_slice = 0;
};

class ConvolutionCut {
 public:
  ConvolutionCut(const Convolution& op, const Extents& input, const Extents& weights,
                 const Extents& result, int available);

  [[nodiscard]] int threads() const { return threads_; }
  // Equal parts of the result's channels. They depend only on the weights' shape, so that weights
  // which are packed by slices serve all sizes.
  [[nodiscard]] std::int64_t slices() const { return slices_; }
  [[nodiscard]] std::int64_t pieces() const { return image_parts_ * bands_ * slice_parts_; }
  [[nodiscard]] ConvolutionPiece piece(std::int64_t index) const;

 private:
  [[nodiscard]] std::int64_t most_bands() const;
  [[nodiscard]] ConvolutionPiece band(std::int64_t index) const;

  Window window_;
  bool is_transposed_;
  std::int64_t images_;
  std::int64_t input_rows_;
  std::int64_t result_rows_;
  std::int64_t slices_;
  int threads_;
  std::int64_t image_parts_;
  std::int64_t bands_;
  std::int64_t slice_parts_;
};

}  // namespace fuseline::cpu
