// Cuts an index space into two-dimensional tiles, for arrays that are each affine over it.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/kernels/copy.h"
#include "graph/type.h"

namespace fuseline::cpu {

// Point p of an index space is element offset + sum(p[i] * strides[i]) of an array.
struct Access {
  std::int64_t offset = 0;
  Extents strides;

  auto operator<=>(const Access&) const = default;
};

// An array that a loop reads or writes.
struct Stream {
  int buffer;
  int element_bytes;
  Access access;
};

class Tiling {
 public:
  struct Tile {
    std::int64_t rows;
    std::int64_t columns;
  };

  // Tiles hold at most `capacity` elements. The last stream is written: an axis along which it
  // stands still is reduced, and the tiles that differ only along such axes come one after another.
  Tiling(const Extents& extents, std::span<const Stream> streams, std::int64_t capacity);

  [[nodiscard]] std::int64_t tiles() const { return tiles_; }
  // How many tiles in a row write the same elements.
  [[nodiscard]] std::int64_t tiles_per_result() const { return tiles_per_result_; }
  [[nodiscard]] const Tile& largest() const { return largest_; }
  [[nodiscard]] std::size_t views() const { return cursors_.size(); }

  [[nodiscard]] std::int64_t column_stride(std::size_t stream) const {
    return cursors_[stream].column_stride;
  }

  // Fills in a view for each stream, whose `buffer` is an index into `buffers`.
  Tile locate(std::int64_t tile, std::byte* const* buffers, View* views) const;

 private:
  struct Cursor {
    int buffer;
    std::int64_t offset_bytes;
    std::int64_t row_stride;
    std::int64_t column_stride;
  };
  struct GridAxis {
    std::int64_t count;
    Extents step_bytes;  // For each stream.
    Tile last;           // Limits the tiles at the end of the axis.
  };

  std::vector<Cursor> cursors_;
  std::vector<GridAxis> grid_;  // The fastest first.
  Tile largest_;
  std::int64_t tiles_ = 1;
  std::int64_t tiles_per_result_ = 1;
};

}  // namespace fuseline::cpu
