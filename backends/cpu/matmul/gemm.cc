// oneDNN's sgemm allocates on every call. So matrices that need no blocking, because they fit in
// cache, go through the panel kernel and the step's scratch instead.
#include "backends/cpu/matmul/gemm.h"

#include <dnnl.h>

#include <algorithm>
#include <optional>

#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/panel.h"
#include "backends/cpu/onednn.h"
#include "backends/cpu/threads/parallel.h"
#include "graph/interrupt.h"

namespace fuseline::cpu {
namespace {

constexpr std::int64_t kLongestCachedSide = 512;

struct Matrix : MatrixLayout {
  float* data;

  [[nodiscard]] Matrix transposed() const {
    return {{columns, rows, !is_transposed, stride}, data};
  }
  [[nodiscard]] Matrix row_range(std::int64_t first, std::int64_t last) const {
    return {{last - first, columns, is_transposed, stride},
            data + first * (is_transposed ? 1 : stride)};
  }
  [[nodiscard]] Matrix column_range(std::int64_t first, std::int64_t last) const {
    return transposed().row_range(first, last).transposed();
  }
  [[nodiscard]] View from_column(std::int64_t column) const {
    return is_transposed ? View{data + column * stride, 1, stride} : View{data + column, stride};
  }
};

// The same matmul, with a result that is row-major.
std::array<Matrix, 3> turned(const Matrix& lhs, const Matrix& rhs, const Matrix& result) {
  if (result.is_transposed) return {rhs.transposed(), lhs.transposed(), result.transposed()};
  return {lhs, rhs, result};
}

// One matmul of the batch, turned.
std::array<Matrix, 3> matrices_at(const Gemm& gemm, const Frame& frame, std::int64_t index) {
  const auto offsets = gemm.offsets_of(index);
  const Matrix lhs = {gemm.layouts[0], frame.operand<float>(gemm.operands[0]) + offsets[0]};
  const Matrix rhs = {gemm.layouts[1], frame.operand<float>(gemm.operands[1]) + offsets[1]};
  const Matrix result = {gemm.layouts[2], frame.result<float>() + offsets[2]};
  return turned(lhs, rhs, result);
}

void call_sgemm(const std::array<Matrix, 3>& matrices, float factor, bool adds = false) {
  poll_interrupt();
  const auto& [a, b, c] = matrices;
  const LibraryScope library;
  const dnnl_status_t status = dnnl_sgemm(a.is_transposed ? 'T' : 'N', b.is_transposed ? 'T' : 'N',
                                          c.rows, c.columns, a.columns, factor, a.data, a.stride,
                                          b.data, b.stride, adds ? 1 : 0, c.data, c.stride);
  require_matmul_success(status);
}

// oneDNN leaves the operands of a matmul of middling size where they lie. It then runs at half
// speed if one of them steps through the sum by a stride that keeps to a few sets of the cache.
class SpreadOperands {
 public:
  SpreadOperands() = default;
  // `tile` has the operands' strides, and the largest sizes.
  SpreadOperands(const std::array<Matrix, 3>& tile, ScratchLayout& scratch) {
    constexpr std::int64_t kCrowdedStride = 512;
    constexpr std::int64_t kLongestSide = 2048;
    const auto& [a, b, c] = tile;
    const std::int64_t uses =
        c.rows * c.columns / (c.rows + c.columns);  // Of an element, on average.
    if (uses < 32 || uses > 300 || std::max(c.rows, c.columns) > kLongestSide) return;
    const auto place = [&](const Matrix& by_depth) -> std::optional<std::int64_t> {
      if (by_depth.is_transposed || by_depth.stride % kCrowdedStride != 0) return std::nullopt;
      return scratch.add_floats(kDepth * stride_for(by_depth));
    };
    lhs_at_ = place(a.transposed());
    rhs_at_ = place(b);
  }

  void multiply(const std::array<Matrix, 3>& tile, float factor, std::byte* scratch) const {
    if (!lhs_at_ && !rhs_at_) {
      call_sgemm(tile, factor);
      return;
    }
    const auto& [a, b, c] = tile;
    for (std::int64_t first = 0; first < b.rows; first += kDepth) {
      const auto spread = [&](const Matrix& by_depth, std::optional<std::int64_t> at) {
        const Matrix part = by_depth.row_range(first, std::min(first + kDepth, by_depth.rows));
        if (!at) return part;
        const Matrix copy = {{part.rows, part.columns, false, stride_for(part)},
                             floats_at(scratch, *at)};
        copy_view(sizeof(float), part.from_column(0), copy.from_column(0), part.rows, part.columns);
        return copy;
      };
      call_sgemm({spread(a.transposed(), lhs_at_).transposed(), spread(b, rhs_at_), c}, factor,
                 first > 0);
    }
  }

 private:
  static constexpr std::int64_t kDepth = 256;  // Of each copy.

  // An odd number of cache lines.
  static std::int64_t stride_for(const Matrix& matrix) {
    return round_up(matrix.columns, kVectorFloats) | kVectorFloats;
  }

  std::optional<std::int64_t> lhs_at_;
  std::optional<std::int64_t> rhs_at_;
};

// `panel` has room for one panel of the right operand, and `copy` for the whole left one.
void multiply_in_cache(const std::array<Matrix, 3>& matrices, float factor, float* panel,
                       float* copy) {
  const auto& [a, b, c] = matrices;
  const std::int64_t depth = a.columns;
  if (a.is_transposed) copy_view(sizeof(float), a.from_column(0), {copy, depth}, a.rows, depth);
  const std::int64_t width = panel_width();
  for (std::int64_t column = 0; column < c.columns; column += width) {
    const std::int64_t columns = std::min(width, c.columns - column);
    // Stale padding could hold denormals, which are slow.
    if (columns < width) std::fill_n(panel, depth * width, 0);
    copy_view(sizeof(float), b.from_column(column), {panel, width}, depth, columns);
    multiply_panel({.lhs = a.is_transposed ? copy : a.data,
                    .lhs_stride = a.is_transposed ? depth : a.stride,
                    .rhs = panel,
                    .rhs_stride = width,
                    .result = c.data + column,
                    .result_stride = c.stride,
                    .rows = c.rows,
                    .depth = depth,
                    .columns = columns});
  }
  for (std::int64_t row = 0; factor != 1 && row < c.rows; ++row) {
    float* values = c.data + row * c.stride;
    const std::int64_t count = c.columns;  // OpenMP cannot capture a structured binding.
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) values[i] *= factor;
  }
}

Step cached_step(Gemm gemm, int threads) {
  const auto& [a, b, c] = gemm.layouts;
  ScratchLayout own;
  own.add_floats(a.columns * panel_width());
  const std::int64_t copy_at = own.add_floats(a.columns * (c.is_transposed ? c.columns : c.rows));
  return {"panel matmul", gemm.describe(threads), threads * own.bytes(),
          [gemm = std::move(gemm), threads, copy_at, bytes = own.bytes()](const Frame& frame) {
            parallel_for(threads, gemm.batch(),
                         [&](int thread, std::int64_t first, std::int64_t last) {
                           std::byte* scratch = frame.scratch + thread * bytes;
                           for (std::int64_t index = first; index < last; ++index) {
                             poll_interrupt();
                             multiply_in_cache(matrices_at(gemm, frame, index), gemm.factor,
                                               floats_at(scratch, 0), floats_at(scratch, copy_at));
                           }
                         });
          }};
}

// Each call of the library gives one tile of a result. A long sum goes in runs, which are added up
// in float64; threads share the runs if there are too few tiles.
class LibraryGemm {
 public:
  LibraryGemm(Gemm gemm, int threads)
      : gemm_(std::move(gemm)),
        threads_(threads),
        depth_(gemm_.layouts[0].columns),
        runs_(ceil_div(depth_, kLongestLibrarySum)) {
    auto [a, b, c] = turned({gemm_.layouts[0]}, {gemm_.layouts[1]}, {gemm_.layouts[2]});
    const auto run = static_cast<double>(std::min(depth_, kLongestLibrarySum));
    const auto side = [&](std::int64_t extent) {
      return MatmulSide{ceil_div(extent, kVectorFloats), run * extent};
    };
    grid_ = choose_grid(gemm_.batch(), run * c.rows * c.columns, side(c.rows), side(c.columns),
                        threads);
    tiles_ = gemm_.batch() * grid_.rows * grid_.columns;
    shares_ = std::clamp<std::int64_t>(threads / tiles_, 1, runs_);

    const auto largest = [](std::int64_t extent, std::int64_t parts) {
      return std::min(extent, round_up(ceil_div(extent, parts), kVectorFloats));
    };
    a.rows = c.rows = largest(c.rows, grid_.rows);
    b.columns = c.columns = largest(c.columns, grid_.columns);
    const std::int64_t area = runs_ > 1 ? c.rows * c.columns : 0;
    slot_.add_array<double>(area);
    run_sums_at_ = slot_.add_floats(area);
    operands_ = SpreadOperands({a, b, c}, slot_);
  }

  [[nodiscard]] std::int64_t scratch_bytes() const { return threads_ * slot_.bytes(); }

  void operator()(const Frame& frame) const {
    parallel_for(
        threads_, tiles_ * shares_, [&](int thread, std::int64_t first, std::int64_t last) {
          for (std::int64_t task = first; task < last; ++task) {
            const std::array<Matrix, 3> tile = tile_at(frame, task / shares_);
            std::byte* slot = frame.scratch + (shares_ > 1 ? task : thread) * slot_.bytes();
            if (runs_ == 1) {
              operands_.multiply(tile, gemm_.factor, slot);
              continue;
            }
            add_runs(tile, task % shares_, slot);
            if (shares_ == 1) store_totals(slot, tile[2]);
          }
        });
    for (std::int64_t tile = 0; shares_ > 1 && tile < tiles_; ++tile) {
      store_totals(frame.scratch + tile * shares_ * slot_.bytes(), tile_at(frame, tile)[2]);
    }
  }

 private:
  [[nodiscard]] std::array<Matrix, 3> tile_at(const Frame& frame, std::int64_t index) const {
    const std::int64_t per_matrix = grid_.rows * grid_.columns;
    if (per_matrix == 1) return matrices_at(gemm_, frame, index);
    const auto [a, b, c] = matrices_at(gemm_, frame, index / per_matrix);
    const auto [top, bottom] = part_of(c.rows, grid_.rows, index / grid_.columns % grid_.rows);
    const auto [left, right] = part_of(c.columns, grid_.columns, index % grid_.columns);
    return {a.row_range(top, bottom), b.column_range(left, right),
            c.row_range(top, bottom).column_range(left, right)};
  }

  // Leaves the totals of one share of the runs at the start of `slot`.
  void add_runs(const std::array<Matrix, 3>& tile, std::int64_t share, std::byte* slot) const {
    const auto& [a, b, c] = tile;
    const std::int64_t area = c.rows * c.columns;
    auto* totals = reinterpret_cast<double*>(slot);
    float* sums = floats_at(slot, run_sums_at_);
    std::fill_n(totals, area, 0);
    const std::int64_t end = part_start(runs_, shares_, share + 1);
    for (std::int64_t run = part_start(runs_, shares_, share); run < end; ++run) {
      const std::int64_t first = part_start(depth_, runs_, run);
      const std::int64_t last = part_start(depth_, runs_, run + 1);
      operands_.multiply({a.column_range(first, last), b.row_range(first, last),
                          Matrix{{c.rows, c.columns, false, c.columns}, sums}},
                         gemm_.factor, slot);
#pragma omp simd
      for (std::int64_t i = 0; i < area; ++i) totals[i] += sums[i];
    }
  }

  // `slots` holds those of each share in turn.
  void store_totals(std::byte* slots, const Matrix& result) const {
    auto* totals = reinterpret_cast<double*>(slots);
    for (std::int64_t share = 1; share < shares_; ++share) {
      const auto* more = reinterpret_cast<double*>(slots + share * slot_.bytes());
      std::transform(totals, totals + result.rows * result.columns, more, totals, std::plus());
    }
    for (std::int64_t row = 0; row < result.rows; ++row) {
      std::copy_n(totals + row * result.columns, result.columns, result.data + row * result.stride);
    }
  }

  Gemm gemm_;
  int threads_;
  std::int64_t depth_;
  std::int64_t runs_;
  PieceGrid grid_;
  std::int64_t tiles_;
  std::int64_t shares_ = 1;
  ScratchLayout slot_;  // A tile's totals, the sums of one run, and copies of operands.
  std::int64_t run_sums_at_ = 0;
  SpreadOperands operands_;
};

}  // namespace

std::array<std::int64_t, 3> Gemm::offsets_of(std::int64_t index) const {
  std::array<std::int64_t, 3> starts = offsets;
  for (std::size_t axis = batch_extents.size(); axis-- > 0;) {
    const std::int64_t outer = axis > 0 ? index / batch_extents[axis] : 0;
    for (std::size_t i = 0; i < starts.size(); ++i) {
      starts[i] += (index - outer * batch_extents[axis]) * batch_strides[i][axis];
    }
    index = outer;
  }
  return starts;
}

double Gemm::work() const {
  return matmul_work(layouts[0].rows, layouts[1].rows) * layouts[1].columns * batch();
}

std::string Gemm::describe(int threads) const {
  return absl::StrCat(batch(), " of ", layouts[0].rows, "x", layouts[0].columns, "x",
                      layouts[1].columns, " threads=", threads);
}

std::pair<std::int64_t, std::int64_t> part_of(std::int64_t extent, std::int64_t parts,
                                              std::int64_t part) {
  const std::int64_t vectors = ceil_div(extent, kVectorFloats);
  return {part_start(vectors, parts, part) * kVectorFloats,
          std::min(extent, part_start(vectors, parts, part + 1) * kVectorFloats)};
}

Step gemm_step(Gemm gemm, int threads) {
  // Threads take whole matrices if that keeps them all busy, and otherwise share each.
  const bool splits_batch =
      gemm.batch() >= std::int64_t{4} * threads || gemm.batch() % threads == 0;
  const auto& [a, b, c] = gemm.layouts;
  const bool is_cached = std::max({a.rows, a.columns, b.columns}) <= kLongestCachedSide;
  const bool has_vector = std::min(c.rows, c.columns) == 1;  // oneDNN packs nothing for one.
  if (splits_batch && is_cached && !has_vector) return cached_step(std::move(gemm), threads);
  const LibraryGemm library(gemm, threads);
  return {"dnnl_sgemm", gemm.describe(threads), library.scratch_bytes(), library};
}

}  // namespace fuseline::cpu
