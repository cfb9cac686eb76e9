#include "backends/cpu/kernels/copy.h"

#include <algorithm>
#include <utility>

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/copy.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/cpu/kernels/strided-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {
namespace {

// Vectors narrower than this gain nothing over single elements.
constexpr int kFewestLanes = 4;

template <class T>
struct Copy {
  const T* from;
  T* to;
  std::int64_t from_row, from_column, to_row, to_column, rows, columns;

  void swap_axes() {
    std::swap(from_row, from_column);
    std::swap(to_row, to_column);
    std::swap(rows, columns);
  }
};

template <class T>
void copy_elements(Copy<T> c) {
  if (c.columns < 8 && c.rows > c.columns) c.swap_axes();
  for (std::int64_t row = 0; row < c.rows; ++row) {
    const T* from = c.from + row * c.from_row;
    T* to = c.to + row * c.to_row;
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < c.columns; ++i, from += c.from_column, to += c.to_column) {
      hwy::CopySameSize(from, to);
    }
  }
}

// Each row is dense in the destination, and has elements kStep apart in the source. Takes the
// widest vector that fits; the last one in a row overlaps the one before it.
template <int kStep, int kWidth, class T>
void copy_rows(const Copy<T> c) {
  if constexpr (kWidth < kFewestLanes || (kStep > 1 && sizeof(T) != 4)) {
    copy_elements(c);
  } else if (c.columns < kWidth + (kStep > 1 ? 1 : 0)) {
    copy_rows<kStep, kWidth / 2>(c);
  } else {
    const hn::CappedTag<T, kWidth> tag;
    const std::int64_t last = c.columns - kWidth;
    for (std::int64_t row = 0; row < c.rows; ++row) {
      const T* from = c.from + row * c.from_row;
      T* to = c.to + row * c.to_row;
      for (std::int64_t i = 0; i < last; i += kWidth) {
        hn::StoreU(load_every<kStep, false>(tag, from + kStep * i), tag, to + i);
      }
      hn::StoreU(load_every<kStep, true>(tag, from + kStep * last), tag, to + last);
    }
  }
}

// Each round of zipping or unzipping rotates the bits of an element's index by one, so log2(kWidth)
// rounds exchange its row and its column. Zipping is one instruction, but only within 16 bytes.
template <int kWidth, class T>
HWY_INLINE void transpose_square(const T* from, std::int64_t from_stride, T* to,
                                 std::int64_t to_stride) {
  const hn::CappedTag<T, kWidth> tag;
  decltype(hn::Zero(tag)) lines[kWidth];
  decltype(hn::Zero(tag)) old[kWidth];
  for (int i = 0; i < kWidth; ++i) lines[i] = hn::LoadU(tag, from + i * from_stride);
#pragma GCC unroll 4
  for (int round = 1; round < kWidth; round *= 2) {
    for (int i = 0; i < kWidth; ++i) old[i] = lines[i];
    for (int i = 0; i < kWidth / 2; ++i) {
      if constexpr (kWidth * sizeof(T) == 16) {
        lines[2 * i] = InterleaveLower(tag, old[i], old[i + kWidth / 2]);
        lines[2 * i + 1] = InterleaveUpper(tag, old[i], old[i + kWidth / 2]);
      } else {
        lines[i] = ConcatEven(tag, old[2 * i + 1], old[2 * i]);
        lines[i + kWidth / 2] = ConcatOdd(tag, old[2 * i + 1], old[2 * i]);
      }
    }
  }
  for (int i = 0; i < kWidth; ++i) hn::StoreU(lines[i], tag, to + i * to_stride);
}

// Rows are dense in the destination, and columns in the source.
template <int kWidth, class T>
void transpose(const Copy<T> c) {
  if constexpr (kWidth < kFewestLanes || kWidth * sizeof(T) < 16) {
    copy_elements(c);
  } else if (c.rows < kWidth || c.columns < kWidth) {
    transpose<kWidth / 2>(c);
  } else {
    for (std::int64_t i = 0; i < c.rows; i += kWidth) {
      const std::int64_t row = std::min(i, c.rows - kWidth);
      for (std::int64_t j = 0; j < c.columns; j += kWidth) {
        const std::int64_t column = std::min(j, c.columns - kWidth);
        transpose_square<kWidth>(c.from + column * c.from_column + row, c.from_column,
                                 c.to + row * c.to_row + column, c.to_row);
      }
    }
  }
}

template <class T>
HWY_INLINE void copy_as(const View& from, const View& to, std::int64_t rows, std::int64_t columns) {
  constexpr int kWidth = hn::MaxLanes(hn::ScalableTag<T>());
  Copy<T> c = {static_cast<const T*>(from.data),
               static_cast<T*>(to.data),
               from.row_stride,
               from.column_stride,
               to.row_stride,
               to.column_stride,
               rows,
               columns};
  if (columns == 1 || (c.to_column != 1 && c.to_row == 1 && rows > 1)) c.swap_axes();
  if (c.from_row == c.columns * c.from_column && c.to_row == c.columns * c.to_column) {
    c.columns *= std::exchange(c.rows, 1);
  }
  if (c.to_column == 1 && c.from_column == 0) {
    copy_rows<0, kWidth>(c);
  } else if (c.to_column == 1 && c.from_column == 1) {
    copy_rows<1, kWidth>(c);
  } else if (c.to_column == 1 && c.from_column == 2) {
    copy_rows<2, kWidth>(c);
  } else if (c.to_column == 1 && c.from_row == 1) {
    transpose<std::min(kWidth, sizeof(T) == 2 ? 8 : 16)>(c);
  } else {
    copy_elements(c);
  }
}

}  // namespace

void copy_strided(int element_bytes, const View& from, const View& to, std::int64_t rows,
                  std::int64_t columns) {
  if (element_bytes == 4) {
    copy_as<std::uint32_t>(from, to, rows, columns);
  } else if (element_bytes == 1) {
    copy_as<std::uint8_t>(from, to, rows, columns);
  } else if (element_bytes == 2) {
    copy_as<std::uint16_t>(from, to, rows, columns);
  } else {
    copy_as<std::uint64_t>(from, to, rows, columns);
  }
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(copy_strided);

void copy_view(int element_bytes, const View& from, const View& to, std::int64_t rows,
               std::int64_t columns) {
  HWY_DYNAMIC_DISPATCH(copy_strided)(element_bytes, from, to, rows, columns);
}

}  // namespace fuseline::cpu
#endif
