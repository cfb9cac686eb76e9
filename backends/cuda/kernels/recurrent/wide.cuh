// One recurrent layer whose weights fill the GPU, on any card from sm_80. The input's matmul is
// made beforehand.
//
// Tiles    A team of blocks runs one direction for 8 sequences, and then the next 8 of its share.
//          Each block owns 16 hidden units and keeps their weights on chip.
// Warps    Each of the 8 multiplies an eighth of the state, which it reads from L2 straight into
//          mma fragments. Warps 0-3 then add up the eight partial sums and run the cell.
// Barriers A block barrier stands on either side of the cell. Blocks poll each other's states, so
//          all must be resident at once: the launch is cooperative.
#pragma once

#include "backends/cuda/kernels/recurrent/persistent.cuh"

namespace fuseline::cuda::recurrent {

// `Config` gives Element, kCell, kDirections, kReversed, kHidden, kParts, kBatchMajorInput,
// kBatchMajorOutput, and kUnits: the hidden size as a multiple of 256.
//
// The grid is [blocks of a team,directions,teams].
template <class Config>
class WideLayer : Config {
 public:
  using Element = typename Config::Element;

  struct Arguments {
    const float* matmuls;  // [directions,gates,hidden] a frame.
    PackedWeights weights;
    const float4* biases;  // [direction,the units of all blocks]
    // The state that each step starts from, as right fragments: [direction,tile,step,part,pair of
    // blocks,lane]. Starts as kAwaited.
    uint4* exchanged;
    Element* output;  // May be null.
    Batch batch;
    States<Element> states;
  };

  static __device__ void run(const Arguments& arguments) {
    extern __shared__ uint4 memory[];
    auto& shared = *reinterpret_cast<Shared*>(memory);
    const int matrix = (blockIdx.y * kBlocks + blockIdx.x) * kWarps + threadIdx.x / 32;
    const Weights weights(arguments.weights.fragments, matrix, shared.weights, threadIdx.x / 32);
    for (int tile = blockIdx.z; tile * kTileRows < arguments.batch.rows; tile += gridDim.z) {
      WideLayer(arguments, shared, tile).run_tile(weights);
      __syncthreads();
    }
  }

 private:
  using Config::kCell, Config::kHidden, Config::kUnits, Config::kParts;
  static constexpr int kWarps = 8;
  static constexpr int kPairs = (kHidden + 31) / 32;
  static constexpr int kBlocks = 2 * kPairs;
  static constexpr int kSteps = kUnits / 16 / kWarps;  // Each is the state of one block.
  using Weights = ResidentWeights<4, kSteps, kParts>;

  struct Shared {
    float4 partial[kWarps][4][32];  // [warp,cell warp,lane]
    float peaks[kTileRows];
    uint4 weights[kWarps * 32 * Weights::kInShared + 1];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);

  __device__ WideLayer(const Arguments& arguments, Shared& shared, int tile)
      : arguments_(arguments), batch_(arguments.batch), shared_(shared), tile_(tile) {}

  __device__ InitialState<Element> initial(const Element* states, int row) const {
    return {states, batch_, side_, row, kHidden};
  }
  __device__ uint4* exchanged(int step, int part, int pair) const {
    const int tiles = (batch_.rows + kTileRows - 1) / kTileRows;
    const int64_t sequence = int64_t{side_} * tiles + tile_;
    return arguments_.exchanged +
           (((sequence * batch_.steps + step) * kParts + part) * kPairs + pair) * 32;
  }
  __device__ int time_of(int step) const { return is_reversed_ ? batch_.steps - 1 - step : step; }
  __device__ const float* matmuls(int step) const {
    const int64_t frame = batch_.frame<Config::kBatchMajorInput>(time_of(step), row_);
    return arguments_.matmuls + (frame * Config::kDirections + side_) * kGates<kCell> * kHidden +
           unit_;
  }

  __device__ __forceinline__ void run_tile(const Weights& weights) const {
    const States<Element>& states = arguments_.states;
    UnitState state = {initial(states.initial_hidden, row_)[unit_],
                       initial(states.initial_cell, row_)[unit_]};
    shared_.peaks[warp_] = initial(states.initial_hidden, tile_ * kTileRows + warp_).peak();
    __syncthreads();
    const Row<kCell> row = {shared_.peaks[column_], has_cell_ ? batch_.length(row_) : 0};
    const float4 bias = arguments_.biases[side_ * 16 * kBlocks + unit_];
    const float4 weight_scale = arguments_.weights.scales[side_ * 16 * kBlocks + unit_];

    // The first exchange shows that every block has read the initial state, which the final one may
    // overwrite.
    for (int step = 0; step < batch_.steps; ++step) {
      const Scale scale = row.scale_before(step, batch_, is_reversed_);
      if (is_cell_warp_) publish(step, state.hidden * scale.up);
      // Polling before this block has published would only crowd the way to L2.
      __syncthreads();
      const bool is_live = time_of(step) < row.length;
      const float4 input = is_live ? load_gates<Config>(matmuls(step)) : float4{};
      prefetch(step + kPrefetchSteps);
      multiply_state(weights, step);
      __syncthreads();
      if (is_live) {
        state = advance<kCell, kParts == 2>(state, input + bias, add_partial_sums(),
                                            weight_scale * scale.down);
      }
      if (has_cell_ && arguments_.output != nullptr) {
        const int64_t frame = batch_.frame<Config::kBatchMajorOutput>(time_of(step), row_);
        arguments_.output[(frame * Config::kDirections + side_) * kHidden + unit_] =
            narrow<Element>(is_live ? state.hidden : 0);
      }
    }
    if (is_cell_warp_) store_final_state<kHidden>(states, batch_, side_, row_, unit_, state);
  }

  // In a block's fragment, lane 4 * column + k has a word for units 2k and 2k + 1, and a word for
  // the two that lie 8 further on.
  __device__ __forceinline__ void publish(int step, float scaled) const {
    const float next_unit = __shfl_down_sync(kAllLanes, scaled, 4);
    if (unit_ % 2 != 0) return;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      uint4* words = exchanged(step, part, blockIdx.x / 2) + 4 * column_ + unit_ % 8 / 2;
      ptx::store_relaxed(&words->x + unit_ % 32 / 8, pack_part(part, scaled, next_unit));
    }
  }

  // The warps without a cell bring what the others will read and write at `step` into L2.
  __device__ __forceinline__ void prefetch(int step) const {
    if (is_cell_warp_ || step >= batch_.steps) return;
    if (row_ < batch_.rows && unit_ < kHidden) {
      ptx::prefetch_line(matmuls(step) + lane_ / 4 % kGates<kCell> * kHidden);
    }
    if (warp_ - 4 < kParts) ptx::prefetch_line(exchanged(step, warp_ - 4, blockIdx.x / 2) + lane_);
  }

  // Waits for the warp's share of the state that `step` starts from, and multiplies it.
  __device__ __forceinline__ void multiply_state(const Weights& weights, int step) const {
    const int first_pair = warp_ * kSteps / 2;
    uint4 fragments[kSteps / 2 * kParts] = {};
    do {
#pragma unroll
      for (int i = 0; i < kSteps / 2 * kParts; ++i) {
        const int pair = first_pair + i / kParts;
        if (kHidden != kUnits && pair >= kPairs) continue;
        fragments[i] = ptx::load_relaxed(exchanged(step, i % kParts, pair) + lane_);
      }
    } while (__any_sync(kAllLanes, is_awaited(fragments)));

    float sums[8][2];
    const auto operand = [&](int pair, int part, uint32_t (&words)[4]) {
      memcpy(words, &fragments[pair * kParts + part], sizeof(words));
    };
    weights.multiply(operand, sums);
#pragma unroll
    for (int cell_warp = 0; cell_warp < 4; ++cell_warp) {
      const auto gate = [&](int index) { return sums[4 * (cell_warp / 2) + index][cell_warp % 2]; };
      shared_.partial[warp_][cell_warp][lane_] = {gate(0), gate(1), gate(2), gate(3)};
    }
  }

  __device__ __forceinline__ float4 add_partial_sums() const {
    float4 sums = shared_.partial[0][warp_][lane_];
#pragma unroll
    for (int i = 1; i < kWarps; ++i) sums = sums + shared_.partial[i][warp_][lane_];
    return sums;
  }

  const Arguments& arguments_;
  const Batch batch_;
  Shared& shared_;
  const int tile_;
  const int side_ = blockIdx.y;
  const bool is_reversed_ = Config::kReversed || side_ == 1;
  const int warp_ = threadIdx.x / 32;
  const int lane_ = threadIdx.x % 32;
  // A cell warp takes one half of the block's units, and the even or the odd sequences.
  const bool is_cell_warp_ = warp_ < 4;
  const int column_ = 2 * (lane_ % 4) + warp_ % 2;
  const int row_ = tile_ * kTileRows + column_;
  const int unit_ = 16 * blockIdx.x + 8 * (warp_ / 2 % 2) + lane_ / 4;
  const bool has_cell_ = is_cell_warp_ && row_ < batch_.rows && unit_ < kHidden;
};

}  // namespace fuseline::cuda::recurrent
