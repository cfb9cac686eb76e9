// The streaming attention kernel's share of the work for each block, warp and thread, and the copy
// of keys and values to shared memory. StreamingConfig describes the constants that are left open.
#pragma once

#include "backends/cuda/kernels/attention/problem.cuh"

namespace fuseline::cuda {

constexpr bool kIsFloat32 = kIsSame<Element, float>;
constexpr int kElementBytes = sizeof(Element);
constexpr int kChunkBytes = 16;     // What one copy moves.
constexpr int kFragmentBytes = 32;  // The depth of one mma.

constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kWarpQueries = 16 * kQueryFragments;
constexpr int kTileQueries = kWarps * kWarpQueries;
constexpr int kThreadQueries = 2 * kQueryFragments;  // They are 8 apart.
constexpr int kKeyFragments = kStepKeys / 8;
constexpr int kThreadKeys = 2 * kKeyFragments;  // In a step.
constexpr int kSlices = (kValueWidth + kSliceWidth - 1) / kSliceWidth;
constexpr int kValuesOffset = kTileKeys * kKeyPitch;  // In a stage, which starts with the keys.

template <class S>
FUSELINE_INLINE S* in_shared(ptx::SharedAddress address) {
  return static_cast<S*>(__cvta_shared_to_generic(address));
}

FUSELINE_INLINE unsigned lane() { return threadIdx.x % kWarpThreads; }
FUSELINE_INLINE int quad() { return lane() / 4; }
FUSELINE_INLINE int lane_in_quad() { return lane() % 4; }

// Within the tile: the first query of this warp, and of this thread.
FUSELINE_INLINE int warp_row() { return threadIdx.x / kWarpThreads * kWarpQueries; }
FUSELINE_INLINE int thread_row() { return warp_row() + quad(); }

// Of each 8 keys a thread scores two: `first_thread_key`, and that `kPairedKeyDistance` further. So
// the sums of one mma are the left operand of the next as they lie.
constexpr int kPairedKeyDistance = kIsFloat32 ? 4 : 1;
FUSELINE_INLINE int first_thread_key(int place = lane_in_quad()) {
  return (kIsFloat32 ? 1 : 2) * place;
}

// How far the thread's key of this number lies past its first.
FUSELINE_INLINE int thread_key(int number) {
  return number / 2 * 8 + number % 2 * kPairedKeyDistance;
}

// The element in a word, or one of the two.
FUSELINE_INLINE float element_of(unsigned word, int half) {
  if constexpr (kIsSame<Element, Half>) {
    return half == 0 ? ptx::unpack_half(word).x : ptx::unpack_half(word).y;
  } else {
    return __uint_as_float(kIsFloat32 ? word : half == 0 ? word << 16 : word & 0xFFFF0000);
  }
}

// A thread's part of the sums for the warp's queries, in fragments of 16 by 8.
template <int kFragments>
struct Sums {
  // Both count the thread's own. It has two columns of each fragment.
  FUSELINE_INLINE float& at(int query, int column) {
    return parts[query / 2][column / 2][query % 2 * 2 + column % 2];
  }

  float parts[kQueryFragments][kFragments][4] = {};
};

using Scores = Sums<kKeyFragments>;

// What a block works on.
struct Tile {
  FUSELINE_INLINE Tile(const Problem& problem, unsigned block) {
    unsigned rest = block;
    const auto take = [&](unsigned count) {
      const int taken = rest % count;
      rest /= count;
      return taken;
    };
    const auto queries = static_cast<int>(problem.queries);
    const int query_tiles = (queries + kTileQueries - 1) / kTileQueries;
    // The last queries go first, since under a causal mask they take longest.
    first_query = (query_tiles - 1 - take(query_tiles)) * kTileQueries;
    query_count = min(queries - first_query, kTileQueries);
    first_column = take(kSlices) * kSliceWidth;
    split = take(problem.splits);
    flat_batch = rest;
    batch = problem.batch_index(flat_batch);

    first_key = split * static_cast<int>(problem.split_keys);
    key_end = min(problem.keys, first_key + problem.split_keys);
    diagonal = first_query + static_cast<int>(problem.causal_offset);
    key_end = visible_end(query_count - 1);
  }

  // The end of the keys that this row of the tile sees.
  FUSELINE_INLINE int visible_end(int row) const {
    return kIsCausal ? min(key_end, diagonal + row + 1) : key_end;
  }
  FUSELINE_INLINE int column_count() const {
    return kValueWidth % kSliceWidth == 0 ? kSliceWidth
                                          : min(kValueWidth - first_column, kSliceWidth);
  }

  BatchIndex batch;
  int flat_batch;
  int first_query;
  int query_count;
  int first_column;  // Of the values.
  int split;
  int first_key;
  int key_end;
  int diagonal;
};

// The copies of the keys or of the values, one tile after another. A row has `columns`
// elements, and zeros pad a tile to kTileKeys rows of kWidth, at kOffset in a stage.
template <int kOperand, int kWidth, int kPitch, int kOffset>
class TileCopier {
 public:
  FUSELINE_INLINE TileCopier(const Problem& problem, const Buffers& buffers, const Tile& tile,
                             int first_column, int columns)
      : stride_(problem.strides[kOperand].key),
        columns_(columns - own_column()),
        to_(kOffset + own_row() * kPitch + own_column() * kElementBytes),
        next_(row_of(kOperand, problem, buffers, tile.batch) +
              (tile.first_key + own_row()) * stride_ + first_column + own_column()) {}

  // `keys` are left. If kIsInner, they fill the tile.
  template <bool kIsInner>
  FUSELINE_INLINE void start_next(ptx::SharedAddress stage, int keys) {
    const Element* from = next_;
    next_ += kTileKeys * stride_;
    if (kPassRows > kTileKeys && own_row() >= kTileKeys) return;
    constexpr int kUnrolled = kIsInner && kRowsAreAligned ? kTileKeys : 1;
#pragma unroll kUnrolled
    for (int row = 0; row < kTileKeys; row += kPassRows, from += kPassRows * stride_) {
#pragma unroll
      for (int column = 0; column < kWidth; column += kRowThreads * kUnit) {
        const ptx::SharedAddress to = stage + to_ + row * kPitch + column * kElementBytes;
        const bool exists = (kIsInner || own_row() + row < keys) && column < columns_;
        if constexpr (!kRowsAreAligned) {
          *in_shared<Element>(to) = exists ? from[column] : Element{};
        } else if (exists) {
          ptx::start_copy(to, from + column);
        } else {
          *in_shared<uint4>(to) = {};
        }
      }
    }
  }

 private:
  static constexpr int kUnit = kRowsAreAligned ? kChunkBytes / kElementBytes : 1;
  static constexpr int kUnits = kWidth / kUnit;
  static constexpr int kRowThreads = kUnits % 8 == 0 ? 8 : kUnits % 4 == 0 ? 4 : 2;
  static constexpr int kPassRows = kThreads / kRowThreads;

  static FUSELINE_INLINE int own_row() { return threadIdx.x / kRowThreads; }
  static FUSELINE_INLINE int own_column() { return threadIdx.x % kRowThreads * kUnit; }

  int64_t stride_;
  int columns_;
  int to_;
  const Element* next_;
};

}  // namespace fuseline::cuda
