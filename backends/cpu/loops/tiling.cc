#include "backends/cpu/loops/tiling.h"

#include <algorithm>
#include <cstddef>
#include <ranges>

namespace fuseline::cpu {
namespace {

// A row this long is worth a tile of its own, which spares the gathering of rows.
constexpr std::int64_t kLongRow = 512;
// A tile is at most this wide where it transposes, so that both sides use whole cache lines.
constexpr std::int64_t kTransposedWidth = 64;
constexpr std::int64_t kSmallTile = 256;
constexpr std::int64_t kFewColumns = 4;

struct LoopAxis {
  std::int64_t extent;
  Extents strides;  // For each stream.

  [[nodiscard]] bool is_reduced() const { return strides.back() == 0; }
};

bool continues(const LoopAxis& outer, const LoopAxis& inner) {
  return std::ranges::equal(outer.strides, inner.strides,
                            [&](std::int64_t a, std::int64_t b) { return a == b * inner.extent; });
}

// As few axes as the streams allow, but at least two.
std::vector<LoopAxis> merged_axes(const Extents& extents, std::span<const Stream> streams) {
  std::vector<LoopAxis> axes;
  for (std::size_t i = 0; i < extents.size(); ++i) {
    if (extents[i] == 1) continue;
    LoopAxis axis = {extents[i], {}};
    for (const Stream& stream : streams) axis.strides.push_back(stream.access.strides[i]);
    if (!axes.empty() && continues(axes.back(), axis)) {
      axis.extent *= axes.back().extent;
      axes.pop_back();
    }
    axes.push_back(std::move(axis));
  }
  while (axes.size() < 2) axes.insert(axes.begin(), {1, Extents(streams.size())});
  return axes;
}

// Whether some stream is dense along `rows` and not along `columns`.
bool is_transposed(const LoopAxis& rows, const LoopAxis& columns) {
  for (std::size_t i = 0; i < rows.strides.size(); ++i) {
    if (rows.strides[i] == 1 && std::abs(columns.strides[i]) > 1) return true;
  }
  return false;
}

// Moves the axis that serves best as a tile's rows next to the last, which is its columns.
void choose_rows(std::vector<LoopAxis>& axes) {
  const auto columns = axes.end() - 1;
  auto rows = std::find_if(axes.begin(), columns,
                           [&](const LoopAxis& axis) { return is_transposed(axis, *columns); });
  if (rows == columns) --rows;
  // Rows of a few elements each are better kept together than gathered from far apart.
  const bool is_together =
      columns->extent <= kFewColumns && rows->strides.back() == columns->extent;
  if (rows->extent * columns->extent < (is_together ? kSmallTile / 4 : kSmallTile)) {
    rows = std::ranges::max_element(axes.begin(), columns, {}, &LoopAxis::extent);
  }
  std::rotate(rows, rows + 1, columns);
}

// The size of even pieces of at most `most`, in whole vectors where there is room.
std::int64_t piece_of(std::int64_t extent, std::int64_t most) {
  if (extent <= most) return extent;
  return std::min(most, round_up(ceil_div(extent, ceil_div(extent, most)), 64));
}

Tiling::Tile tile_for(const LoopAxis& rows, const LoopAxis& columns, std::int64_t capacity) {
  const bool transposes = is_transposed(rows, columns);
  const std::int64_t widest =
      transposes ? std::max(std::min(kTransposedWidth, capacity), capacity / rows.extent)
                 : capacity;
  const std::int64_t width = piece_of(columns.extent, widest);
  return {!transposes && width >= kLongRow ? 1 : piece_of(rows.extent, capacity / width), width};
}

}  // namespace

Tiling::Tiling(const Extents& extents, std::span<const Stream> streams, std::int64_t capacity) {
  std::vector<LoopAxis> axes = merged_axes(extents, streams);
  choose_rows(axes);
  const LoopAxis& columns = axes.back();
  const LoopAxis& rows = axes[axes.size() - 2];
  largest_ = tile_for(rows, columns, capacity);
  for (std::size_t i = 0; i < streams.size(); ++i) {
    cursors_.push_back({streams[i].buffer, streams[i].access.offset * streams[i].element_bytes,
                        rows.strides[i], columns.strides[i]});
  }

  for (const bool reduced : {true, false}) {
    for (const auto& axis : std::views::reverse(axes)) {
      const std::int64_t step = &axis == &columns ? largest_.columns
                                : &axis == &rows  ? largest_.rows
                                                  : 1;
      if (axis.is_reduced() != reduced || axis.extent == step) continue;
      GridAxis grid = {ceil_div(axis.extent, step), {}, largest_};
      for (std::size_t i = 0; i < streams.size(); ++i) {
        grid.step_bytes.push_back(axis.strides[i] * step * streams[i].element_bytes);
      }
      const std::int64_t rest = axis.extent - (grid.count - 1) * step;
      if (&axis == &columns) grid.last.columns = rest;
      if (&axis == &rows) grid.last.rows = rest;
      tiles_ *= grid.count;
      grid_.push_back(std::move(grid));
    }
    if (reduced) tiles_per_result_ = tiles_;
  }
}

Tiling::Tile Tiling::locate(std::int64_t tile, std::byte* const* buffers, View* views) const {
  for (std::size_t i = 0; i < cursors_.size(); ++i) {
    const Cursor& cursor = cursors_[i];
    views[i] = {buffers[cursor.buffer] + cursor.offset_bytes, cursor.row_stride,
                cursor.column_stride};
  }
  Tile shape = largest_;
  for (const GridAxis& axis : grid_) {
    const std::int64_t position = tile % axis.count;
    tile /= axis.count;
    for (std::size_t i = 0; i < cursors_.size(); ++i) {
      views[i].data = static_cast<std::byte*>(views[i].data) + position * axis.step_bytes[i];
    }
    if (position == axis.count - 1) {
      shape = {std::min(shape.rows, axis.last.rows), std::min(shape.columns, axis.last.columns)};
    }
  }
  return shape;
}

}  // namespace fuseline::cpu
