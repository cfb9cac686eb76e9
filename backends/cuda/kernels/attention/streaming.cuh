// Attention with any score function, on mma.sync. No score reaches memory.
//
// Tiles. A block takes kTileQueries queries of one entry of the batch, up to 128 columns of the
// values, and all of the keys or a split of them. Each warp holds 16 or 32 queries and their
// weighted values in registers, and goes through the keys in steps.
//
// Barriers. Keys, values and side values pass through two stages of shared memory, kTileKeys keys
// each. One __syncthreads for each tile says both that it has arrived and that the other stage is
// free, whereupon all threads start to copy the next.
//
// Left open: what StreamingConfig describes, and Score, which is a ScoreFunction.
#pragma once

#include "backends/cuda/kernels/attention/dense_sides.cuh"
#include "backends/cuda/kernels/attention/results.cuh"

namespace fuseline::cuda {

FUSELINE_INLINE void hide_keys(Scores& scores, const Tile& tile, const Step& step) {
#pragma unroll
  for (int query = 0; query < kThreadQueries; ++query) {
    const int visible = tile.visible_end(thread_row() + 8 * query) - step.key - first_thread_key();
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      if (thread_key(i) >= visible) scores.at(query, i) = -infinity();
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    streaming_attention(const __grid_constant__ Problem problem,
                        const __grid_constant__ Buffers buffers, float scale) {
  const Tile tile(problem, blockIdx.x);
  Score score(problem, buffers, tile);
  TileCopier<kKey, kQueryDepths * kFragmentDepth, kKeyPitch, 0> keys(problem, buffers, tile, 0,
                                                                     kKeyWidth);
  TileCopier<kValue, kSliceWidth, kValuePitch, kValuesOffset> values(
      problem, buffers, tile, tile.first_column, tile.column_count());
  // With so many keys left, a tile's copies need no bounds.
  const int inner_keys = kSideCount == 0                    ? kTileKeys
                         : tile.query_count == kTileQueries ? kTileKeys + kChunkBytes
                                                            : kHighest<int>;
  const auto start_copies = [&](ptx::SharedAddress stage, int keys_left) {
    const auto start = [&]<bool kIsInner>() {
      keys.start_next<kIsInner>(stage, keys_left);
      values.start_next<kIsInner>(stage, keys_left);
      score.start_next<kIsInner>(stage, keys_left, problem, tile);
    };
    if (keys_left >= inner_keys) {
      start.operator()<true>();
    } else if (keys_left > 0) {
      start.operator()<false>();
    }
  };
  extern __shared__ __align__(128) char stages[];
  ptx::SharedAddress stage = ptx::opaque(ptx::shared_address(stages));
  const unsigned both_stages = 2 * stage + kStageBytes;
  const bool sides_are_aligned = score.is_aligned();

  take_turn();
  start_copies(stage, tile.key_end - tile.first_key);
  const Queries queries(row_of(kQuery, problem, buffers, tile.batch, tile.first_query),
                        problem.strides[kQuery].query, tile.query_count);
  const bool is_idle = warp_row() >= tile.query_count;
  const int warp_key_end = is_idle ? 0 : tile.visible_end(warp_row() + kWarpQueries - 1);
  const int unmasked_key_end = tile.visible_end(warp_row());
  RunningSoftmax softmax;

  for (int key = tile.first_key; key < tile.key_end; key += kTileKeys) {
    score.finish_next(stage);
    ptx::wait_for_copies();
    __syncthreads();
    start_copies(both_stages - stage, tile.key_end - key - kTileKeys);

#pragma unroll 1
    for (int key_in_tile = 0; key_in_tile < kTileKeys; key_in_tile += kStepKeys) {
      const Step step = {stage, key_in_tile, key + key_in_tile};
      if (step.key >= warp_key_end) break;
      const auto scores = [&]<bool kSidesAreAligned>() {
        Scores sums = queries.times(stage + key_in_tile * kKeyPitch);
        score.apply<kSidesAreAligned>(sums, scale, step);
        return sums;
      };
      Weights weights;
      const bool is_weighed =
          softmax.may_weigh_quickly() && step.key + kStepKeys <= unmasked_key_end &&
          (sides_are_aligned ? softmax.weigh_quickly(scores.operator()<true>(), weights)
                             : softmax.weigh_quickly(scores.operator()<false>(), weights));
      if (!is_weighed) {
        Scores all = scores.operator()<false>();
        if (step.key + kStepKeys > unmasked_key_end) hide_keys(all, tile, step);
        weights = softmax.weigh_with_care(all);
      }
      weights.add_times(stage + kValuesOffset + key_in_tile * kValuePitch, softmax.weighted_values);
    }
    stage = both_stages - stage;
  }

  // Worked out again, so that it need not wait in registers.
  const Tile ended(problem, ptx::opaque(blockIdx.x));
  if (problem.splits == 1) {
    store_results(softmax, problem, buffers, ended);
  } else {
    store_partials(softmax, problem, buffers, ended);
  }
}

}  // namespace fuseline::cuda
