// The ways in which the streaming attention kernel reads a side value of its score function. Those
// for dense values are in dense_sides.cuh.
#pragma once

#include "backends/cuda/kernels/attention/tiles.cuh"

namespace fuseline::cuda {

// The keys of one step.
struct Step {
  ptx::SharedAddress stage;
  int key_in_tile;
  int key;
};

// Each way has `at`, for one of the thread's scores, and those of these that it needs.
template <int kOperand>
struct SideBase {
  // Starts to bring the next tile to `stage`. `keys` are left. See LineCopier for kIsInner.
  template <bool kIsInner>
  FUSELINE_INLINE void start_next(ptx::SharedAddress /*stage*/, int /*keys*/,
                                  const Problem& /*problem*/, const Tile& /*tile*/) {}
  // Comes before the barrier after which that tile is read.
  FUSELINE_INLINE void finish_next(ptx::SharedAddress /*stage*/) const {}
  // Whether ldmatrix can read this thread's lines.
  FUSELINE_INLINE bool is_aligned() const { return true; }
  template <bool kIsAligned>
  FUSELINE_INLINE void load(const Step& /*step*/) {}
};

// A value for each key, with any stride. One thread reads it, applies what the score function does
// to it alone, and stores that at kOffset in a stage, beside the other keys of the threads that
// score it.
template <int kOperand, class S, class Function, int kOffset>
class SidePerKey : public SideBase<kOperand> {
  using Result = decltype(Function::of(Compute<S>{}));

 public:
  FUSELINE_INLINE SidePerKey(const Problem& problem, const Buffers& buffers, const Tile& tile)
      : data_(row_of<const S>(kOperand, problem, buffers, tile.batch)) {}

  template <bool kIsInner>
  FUSELINE_INLINE void start_next(ptx::SharedAddress /*stage*/, int keys, const Problem& problem,
                                  const Tile& tile) {
    if (threadIdx.x < kTileKeys && (kIsInner || own_key() < keys)) {
      fetched_ = data_[(tile.key_end - keys + own_key()) * problem.strides[kOperand].key];
    }
  }

  FUSELINE_INLINE void finish_next(ptx::SharedAddress stage) const {
    if (threadIdx.x < kTileKeys) line(stage)[threadIdx.x] = Function::of(widen(fetched_));
  }

  template <bool kIsAligned>
  FUSELINE_INLINE void load(const Step& step) {
    values_ = reinterpret_cast<const Values*>(line(step.stage) + step.key_in_tile)[lane_in_quad()];
  }

  FUSELINE_INLINE Result at(const Step& /*step*/, int /*query*/, int key) const {
    return values_.of_key[key];
  }

 private:
  struct alignas(sizeof(Result) > 1 ? 16 : 8) Values {
    Result of_key[kThreadKeys];
  };

  static FUSELINE_INLINE Result* line(ptx::SharedAddress stage) {
    return in_shared<Result>(stage + kOffset);
  }
  static FUSELINE_INLINE int own_key() {
    const int place = threadIdx.x % kStepKeys;
    return threadIdx.x - place + first_thread_key(place / kThreadKeys) +
           thread_key(place % kThreadKeys);
  }

  const S* data_;
  S fetched_ = {};
  Values values_;
};

// Where each of the thread's scores lies in a side value, in elements. That is also the value of an
// Iota or of a size.
template <int kOperand, bool kPerQuery, bool kPerKey>
class PositionSide : public SideBase<kOperand> {
 public:
  FUSELINE_INLINE PositionSide(const Problem& problem, const Buffers& /*buffers*/, const Tile& tile)
      : strides_(problem.strides[kOperand]),
        first_(strides_.at(tile.batch, tile.first_query)),
        last_row_(tile.query_count - 1),
        last_key_(tile.key_end - 1) {}

  FUSELINE_INLINE int64_t at(const Step& step, int query, int key) const {
    int64_t position = first_;
    if (kPerQuery) position += min(thread_row() + 8 * query, last_row_) * strides_.query;
    const int own_key = step.key + first_thread_key() + thread_key(key);
    if (kPerKey) position += min(own_key, last_key_) * strides_.key;
    return position;
  }

 private:
  const Strides& strides_;
  int64_t first_;
  int last_row_;
  int last_key_;
};

// A value with any strides, which is read from global memory.
template <int kOperand, class S, bool kPerQuery, bool kPerKey>
class DirectSide : public PositionSide<kOperand, kPerQuery, kPerKey> {
  using Position = PositionSide<kOperand, kPerQuery, kPerKey>;

 public:
  FUSELINE_INLINE DirectSide(const Problem& problem, const Buffers& buffers, const Tile& tile)
      : Position(problem, buffers, tile),
        data_(static_cast<const S*>(buffers.operands[kOperand])) {}

  FUSELINE_INLINE Compute<S> at(const Step& step, int query, int key) const {
    return widen(data_[Position::at(step, query, key)]);
  }

 private:
  const S* data_;
};

// `Function::score` takes a product and an element of each side value.
template <class Function, class... Side>
struct ScoreFunction : Side... {
  FUSELINE_INLINE ScoreFunction(const Problem& problem, const Buffers& buffers, const Tile& tile)
      : Side(problem, buffers, tile)... {}

  template <bool kIsInner>
  FUSELINE_INLINE void start_next(ptx::SharedAddress stage, int keys, const Problem& problem,
                                  const Tile& tile) {
    (Side::template start_next<kIsInner>(stage, keys, problem, tile), ...);
  }

  FUSELINE_INLINE void finish_next(ptx::SharedAddress stage) const {
    (Side::finish_next(stage), ...);
  }

  FUSELINE_INLINE bool is_aligned() const {
    return sizeof...(Side) == 0 || __all_sync(kWholeWarp, (Side::is_aligned() && ...));
  }

  // Turns a step's products into scores.
  template <bool kIsAligned>
  FUSELINE_INLINE void apply(Scores& scores, float scale, const Step& step) {
    (Side::template load<kIsAligned>(step), ...);
#pragma unroll
    for (int query = 0; query < kThreadQueries; ++query) {
#pragma unroll
      for (int key = 0; key < kThreadKeys; ++key) {
        float& score = scores.at(query, key);
        score = Function::score(scale * score, Side::at(step, query, key)...);
      }
    }
  }
};

}  // namespace fuseline::cuda
