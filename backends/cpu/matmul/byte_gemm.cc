#include "backends/cpu/matmul/byte_gemm.h"

#include <dnnl.h>

#include <algorithm>

#include "backends/cpu/kernels/byte_panel.h"
#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/elementwise.h"
#include "backends/cpu/onednn.h"
#include "backends/cpu/threads/parallel.h"
#include "graph/host_tensor.h"
#include "graph/interrupt.h"
#include "ops/shared_copy.h"

namespace fuseline::cpu {
namespace {

// The left operand goes in blocks of at most this size. A panel of that depth stays in cache.
constexpr std::int64_t kByteBlockRows = 384;
constexpr std::int64_t kByteBlockDepth = 2048;

bool library_sums_bytes_exactly() {
  constexpr dnnl_cpu_isa_t kWanted = dnnl_cpu_isa_avx512_core_vnni;
  return (dnnl_get_effective_cpu_isa() & kWanted) == kWanted;
}

View bytes_at(void* data, const MatrixLayout& layout, std::int64_t row, std::int64_t column) {
  const std::int64_t down = layout.is_transposed ? 1 : layout.stride;
  const std::int64_t across = layout.is_transposed ? layout.stride : 1;
  return {static_cast<std::byte*>(data) + row * down + column * across, down, across};
}

// `group` terms lie side by side.
std::int64_t byte_panel_size(std::int64_t depth, std::int64_t group) {
  return round_up(depth, group) * kBytePanelColumns;
}

// Pads with zeros.
void pack_byte_panel(const View& from, std::int64_t depth, std::int64_t columns, std::int64_t group,
                     std::int8_t* to) {
  std::fill_n(to, byte_panel_size(depth, group), 0);
  for (std::int64_t term = 0; term < group; ++term) {
    const View rows = {static_cast<std::byte*>(from.data) + term * from.row_stride,
                       group * from.row_stride, from.column_stride};
    copy_view(1, rows, {to + term, group * kBytePanelColumns, group},
              (depth + group - 1 - term) / group, columns);
  }
}

// PackedBytes::corrections, unless some pair of the weights could saturate.
std::optional<Tensor> unsigned_corrections(const View& weights, const MatrixLayout& layout) {
  Tensor corrections = host_tensor(ElementType::kInt32, {layout.columns});
  const std::span<std::int32_t> totals = corrections.values<std::int32_t>();
  std::ranges::fill(totals, 0);
  const auto at = [&](std::int64_t row, std::int64_t column) -> int {
    const auto* data = static_cast<const std::int8_t*>(weights.data);
    return row < layout.rows ? data[row * weights.row_stride + column * weights.column_stride] : 0;
  };
  for (std::int64_t row = 0; row < layout.rows; row += 2) {
    for (std::int64_t column = 0; column < layout.columns; ++column) {
      const int first = at(row, column);
      const int second = at(row + 1, column);
      if (std::abs(first) + std::abs(second) > kHeaviestBytePair) return std::nullopt;
      totals[column] = scalar::sub(totals[column], 128 * (first + second));
    }
  }
  return corrections;
}

// The same matmuls, with results that are row-major.
Gemm with_dense_result_rows(Gemm gemm) {
  if (!gemm.layouts[2].is_transposed) return gemm;
  for (MatrixLayout& layout : gemm.layouts) {
    layout = {layout.columns, layout.rows, !layout.is_transposed, layout.stride};
  }
  const auto swap_sides = [](auto& by_tensor) { std::swap(by_tensor[0], by_tensor[1]); };
  swap_sides(gemm.layouts);
  swap_sides(gemm.batch_strides);
  swap_sides(gemm.operands);
  swap_sides(gemm.offsets);
  return gemm;
}

class ByteGemm {
 public:
  ByteGemm(Gemm gemm, const PackedBytes* packed, int threads)
      : gemm_(std::move(gemm)), packed_(packed), threads_(threads) {
    const auto& [a, b, c] = gemm_.layouts;
    const auto side = [&](std::int64_t extent) {
      return MatmulSide{ceil_div(extent, kBytePanelColumns), static_cast<double>(extent * b.rows)};
    };
    grid_ = choose_grid(gemm_.batch(), gemm_.work() / static_cast<double>(gemm_.batch()),
                        side(c.rows), side(c.columns), threads);
    if (uses_library_) return;
    const std::int64_t depth = round_up(std::min(b.rows, kByteBlockDepth), 4);
    const std::int64_t block =
        std::max<std::int64_t>(std::min(a.rows, kByteBlockRows) * depth, kShortestRun);
    own_.add(block);
    converted_at_ = own_.add_array<std::int16_t>(block);
    panel_at_ = own_.add(byte_panel_size(depth, 2));
  }

  [[nodiscard]] bool uses_library() const { return uses_library_; }
  [[nodiscard]] std::int64_t scratch_bytes() const { return threads_ * own_.bytes(); }

  void operator()(const Frame& frame) const {
    parallel_for(threads_, gemm_.batch() * grid_.rows * grid_.columns,
                 [&](int thread, std::int64_t first, std::int64_t last) {
                   for (std::int64_t piece = first; piece < last; ++piece) {
                     multiply_piece(frame, piece, frame.scratch + thread * own_.bytes());
                   }
                 });
  }

 private:
  // Some terms of some results.
  struct Block {
    View lhs;
    std::byte* rhs;  // The whole matrix.
    std::int32_t* result;
    std::int64_t rows;
    std::int64_t first_term;
    std::int64_t terms;
    std::int64_t first_column;
    std::int64_t columns;
  };

  void multiply_piece(const Frame& frame, std::int64_t piece, std::byte* own) const {
    const auto& [a, b, c] = gemm_.layouts;
    const auto offsets = gemm_.offsets_of(piece / grid_.columns / grid_.rows);
    const auto [top, bottom] = part_of(c.rows, grid_.rows, piece / grid_.columns % grid_.rows);
    const auto [left, right] = part_of(c.columns, grid_.columns, piece % grid_.columns);
    for (std::int64_t row = top; row < bottom; row += kByteBlockRows) {
      for (std::int64_t term = 0; term < b.rows; term += kByteBlockDepth) {
        poll_interrupt();
        const Block block = {
            .lhs = bytes_at(frame.operand(gemm_.operands[0]) + offsets[0], a, row, term),
            .rhs = frame.operand(gemm_.operands[1]) + offsets[1],
            .result = frame.result<std::int32_t>() + offsets[2] + row * c.stride + left,
            .rows = std::min(kByteBlockRows, bottom - row),
            .first_term = term,
            .terms = std::min(kByteBlockDepth, b.rows - term),
            .first_column = left,
            .columns = right - left};
        if (uses_library_) {
          multiply_by_library(block);
        } else {
          multiply_by_panels(block, own);
        }
      }
    }
  }

  void multiply_by_library(const Block& block) const {
    const auto& [a, b, c] = gemm_.layouts;
    const View rhs = bytes_at(block.rhs, b, block.first_term, block.first_column);
    const std::int32_t no_offset = 0;
    const LibraryScope library;
    require_matmul_success(dnnl_gemm_s8s8s32(
        a.is_transposed ? 'T' : 'N', b.is_transposed ? 'T' : 'N', 'F', block.rows, block.columns,
        block.terms, 1, static_cast<const std::int8_t*>(block.lhs.data), a.stride, 0,
        static_cast<const std::int8_t*>(rhs.data), b.stride, 0, block.first_term > 0 ? 1 : 0,
        block.result, c.stride, &no_offset));
  }

  // Whatever pads the left operand meets the zeros that pad the panels.
  void multiply_by_panels(const Block& block, std::byte* own) const {
    const auto& [a, b, c] = gemm_.layouts;
    const bool is_unsigned = packed_ != nullptr && packed_->corrections;
    const std::int64_t group = is_unsigned ? 4 : 2;
    const std::int64_t stride = round_up(block.terms, group);
    copy_view(1, block.lhs, {own, stride}, block.rows, block.terms);
    std::byte* lhs = own + converted_at_;
    const std::int64_t count = std::max<std::int64_t>(block.rows * stride, kShortestRun);
    if (is_unsigned) {
      std::array<std::uint8_t, kShortestRun> offset;  // NOLINT(*-member-init)
      offset.fill(128);
      pointwise_kernel(PointwiseKind::kAdd, ElementType::kUInt8)(lhs, {own, -1}, {offset.data(), 0},
                                                                 {}, {}, count);
    } else {
      cast_kernel(ElementType::kInt8, ElementType::kInt16)(lhs, {own, -1}, {}, {}, {}, count);
    }
    for (std::int64_t done = 0; done < block.columns; done += kBytePanelColumns) {
      const std::int64_t column = block.first_column + done;
      BytePanelMatmul matmul = {.lhs = lhs,
                                .is_unsigned = is_unsigned,
                                .result = block.result + done,
                                .result_stride = c.stride,
                                .rows = block.rows,
                                .groups = stride / group,
                                .columns = std::min(kBytePanelColumns, block.columns - done)};
      if (packed_ != nullptr) {
        matmul.rhs = packed_->panels.values<std::int8_t>().data() +
                     column / kBytePanelColumns * byte_panel_size(b.rows, group) +
                     byte_panel_size(block.first_term, group);
      } else {
        auto* panel = reinterpret_cast<std::int8_t*>(own + panel_at_);
        pack_byte_panel(bytes_at(block.rhs, b, block.first_term, column), block.terms,
                        matmul.columns, group, panel);
        matmul.rhs = panel;
      }
      if (block.first_term > 0) {
        matmul.start = matmul.result;
        matmul.start_stride = c.stride;
      } else if (is_unsigned) {
        matmul.start = &packed_->corrections->values<std::int32_t>()[column];
      }
      multiply_byte_panel(matmul);
    }
  }

  Gemm gemm_;
  const PackedBytes* packed_;
  int threads_;
  bool uses_library_ = library_sums_bytes_exactly();
  PieceGrid grid_ = {};
  ScratchLayout own_;
  std::int64_t converted_at_ = 0;
  std::int64_t panel_at_ = 0;
};

}  // namespace

std::optional<PackedBytes> pack_byte_weights(const Tensor& weights, const MatrixLayout& layout) {
  if (library_sums_bytes_exactly()) return std::nullopt;
  std::optional<Tensor> corrections;
  if (multiplies_unsigned_bytes()) {
    corrections = unsigned_corrections(bytes_at(weights.data(), layout, 0, 0), layout);
  }
  const std::int64_t group = corrections ? 4 : 2;
  const std::int64_t size = byte_panel_size(layout.rows, group);
  const Tensor panels =
      host_tensor(ElementType::kInt8, {ceil_div(layout.columns, kBytePanelColumns), size});
  for (std::int64_t column = 0; column < layout.columns; column += kBytePanelColumns) {
    pack_byte_panel(bytes_at(weights.data(), layout, 0, column), layout.rows,
                    std::min(kBytePanelColumns, layout.columns - column), group,
                    &panels.values<std::int8_t>()[column / kBytePanelColumns * size]);
  }
  return PackedBytes{shared_copy(panels), std::move(corrections)};
}

Step byte_gemm_step(Gemm gemm, const PackedBytes* packed, int threads) {
  const std::string detail = gemm.describe(threads);
  const ByteGemm step(with_dense_result_rows(std::move(gemm)), packed, threads);
  return {step.uses_library() ? "dnnl_gemm_u8s8s32" : "byte matmul", detail, step.scratch_bytes(),
          step};
}

}  // namespace fuseline::cpu
