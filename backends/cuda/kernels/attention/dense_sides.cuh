// Side values for each query and key, such as a bias, which pass through shared memory in lines.
#pragma once

#include "backends/cuda/kernels/attention/sides.cuh"

namespace fuseline::cuda {

FUSELINE_INLINE int skew_of(const void* line) {
  return reinterpret_cast<uint64_t>(line) % kChunkBytes;
}

// Copies the first `bytes` of a chunk, and zeros after them. Its tensor may end inside it.
FUSELINE_INLINE void start_bounded_copy(ptx::SharedAddress to, const char* chunk, int bytes,
                                        const void* end) {
  if (bytes == 0 || chunk + kChunkBytes <= end) return ptx::start_cached_copy(to, chunk, bytes);
#pragma unroll 1
  for (int i = 0; i < kChunkBytes; ++i) in_shared<char>(to)[i] = i < bytes ? chunk[i] : 0;
}

// Copies tiles of kLines lines of kLength elements. A line may start anywhere,
// so it is copied from the 16-byte boundary before, and is read at that distance, its skew.
template <class S, int kLines, int kLength, int kPitch>
class LineCopier {
 public:
  LineCopier() = default;
  FUSELINE_INLINE LineCopier(int to, const S* first, int64_t line_stride)
      : to_(to + own_line() * kPitch + own_byte()),
        next_(reinterpret_cast<const char*>(first + own_line() * line_stride) + own_byte()) {}

  // If kIsInner, the tile is full and 16 bytes past each line may be read. Otherwise zeros fill it.
  template <bool kIsInner>
  FUSELINE_INLINE void start_next(ptx::SharedAddress stage, int lines, int length,
                                  int64_t line_stride, int64_t tile_stride, const void* end) {
    const int skew = skew_of(next_);
    const char* from = next_ - skew;
    next_ += tile_stride * kBytes;
    const int bytes = min(length, kLength) * kBytes + skew - own_byte();
    const auto copy = [&](int pass, int byte) {
      const int line = pass * kPassLines;
      if (kLines % kPassLines != 0 && own_line() + line >= kLines) return;
      const ptx::SharedAddress to = stage + to_ + line * kPitch + byte;
      const char* chunk = from + line * kBytes * line_stride + byte;
      if constexpr (kIsInner) {
        ptx::start_cached_copy(to, chunk);
      } else {
        const bool exists = own_line() + line < lines;
        start_bounded_copy(to, chunk, exists ? min(max(bytes - byte, 0), kChunkBytes) : 0, end);
      }
    };
#pragma unroll(kIsInner ? kPasses : 1)
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int byte = 0; byte < kLineBytes; byte += kLineThreads * kChunkBytes) copy(pass, byte);
    }
    // The threads of a line share out the chunks that its skew adds.
#pragma unroll
    for (int first = 0; first < kPasses; first += kLineThreads) {
      const int pass = first + threadIdx.x % kLineThreads;
      if (skew != 0 && pass < kPasses) copy(pass, kLineBytes - own_byte());
    }
  }

 private:
  static constexpr int kBytes = sizeof(S);
  static constexpr int kLineBytes = kLength * kBytes;
  static constexpr int kLineThreads = kLineBytes < 128 ? kLineBytes / kChunkBytes : 8;
  static constexpr int kPassLines = kThreads / kLineThreads;
  static constexpr int kPasses = (kLines + kPassLines - 1) / kPassLines;
  static_assert(kPassLines % 16 == 0, "A thread's lines must have one skew.");

  static FUSELINE_INLINE int own_line() { return threadIdx.x / kLineThreads; }
  static FUSELINE_INLINE int own_byte() { return threadIdx.x % kLineThreads * kChunkBytes; }

  int to_;
  const char* next_;  // This thread's first chunk of the next tile, plus its skew.
};

// A value for each query and key, with stride 1 along the keys. A stage has a line for each query
// at kOffset.
template <int kOperand, class S, int kOffset, int kPitch>
class SideAlongKeys : public SideBase<kOperand> {
 public:
  FUSELINE_INLINE SideAlongKeys(const Problem& problem, const Buffers& buffers, const Tile& tile) {
    const S* first = row_of<const S>(kOperand, problem, buffers, tile.batch, tile.first_query);
    const int64_t stride = problem.strides[kOperand].query;
    end_ = buffers.side_ends[kOperand - kFirstSide];
    copier_ = {kOffset, first + tile.first_key, stride};
#pragma unroll
    for (int i = 0; i < kSkews; ++i) {
      read_[i] = thread_row() * kPitch + first_thread_key() * kBytes +
                 skew_of(first + (thread_row() + 8 * i) * stride);
    }
  }

  template <bool kIsInner>
  FUSELINE_INLINE void start_next(ptx::SharedAddress stage, int keys, const Problem& problem,
                                  const Tile& tile) {
    copier_.template start_next<kIsInner>(stage, tile.query_count, keys,
                                          problem.strides[kOperand].query, kTileKeys, end_);
  }

  FUSELINE_INLINE bool is_aligned() const {
    return !kFitsMatrices || (read_[0] - first_thread_key() * kBytes) % kChunkBytes == 0;
  }

  template <bool kIsAligned>
  FUSELINE_INLINE void load(const Step& step) {
    const ptx::SharedAddress first = step.stage + kOffset + step.key_in_tile * kBytes;
#pragma unroll
    for (int query = 0; query < kThreadQueries; ++query) {
      if constexpr (kIsAligned && kFitsMatrices) {
        const int line = warp_row() + 8 * query + lane() % 8;
        load_line(query, first + line * kPitch + lane() / 8 * kChunkBytes);
      } else {
        const auto* line = in_shared<S>(first + read_[query % kSkews] + 8 * query * kPitch);
#pragma unroll
        for (int key = 0; key < kThreadKeys; ++key) {
          values_[query][key] = widen(line[thread_key(key)]);
        }
      }
    }
  }

  FUSELINE_INLINE Compute<S> at(const Step& /*step*/, int query, int key) const {
    return values_[query][key];
  }

 private:
  static constexpr int kBytes = sizeof(S);
  static constexpr bool kFitsMatrices = kIsSame<S, Element>;
  // Lines that are 16 apart have the same skew, and so do those 8 apart, unless they hold bytes.
  static constexpr int kSkews = kBytes == 1 ? 2 : 1;

  FUSELINE_INLINE void load_line(int query, ptx::SharedAddress line) {
    constexpr int kLoadKeys = 16 / kBytes;
#pragma unroll
    for (int key = 0; key < kThreadKeys; key += kLoadKeys) {
      unsigned words[4];
      ptx::load_matrices(words, line + 4 * key * kBytes);
#pragma unroll
      for (int i = 0; i < kLoadKeys; ++i) {
        values_[query][key + i] = element_of(words[i * kBytes / 4], i % 2);
      }
    }
  }

  LineCopier<S, kTileQueries, kTileKeys, kPitch> copier_;
  const void* end_;
  int read_[kSkews];
  Compute<S> values_[kThreadQueries][kThreadKeys];
};

// The same for stride 1 along the queries, with a line for each key.
template <int kOperand, class S, int kOffset, int kPitch>
class SideAlongQueries : public SideBase<kOperand> {
 public:
  FUSELINE_INLINE SideAlongQueries(const Problem& problem, const Buffers& buffers,
                                   const Tile& tile) {
    const S* first = row_of<const S>(kOperand, problem, buffers, tile.batch, tile.first_query);
    const int64_t stride = problem.strides[kOperand].key;
    end_ = buffers.side_ends[kOperand - kFirstSide];
    copier_ = {kOffset, first + tile.first_key * stride, stride};
#pragma unroll
    for (int i = 0; i < kSkews; ++i) {
      read_[i] = first_thread_key() * kPitch + thread_row() * kBytes +
                 skew_of(first + (first_thread_key() + thread_key(i)) * stride);
    }
  }

  template <bool kIsInner>
  FUSELINE_INLINE void start_next(ptx::SharedAddress stage, int keys, const Problem& problem,
                                  const Tile& tile) {
    const int64_t stride = problem.strides[kOperand].key;
    copier_.template start_next<kIsInner>(stage, keys, tile.query_count, stride, kTileKeys * stride,
                                          end_);
  }

  FUSELINE_INLINE bool is_aligned() const {
    return !kFitsMatrices || (read_[0] == read_[1] && (read_[0] - quad() * kBytes) % 16 == 0);
  }

  template <bool kIsAligned>
  FUSELINE_INLINE void load(const Step& step) {
    const ptx::SharedAddress first = step.stage + kOffset + step.key_in_tile * kPitch;
#pragma unroll
    for (int query = 0; query < kThreadQueries; ++query) {
      if constexpr (kIsAligned && kFitsMatrices) {
        load_column(query, first + lane() * kPitch + (warp_row() + 8 * query) * kBytes);
      } else {
#pragma unroll
        for (int key = 0; key < kThreadKeys; ++key) {
          const ptx::SharedAddress line = first + read_[key % kSkews] + thread_key(key) * kPitch;
          values_[query][key] = widen(in_shared<S>(line)[8 * query]);
        }
      }
    }
  }

  FUSELINE_INLINE Compute<S> at(const Step& /*step*/, int query, int key) const {
    return values_[query][key];
  }

 private:
  static constexpr int kBytes = sizeof(S);
  static constexpr bool kFitsMatrices = kIsSame<S, Element> && !kIsFloat32;
  static constexpr int kSkews = kBytes == 1 ? 4 : 2;

  FUSELINE_INLINE void load_column(int query, ptx::SharedAddress line) {
#pragma unroll
    for (int key = 0; key < kThreadKeys; key += 8) {
      unsigned words[4];
      ptx::load_matrices_transposed(words, line + 4 * key * kPitch);
#pragma unroll
      for (int i = 0; i < 8; ++i) values_[query][key + i] = element_of(words[i / 2], i % 2);
    }
  }

  LineCopier<S, kTileKeys, kTileQueries, kPitch> copier_;
  const void* end_;
  int read_[kSkews];
  Compute<S> values_[kThreadQueries][kThreadKeys];
};

}  // namespace fuseline::cuda
