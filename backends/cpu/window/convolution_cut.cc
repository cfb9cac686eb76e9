#include "backends/cpu/window/convolution_cut.h"

#include <algorithm>

#include "backends/cpu/onednn.h"
#include "backends/cpu/threads/parallel.h"

namespace fuseline::cpu {
namespace {

// As many as leave each slice whole blocks of oneDNN's kernels, and enough work for a call.
std::int64_t count_slices(std::int64_t channels, std::int64_t weights) {
  constexpr std::int64_t kBlock = 64;
  constexpr std::int64_t kFewestWeights = 128 << 10;
  std::int64_t slices = std::min(channels / kBlock, weights / kFewestWeights);
  while (slices > 1 && channels % (slices * kBlock) != 0) --slices;
  return std::max<std::int64_t>(slices, 1);
}

}  // namespace

ConvolutionCut::ConvolutionCut(const Convolution& op, const Extents& input, const Extents& weights,
                               const Extents& result, int available)
    : window_(op.windows[0]),
      is_transposed_(op.transposed),
      images_(input[0]),
      input_rows_(input[2]),
      result_rows_(result[2]),
      slices_(op.groups == 1 ? count_slices(result[1], element_count(weights)) : 1) {
  const auto per_window = static_cast<double>(element_count(std::span(weights).subspan(1)));
  const double work =
      (per_window + 4 * kElementWork) * element_count(op.transposed ? input : result);
  threads_ = threads_for(work, available);

  // A piece takes several images only if they are small, and many enough to share out evenly.
  constexpr double kSmallImageWork = 2e7;
  const bool joins_images =
      work / images_ < kSmallImageWork && images_ >= std::int64_t{4} * threads_;
  const std::int64_t batch = joins_images ? 1 : images_;
  const PieceGrid grid = choose_grid(
      batch, work / batch,
      {joins_images ? images_ : most_bands(), static_cast<double>(element_count(input)) / batch},
      {slices_, static_cast<double>(element_count(weights))}, threads_);
  image_parts_ = joins_images ? grid.rows : images_;
  bands_ = joins_images ? 1 : grid.rows;
  slice_parts_ = grid.columns;
}

ConvolutionPiece ConvolutionCut::piece(std::int64_t index) const {
  const std::int64_t slice_part = index % slice_parts_;
  const std::int64_t image_part = index / slice_parts_ / bands_;
  ConvolutionPiece piece = band(index / slice_parts_ % bands_);
  piece.image = part_start(images_, image_parts_, image_part);
  piece.shape.images = part_start(images_, image_parts_, image_part + 1) - piece.image;
  piece.first_slice = part_start(slices_, slice_parts_, slice_part);
  piece.last_slice = part_start(slices_, slice_parts_, slice_part + 1);
  return piece;
}

// Every band must reach a row of the input.
std::int64_t ConvolutionCut::most_bands() const {
  if (is_transposed_) {
    return window_.span() < window_.stride
               ? 1
               : std::max<std::int64_t>(result_rows_ / window_.stride, 1);
  }
  return std::max(window_.pad_before, window_.pad_after) < window_.span() ? result_rows_ : 1;
}

ConvolutionPiece ConvolutionCut::band(std::int64_t index) const {
  if (bands_ == 1) return {{1, input_rows_, result_rows_, window_.pad_before, window_.pad_after}};
  const std::int64_t top = part_start(result_rows_, bands_, index);
  const std::int64_t bottom = part_start(result_rows_, bands_, index + 1);
  const std::int64_t stride = window_.stride;
  // The places that the windows of rows [first, last) cover on the other side.
  const auto covered = [&](std::int64_t first, std::int64_t last) {
    return std::pair(first * stride - window_.pad_before,
                     (last - 1) * stride - window_.pad_before + window_.span());
  };
  if (is_transposed_) {
    const std::int64_t first =
        ceil_div(std::max<std::int64_t>(top + window_.pad_before - window_.span() + 1, 0), stride);
    const std::int64_t last = std::min(input_rows_, ceil_div(bottom + window_.pad_before, stride));
    const auto [from, to] = covered(first, last);
    return {.shape = {1, last - first, bottom - top, top - from, to - bottom},
            .input_row = first,
            .result_row = top};
  }
  const auto [from, to] = covered(top, bottom);
  const std::int64_t first = std::max<std::int64_t>(from, 0);
  const std::int64_t last = std::min(to, input_rows_);
  return {.shape = {1, last - first, bottom - top, first - from, to - last},
          .input_row = first,
          .result_row = top};
}

}  // namespace fuseline::cpu
