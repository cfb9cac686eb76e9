#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <string>

#include "graph/op.h"
#include "ops/region_bins.h"

namespace fuseline {

// ONNX's RoiAlign: cuts each region of an image into bins, and pools samples that it interpolates
// in each. A sample outside the image is zero.
//
//   operands   real images [images, channels, height, width]; regions [regions, 4] as left, top,
//              right and bottom, in the type that the images are computed in; and the int64 image
//              of each region, which must not be negative or out of range
//   result     [regions, channels, bins down, bins across]
struct AlignRegions {
  std::array<std::int64_t, 2> bins;
  std::int64_t samples = 0;   // Along each axis of a bin. If 0, as many as it spans pixels.
  float scale = 1;            // From the regions' coordinates to pixels.
  bool is_half_pixel = true;  // A whole coordinate is a pixel's edge, and not its center.
  // That of the weighted taps, and not of the samples that they add up to, in place of the mean.
  bool takes_maximum = false;

  // `index` is 0 for the height and 1 for the width of images of this shape.
  [[nodiscard]] scalar::RegionAxis axis(int index, const Extents& images) const {
    return {images[2 + index], bins.at(index), samples, is_half_pixel ? 1 : 0};
  }
  static void require_image(std::int64_t image, std::int64_t images);

  static constexpr OpTraits kTraits = {.is_costly = true};
  static std::string name() { return "AlignRegions"; }
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

}  // namespace fuseline
