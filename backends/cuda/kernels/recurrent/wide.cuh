// One recurrent layer whose weights fill the GPU, on any card from sm_80. The input's product is
// made beforehand.
//
// Tiles    A team of blocks runs one direction for 8 sequences, and then the next 8 of its share.
//          Each block owns 16 hidden units and keeps their weights on chip.
// Warps    Each of the 8 multiplies an eighth of the state, which it reads from L2 straight into
//          mma fragments. Warps 0-3 then add up the eight partial sums and run the cell.
// Barriers A block barrier stands on either side of the cell. Blocks wait for each other's states
// by
//          polling them, so all must be resident at once: the launch is cooperative.
#pragma once

#include "backends/cuda/kernels/recurrent/common.cuh"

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
    const float* products;  // [directions,gates,hidden] a frame.
    PackedWeights weights;
    const float4* biases;  // [direction,kUnits]

    float4* exchanged;  // [direction,tile,step,block,lane], in fragment order. Starts as kAwaited.
    Element* output;    // May be null.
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
  static constexpr int kBlocks = (kHidden + 15) / 16;
  static constexpr int kSteps = kUnits / 16 / kWarps;  // Each is the state of one block.
  using Weights = ResidentWeights<4, kSteps, kParts>;

  struct Shared {
    float4 partial[kWarps][4][32];  // [warp,cell warp,lane]
    uint4 weights[kWarps * 32 * Weights::kInShared + 1];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);

  __device__ WideLayer(const Arguments& arguments, Shared& shared, int tile)
      : arguments_(arguments), batch_(arguments.batch), shared_(shared), tile_(tile) {}

  __device__ InitialState<Element, kHidden> initial(const Element* states, int column) const {
    return {states, batch_, side_, tile_ * kTileRows + column};
  }
  __device__ float4* exchanged(int step, int block) const {
    const int tiles = (batch_.rows + kTileRows - 1) / kTileRows;
    const int64_t sequence = int64_t{side_} * tiles + tile_;
    return arguments_.exchanged + ((sequence * batch_.steps + step) * kBlocks + block) * 32;
  }

  __device__ __forceinline__ void run_tile(const Weights& weights) const {
    // A cell warp takes one half of the block's units, and the even or the odd sequences.
    const int column = 2 * (lane_ % 4) + warp_ % 2;
    const int row = tile_ * kTileRows + column;
    const int unit = 16 * blockIdx.x + 8 * (warp_ / 2 % 2) + lane_ / 4;
    const bool has_cell = warp_ < 4 && row < batch_.rows && unit < kHidden;
    const int length = has_cell ? batch_.length(row) : 0;
    const float4 bias = arguments_.biases[side_ * kUnits + unit];
    const float weight_scale = arguments_.weights.scales[side_];
    UnitState state = {initial(arguments_.states.initial_hidden, column)[unit],
                       initial(arguments_.states.initial_cell, column)[unit]};

    for (int step = 0; step < batch_.steps; ++step) {
      const int time = Config::kReversed || side_ == 1 ? batch_.steps - 1 - step : step;
      float4 input = {};
      if (time < length) {
        const int64_t frame = batch_.frame<Config::kBatchMajorInput>(time, row);
        input = load_gates<kCell, kHidden>(
            arguments_.products + (frame * Config::kDirections + side_) * kGates<kCell> * kHidden +
            unit);
      }
      multiply_state(weights, step);
      __syncthreads();
      if (warp_ >= 4) continue;

      float4 sums = shared_.partial[0][warp_][lane_];
#pragma unroll
      for (int i = 1; i < kWarps; ++i) sums = sums + shared_.partial[i][warp_][lane_];
      if (time < length)
        state = advance<kCell, kParts == 2>(state, input + bias, sums, weight_scale);
      // Lane 4 * column + unit % 8 / 2 of the right operand holds units 2k, 2k + 1, 2k + 8 and 2k
      // + 9.
      float4* fragment = exchanged(step, blockIdx.x) + 4 * column + unit % 8 / 2;
      publish(&fragment->x + unit % 16 / 8 * 2 + unit % 2, state.hidden);
      if (has_cell && arguments_.output != nullptr) {
        const int64_t frame = batch_.frame<Config::kBatchMajorOutput>(time, row);
        arguments_.output[(frame * Config::kDirections + side_) * kHidden + unit] =
            narrow<Element>(time < length ? state.hidden : 0);
      }
    }
    if (warp_ < 4) store_final_state<kHidden>(arguments_.states, batch_, side_, row, unit, state);
  }

  // The warp's share of the state that `step` starts from.
  __device__ __forceinline__ void fetch_state(int step, float4 (&values)[kSteps]) const {
    if (step == 0) {
      const auto hidden = initial(arguments_.states.initial_hidden, lane_ / 4);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const int unit = 16 * (warp_ * kSteps + i) + 2 * (lane_ % 4);
        values[i] = {hidden[unit], hidden[unit + 1], hidden[unit + 8], hidden[unit + 9]};
      }
      return;
    }
    const auto* from = reinterpret_cast<const uint4*>(exchanged(step - 1, warp_ * kSteps)) + lane_;
    // Polling before this block has published would only crowd the way to L2.
    __syncthreads();
    uint4 words[kSteps] = {};
    do {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (kHidden == kUnits || warp_ * kSteps + i < kBlocks)
          words[i] = ptx::load_relaxed(from + 32 * i);
      }
    } while (__any_sync(kAllLanes, is_awaited(words)));
#pragma unroll
    for (int i = 0; i < kSteps; ++i) values[i] = __builtin_bit_cast(float4, words[i]);
  }

  __device__ __forceinline__ void multiply_state(const Weights& weights, int step) const {
    float4 values[kSteps];
    fetch_state(step, values);
    const Scale scale(max_over_lanes<4>(peak_of(values)));

    float sums[8][2];
    weights.multiply(
        [&](int pair, int part, uint32_t (&words)[4]) {

#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const uint2 packed = pack_part(part, values[2 * pair + i], scale);
            words[2 * i] = packed.x;
            words[2 * i + 1] = packed.y;
          }
        },
        sums);
#pragma unroll
    for (int cell_warp = 0; cell_warp < 4; ++cell_warp) {
      const int i = cell_warp % 2;
      const float down = __shfl_sync(kAllLanes, scale.down, 4 * (2 * (lane_ % 4) + i));
      const auto gate = [&](int index) { return sums[4 * (cell_warp / 2) + index][i] * down; };
      shared_.partial[warp_][cell_warp][lane_] = {gate(0), gate(1), gate(2), gate(3)};
    }
  }

  const Arguments& arguments_;
  const Batch batch_;
  Shared& shared_;
  const int tile_;
  const int side_ = blockIdx.y;
  const int warp_ = threadIdx.x / 32;
  const int lane_ = threadIdx.x % 32;
};

}  // namespace fuseline::cuda::recurrent
