// What an epilogue of the matmul kernel reads and writes for one chunk of a warp's sums.
//
// A lane has 16 elements of a chunk, as wgmma leaves them: element i is in row lane / 4 + i / 2 % 2
// * 8 and column i / 4 * 8 + lane % 4 * 2 + i % 2. Global memory is reached in units of 16 bytes
// instead, so sides and 16-bit outputs pass through the warp's shared memory.
#pragma once

#include "backends/cuda/kernels/codegen/pack.cuh"
#include "backends/cuda/kernels/matmul/work.cuh"
#include "backends/cuda/kernels/relief.cuh"

namespace fuseline::cuda::matmul {

// Which rows a side has.
enum class Rows { kOne, kRepeated, kAll };

FUSELINE_INLINE unsigned lane() {
  return (kRelief > 0 ? ptx::opaque(threadIdx.x) : threadIdx.x) % 32;
}

// A chunk of `S` in shared memory, swizzled so that neither units nor elements share a bank.
template <class S>
struct Staged {
  static constexpr int kUnitsOfRow = kChunkColumns * sizeof(S) / 16;
  static constexpr int kRowsAtOnce = 32 / kUnitsOfRow;

  ptx::SharedAddress start;

  // A lane moves one unit of every kRowsAtOnce-th row.
  static FUSELINE_INLINE int own_row() { return lane() / kUnitsOfRow; }
  static FUSELINE_INLINE int own_column() { return lane() % kUnitsOfRow * (16 / sizeof(S)); }
  FUSELINE_INLINE ptx::SharedAddress own_unit(int rows_on) const {
    return unit(own_row(), lane() % kUnitsOfRow) + rows_on * kUnitsOfRow * 16;
  }

  FUSELINE_INLINE ptx::SharedAddress unit(unsigned row, unsigned index) const {
    const unsigned swizzle = sizeof(S) == 2 ? row / 2 % 4 : row % 4 * 2;
    return start + (row * kUnitsOfRow + (index ^ swizzle)) * 16;
  }
  // Where a lane points ldmatrix or stmatrix, for eight of its elements.
  FUSELINE_INLINE ptx::SharedAddress matrices(int half) const {
    return unit(lane() % 16, 2 * half + lane() / 16);
  }
};

// A lane's elements of a side, as kPairs pairs of columns. `load(part)` reads kPart of those pairs
// from shared memory. As a relief, each store reads a part as it comes to it, and so must take the
// elements in order.
template <class S, int kPairs, int kPart, class Load>
class SideElements {
 public:
  FUSELINE_INLINE explicit SideElements(Load load) : load_(load) {
#pragma unroll
    for (int part = 0; part < (kRelief > 0 ? 0 : kParts); ++part) read(part);
  }

  FUSELINE_INLINE float operator[](int i) const {
    if (kRelief > 0 && i % (16 / kParts) == 0) read(i / (16 / kParts));
    const int pair = i / (16 / kPairs);
    return parts_[pair / kPart].pairs[pair % kPart][i % 2];
  }

 private:
  static constexpr int kParts = kPairs / kPart;
  struct Part {
    Pack<S, 2> pairs[kPart];
  };

  FUSELINE_INLINE void read(int part) const { parts_[part] = bit_cast<Part>(load_(part)); }

  Load load_;
  mutable Part parts_[kParts];
};

template <class S, int kPairs, class Load>
FUSELINE_INLINE auto side_elements(Load load) {
  return SideElements<S, kPairs, sizeof(load(0)) / sizeof(Pack<S, 2>), Load>(load);
}

FUSELINE_INLINE uint4 four_matrices(ptx::SharedAddress address) {
  unsigned words[4];
  ptx::load_matrices(words, address);
  return {words[0], words[1], words[2], words[3]};
}

template <class S>
struct RowElements {
  Compute<S> rows[2];

  FUSELINE_INLINE Compute<S> operator[](int i) const { return rows[i / 2 % 2]; }
};

// Tensors count from the section's first. An `offset` is a side's place among kColumnBytes if it
// has one row, and among kSideBytes otherwise.
struct Chunk {
  const Work& work;
  const Tile& tile;
  ptx::SharedAddress memory;  // The warp's.
  int row;
  int columns_on;  // From the tile's first.
  int slot;        // Of its sides.

  // Starts to copy a side that has one row, for the whole tile.
  template <class S>
  FUSELINE_INLINE void fetch_columns(int tensor, int offset) const {
    constexpr int kUnit = 16 / sizeof(S);
#pragma unroll
    for (int first = 0; first < kMostWidth; first += 32 * kUnit) {
      const int column = first + lane() * kUnit;
      ptx::start_copy_if(column < tile.width, memory + kOutputBytes + offset + column * sizeof(S),
                         start<S>(tensor) + tile.column + column);
    }
  }

  template <class S, Rows kRows>
  FUSELINE_INLINE void fetch(int tensor, int offset) const {
    const Staged<S> staged = side<S>(offset);
#pragma unroll
    for (int on = 0; on < kChunkRows; on += staged.kRowsAtOnce) {
      ptx::start_copy_if(exists(staged.own_row() + on, staged.own_column()), staged.own_unit(on),
                         address<S, kRows>(tensor, staged.own_row() + on, staged.own_column()));
    }
  }

  template <class S>
  FUSELINE_INLINE auto columns(int offset) const {
    const ptx::SharedAddress first = memory + kOutputBytes + offset + columns_on * sizeof(S);
    return side_elements<S, 4>([first](int part) {
      if constexpr (sizeof(S) == 2) {
        return four_matrices(first + lane() / 8 * 16);
      } else {
        return ptx::load_shared_pair(first + lane() % 4 * 8 + 32 * part);
      }
    });
  }

  template <class S>
  FUSELINE_INLINE auto fetched(int offset) const {
    return side_elements<S, 8>([staged = side<S>(offset)](int part) {
      if constexpr (sizeof(S) == 2) {
        return four_matrices(staged.matrices(part));
      } else {
        return ptx::load_shared_pair(staged.unit(lane() / 4, part / 2 * 2 + lane() % 4 / 2) +
                                     lane() % 2 * 8 + part % 2 * 8 * kChunkColumns * sizeof(S));
      }
    });
  }

  // Of a side that has one column.
  template <class S, Rows kRows>
  FUSELINE_INLINE RowElements<S> rows(int tensor) const {
    const auto of_row = [&](int own) {
      return widen(start<S>(tensor)[row_in<kRows>(tensor, min(own, work.shape.rows - 1))]);
    };
    return {of_row(row + lane() / 4), of_row(row + lane() / 4 + 8)};
  }

  template <class S, class Compute>
  FUSELINE_INLINE void store(int tensor, Compute element) const {
    if constexpr (sizeof(S) == 2) {
      store_halves<S>(tensor, element);
    } else {
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
        const int own_row = lane() / 4 + i / 2 % 2 * 8;
        const bool is_stored = exists(own_row, i / 4 * 8);
        S* to = address<S, Rows::kAll>(tensor, own_row, lane() % 4 * 2) + i / 4 * 8;
        const float low = element(i), high = element(i + 1);
        ptx::store_pair_if(is_stored, to, low, high);
      }
    }
  }

 private:
  template <class S, class Compute>
  FUSELINE_INLINE void store_halves(int tensor, Compute element) const {
    const Staged<S> staged = {memory};
    unsigned words[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const float low = element(8 * half + 2 * w), high = element(8 * half + 2 * w + 1);
        words[w] = kIsSame<S, Half> ? ptx::pack_half(low, high) : ptx::pack_bfloat16(low, high);
      }
      ptx::store_matrices(staged.matrices(half), words);
    }
    __syncwarp();
#pragma unroll
    for (int on = 0; on < kChunkRows; on += staged.kRowsAtOnce) {
      ptx::load_shared_words(words, staged.own_unit(on));
      ptx::store_words_if(
          exists(staged.own_row() + on, staged.own_column()),
          address<S, Rows::kAll>(tensor, staged.own_row() + on, staged.own_column()), words);
    }
    __syncwarp();
  }

  template <class S>
  FUSELINE_INLINE Staged<S> side(int offset) const {
    return {memory + kOutputBytes + kColumnBytes + slot * kSideBytes + offset};
  }

  FUSELINE_INLINE bool exists(int own_row, int own_column) const {
    return unsigned(row + own_row - tile.own_row) < tile.own_rows &&
           columns_on < tile.width - own_column;
  }

  template <class S>
  FUSELINE_INLINE S* start(int tensor) const {
    return static_cast<S*>(work.tensors.at[tile.section.first_tensor + tensor]);
  }

  template <Rows kRows>
  FUSELINE_INLINE unsigned row_in(int tensor, unsigned result_row) const {
    if constexpr (kRows != Rows::kRepeated) return kRows == Rows::kAll ? result_row : 0;
    const Repeat& repeat = work.shape.repeats[tile.section.first_tensor + tensor];
    return result_row / repeat.run % repeat.count;
  }

  // Each is made anew from the tile's address, which all lanes share: kept, they would spill.
  template <class S, Rows kRows>
  FUSELINE_INLINE S* address(int tensor, int own_row, int own_column) const {
    const unsigned width = tile.section.width;
    const unsigned column = ptx::opaque(own_column + columns_on);
    const unsigned line = kRows == Rows::kAll ? tile.row : row_in<kRows>(tensor, row + own_row);
    return start<S>(tensor) + (uint64_t{line} * width + tile.column) +
           (kRows == Rows::kAll ? (row + own_row - tile.row) * width + column : column);
  }
};

}  // namespace fuseline::cuda::matmul
