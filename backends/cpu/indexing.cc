// Gather, a Scatter that replaces, TopK, and the CumSum that counts.
#include "ops/indexing.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>
#include <type_traits>

#include "backends/cpu/loops/tiling.h"
#include "backends/cpu/lowering.h"
#include "backends/cpu/threads/parallel.h"
#include "graph/host_tensor.h"

namespace fuseline::cpu {
namespace {

// Walks three arrays together: the data, at index 0 of its axis; the indices; and the elements that
// are gathered or scattered.
class IndexedWalk {
 public:
  IndexedWalk(const Node& node, int axis, const Sizes& sizes)
      : data_shape_(evaluate(node.operand(0)->shape(), sizes)),
        extent_(data_shape_[axis]),
        stride_(dense_strides(data_shape_)[axis]),
        bytes_(size_of(node.result()->element())),
        is_wide_(node.operand(1)->element() == ElementType::kInt64),
        tiling_(tiling_for(evaluate(node.operand(1)->shape(), sizes), axis)) {}

  [[nodiscard]] std::int64_t tiles() const { return tiling_.tiles(); }

  // Returns 0, or the first index that is out of range, and then leaves the rest undone.
  template <bool kScatters>
  std::int64_t move(const std::array<std::byte*, 3>& arrays, std::int64_t first,
                    std::int64_t last) const {
    std::array<View, 3> views;
    for (std::int64_t tile = first; tile < last; ++tile) {
      const Tiling::Tile size = tiling_.locate(tile, arrays.data(), views.data());
      const std::int64_t stray = is_wide_ ? move_tile<kScatters, std::int64_t>(views, size)
                                          : move_tile<kScatters, std::int32_t>(views, size);
      if (stray != 0) return stray;
    }
    return 0;
  }

  void require_in_range(std::int64_t index) const {
    if (index != 0) invalid("index ", index, " is out of range for an axis of size ", extent_);
  }

 private:
  template <bool kScatters, class Index>
  [[nodiscard]] std::int64_t move_tile(const std::array<View, 3>& views, Tiling::Tile size) const {
    const auto move_pieces = [&](std::int64_t columns, auto piece_bytes) {
      // Copies, which no store can change.
      const auto [data, indices, elements] = views;
      const std::int64_t extent = extent_;
      const std::int64_t stride = stride_ * bytes_;
      const std::int64_t data_step = data.column_stride * bytes_;
      const std::int64_t element_step = elements.column_stride * bytes_;
      for (std::int64_t row = 0; row < size.rows; ++row) {
        const Index* next = static_cast<const Index*>(indices.data) + row * indices.row_stride;
        std::byte* line = static_cast<std::byte*>(data.data) + row * data.row_stride * bytes_;
        std::byte* dense =
            static_cast<std::byte*>(elements.data) + row * elements.row_stride * bytes_;
        for (std::int64_t i = 0; i < columns; ++i) {
          const std::int64_t index = next[i * indices.column_stride];
          const std::int64_t place = index < 0 ? index + extent : index;
          if (static_cast<std::uint64_t>(place) >= static_cast<std::uint64_t>(extent)) return index;
          std::byte* indexed = line + i * data_step + place * stride;
          std::byte* element = dense + i * element_step;
          std::memcpy(kScatters ? indexed : element, kScatters ? element : indexed, piece_bytes);
        }
      }
      return std::int64_t{0};
    };
    if (views[1].column_stride == 0 && views[0].column_stride == 1) {
      return move_pieces(1, size.columns * bytes_);
    }
    // A copy of a constant size is one instruction.
    if (bytes_ == 1) return move_pieces(size.columns, std::integral_constant<int, 1>());
    if (bytes_ == 2) return move_pieces(size.columns, std::integral_constant<int, 2>());
    if (bytes_ == 4) return move_pieces(size.columns, std::integral_constant<int, 4>());
    return move_pieces(size.columns, std::integral_constant<int, 8>());
  }

  [[nodiscard]] Tiling tiling_for(const Extents& indices, int axis) const {
    constexpr std::int64_t kTile = 4096;
    Extents extents = data_shape_;
    extents[axis] = indices[axis];
    Extents data_strides = dense_strides(data_shape_);
    data_strides[axis] = 0;
    const std::array<Stream, 3> streams = {{{0, bytes_, {0, data_strides}},
                                            {1, is_wide_ ? 8 : 4, {0, broadcast_strides(indices)}},
                                            {2, bytes_, {0, dense_strides(extents)}}}};
    return {extents, streams, kTile};
  }

  Extents data_shape_;
  std::int64_t extent_;
  std::int64_t stride_;
  int bytes_;
  bool is_wide_;
  Tiling tiling_;
};

// Sorts the first `count` places of `order`, which has one for each element of the row.
void select_top(const float* row, bool largest, std::span<std::int64_t> order, std::int64_t count) {
  const auto is_below = [](float a, float b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
  const auto precedes = [&](std::int64_t a, std::int64_t b) {
    if (is_below(row[a], row[b])) return !largest;
    return is_below(row[b], row[a]) ? largest : a < b;
  };
  std::iota(order.begin(), order.end(), 0);
  if (count == std::ssize(order)) return std::sort(order.begin(), order.end(), precedes);
  std::partial_sort(order.begin(), order.begin() + count, order.end(), precedes);
}

}  // namespace

Lowering lower_gather(const Node& node) {
  return [&node](const Sizes& sizes, int available) -> Step {
    const std::int64_t count = element_count(evaluate(node.result()->shape(), sizes));
    const int threads = threads_for(4 * kElementWork * count, available);
    return {.action = "gather",
            .detail = absl::StrCat("threads=", threads),
            .run =
                [walk = IndexedWalk(node, node.as<Gather>()->axis, sizes),
                 threads](const Frame& frame) {
                  const std::array arrays = {frame.operand(0), frame.operand(1), frame.result()};
                  std::atomic<std::int64_t> stray = 0;
                  parallel_for(
                      threads, walk.tiles(), [&](int, std::int64_t first, std::int64_t last) {
                        if (const std::int64_t index = walk.move<false>(arrays, first, last))
                          stray = index;
                      });
                  walk.require_in_range(stray);
                },
            .unaligned_operands = {0}};
  };
}

Lowering lower_scatter(const Node& node) {
  if (node.as<Scatter>()->kind != ScatterKind::kReplace) return {};
  return [&node](const Sizes& sizes, int /*threads*/) -> Step {
    return {"scatter", "threads=1", 0,
            [walk = IndexedWalk(node, node.as<Scatter>()->axis, sizes),
             bytes = node.result()->type().bytes().evaluate(sizes)](const Frame& frame) {
              std::memcpy(frame.result(), frame.operand(0), bytes);
              const std::array arrays = {frame.result(), frame.operand(1), frame.operand(2)};
              walk.require_in_range(walk.move<true>(arrays, 0, walk.tiles()));
            }};
  };
}

Lowering lower_cumulative_sum(const Node& node) {
  if (node.result()->element() != ElementType::kInt64) return {};
  return [&node](const Sizes& sizes, int /*threads*/) -> Step {
    const Extents extents = evaluate(node.result()->shape(), sizes);
    return {"cumulative sum", "threads=1", 0,
            [count = element_count(extents), width = extents.back()](const Frame& frame) {
              const auto* terms = frame.operand<std::uint64_t>(0);  // Unsigned, so that they wrap.
              for (std::int64_t row = 0; row < count; row += width) {
                std::partial_sum(terms + row, terms + row + width,
                                 frame.result<std::uint64_t>() + row);
              }
            }};
  };
}

Lowering lower_top_k(const Node& node) {
  return [&node](const Sizes& sizes, int available) -> Step {
    const TopK& op = *node.as<TopK>();
    const Extents extents = evaluate(node.operand(0)->shape(), sizes);
    const std::int64_t width = extents.back();
    const std::int64_t rows = element_count(extents) / width;
    const std::int64_t count = op.count.evaluate(sizes);
    if (count > width) return {};  // The reference says what is wrong.
    const int threads = threads_for(32 * kElementWork * element_count(extents), available);
    return {"top k", absl::StrCat("threads=", threads), threads * width * 8,
            [=, largest = op.largest](const Frame& frame) {
              parallel_for(threads, rows, [&](int thread, std::int64_t first, std::int64_t last) {
                const std::span order(
                    reinterpret_cast<std::int64_t*>(frame.scratch) + thread * width, width);
                for (std::int64_t row = first; row < last; ++row) {
                  const float* values = frame.operand<float>(0) + row * width;
                  select_top(values, largest, order, count);
                  for (std::int64_t i = 0; i < count; ++i) {
                    frame.result<float>(0)[row * count + i] = values[order[i]];
                    frame.result<std::int64_t>(1)[row * count + i] = order[i];
                  }
                }
              });
            }};
  };
}

}  // namespace fuseline::cpu
