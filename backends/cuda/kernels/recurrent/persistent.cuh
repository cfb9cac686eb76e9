// What the two persistent recurrent kernels share: weights held on chip, the cell, and the
// hand-over of states through L2.
//
// Both multiply with mma.m16n8. The weights are its left operand, and 8 sequences are the
// columns of its right one. Two tiles of 16 rows hold the four gates of 8 units, so a thread ends
// up with all gates of unit `lane / 4` for sequences `2 * (lane % 4)` and the next. Unused gates
// are zero.
#pragma once

#include "backends/cuda/kernels/approximate.cuh"
#include "backends/cuda/kernels/recurrent/common.cuh"

namespace fuseline::cuda::recurrent {

constexpr int kTileRows = 8;  // Sequences.
// What is read in step order may be in DRAM, which is more than a step away.
constexpr int kPrefetchSteps = 4;

// An exact operand has two parts: the rounded value, and this many times the rest.
constexpr float kRestScale = 2048;

// Part 0 or 1 of two scaled values.
__device__ __forceinline__ uint32_t pack_part(int part, float a, float b) {
  const auto rest = [](float value) { return (value - widen(narrow<Half>(value))) * kRestScale; };
  return part == 0 ? ptx::pack_half(a, b) : ptx::pack_half(rest(a), rest(b));
}

// Part 0 or 1 of a value in TF32, which has float32's range and so needs no scale.
__device__ __forceinline__ uint4 tf32_part(int part, float4 values) {
  const auto of = [&](float value) {
    const uint32_t rounded = ptx::round_to_tf32(value);
    return part == 0 ? rounded
                     : ptx::round_to_tf32((value - __uint_as_float(rounded)) * kRestScale);
  };
  return {of(values.x), of(values.y), of(values.z), of(values.w)};
}

// The value of two parts, or of sums of their matmuls. The rest of an infinity is NaN, or has the
// wrong sign, and is left out.
__device__ __forceinline__ float join_parts(float rounded, float rest) {
  return isinf(rounded) ? rounded : rounded + rest * (1 / kRestScale);
}

struct PackedWeights {
  const uint4* fragments;  // One ResidentWeights for each [layer,direction,block,warp].
  const float4* scales;    // [layer,direction,unit]: one for each gate.
};

// A warp's matrix of `kTiles` x `kSteps` mma tiles in `kParts` parts, packed as [part][tile][step]
// [lane]. The first 32 fragments stay in registers and the others in shared memory. A TF32 matrix
// is packed as float32, and split into its parts as it is loaded.
template <int kTiles, int kSteps, int kParts, bool kIsTf32 = false>
class ResidentWeights {
 public:
  static constexpr int kFragments = kParts * kTiles * kSteps;
  static constexpr int kInRegisters = kFragments < 32 ? kFragments : 32;
  static constexpr int kInShared = kFragments - kInRegisters;

  // Takes matrix `index` of `packed`, and slot `slot` of `shared`. Each lane reads back only what
  // it wrote, so no barrier follows.
  __device__ ResidentWeights(const uint4* packed, int64_t index, uint4* shared, int slot)
      : shared_(shared + slot * kInShared * 32 + threadIdx.x % 32) {
    constexpr int kPacked = kIsTf32 ? kTiles * kSteps : kFragments;
    packed += index * kPacked * 32 + threadIdx.x % 32;
    const auto fragment = [&](int i) {
      if constexpr (kIsTf32) {
        return tf32_part(i / kPacked,
                         __ldg(reinterpret_cast<const float4*>(packed) + i % kPacked * 32));
      } else {
        return __ldg(packed + i * 32);
      }
    };
#pragma unroll 16
    for (int i = 0; i < kInShared; ++i) shared_[i * 32] = fragment(kInRegisters + i);
#pragma unroll
    for (int i = 0; i < kInRegisters; ++i) registers_[i] = fragment(i);
  }

  // sums[2 * tile + row / 8][column % 2] = weights x operand. `operand(pair, part, words)` gives
  // the right fragments of steps `2 * pair` and the next.
  template <class Operand>
  __device__ __forceinline__ void multiply(Operand operand, float (&sums)[2 * kTiles][2]) const {
    // Dependent matmuls stand four apart, which covers the tensor core's latency.
    float first[kTiles][4] = {};
    float second[kTiles][4] = {};
#pragma unroll
    for (int pair = 0; pair < kSteps / 2; ++pair) {
      uint32_t high[4];
      operand(pair, 0, high);
      if constexpr (kParts == 1) {
        accumulate(first, 0, 2 * pair, high);
        accumulate(second, 0, 2 * pair + 1, high + 2);
      } else {
        uint32_t rest[4];
        operand(pair, 1, rest);
        accumulate(second, 0, 2 * pair, rest);
        accumulate(first, 0, 2 * pair, high);
        accumulate(second, 1, 2 * pair, high);
        accumulate(second, 0, 2 * pair + 1, rest + 2);
        accumulate(first, 0, 2 * pair + 1, high + 2);
        accumulate(second, 1, 2 * pair + 1, high + 2);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const float a = first[i / 4][i % 4];
      const float b = second[i / 4][i % 4];
      sums[i / 2][i % 2] = kParts == 1 ? a + b : join_parts(a, b);
    }
  }

 private:
  __device__ __forceinline__ void accumulate(float (&sums)[kTiles][4], int part, int step,
                                             const uint32_t* operand) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int i = (part * kTiles + tile) * kSteps + step;
      const uint4 weights = i < kInRegisters ? registers_[i] : shared_[(i - kInRegisters) * 32];
      if constexpr (kIsTf32) {
        ptx::warp_mma_tf32(sums[tile], weights, operand);
      } else {
        ptx::warp_mma(sums[tile], weights, operand);
      }
    }
  }

  uint4 registers_[kInRegisters];
  uint4* shared_;
};

struct UnitState {
  float hidden;
  float cell;
};

// One step of one unit. `input` is the input's matmul plus the biases, and `recalled * scale` is
// the state's matmul. A GRU's fourth input is the bias that its reset gate scales.
template <Cell kCell, bool kExact>
__device__ __forceinline__ UnitState advance(UnitState state, float4 input, float4 recalled,
                                             float4 scale) {
  const auto squash = [](float x) { return kExact ? tanhf(x) : ptx::approximate_tanh(x); };
  const auto gate = [](float matmul, float by, float sum) {
    if constexpr (kExact) return 1 / (1 + expf(-fmaf(matmul, by, sum)));
    using approximate::kLog2E;
    return approximate::binary_sigmoid(fmaf(matmul, kLog2E * by, kLog2E * sum));
  };
  // For gates whose error does not build up from step to step.
  const auto passing_gate = [&](float product, float by, float sum) {
    using approximate::kLog2E;
    return kExact ? gate(product, by, sum)
                  : approximate::binary_sigmoid_by_newton(fmaf(product, kLog2E * by, kLog2E * sum));
  };
  if constexpr (kCell == Cell::kLstm) {
    const float added =
        passing_gate(recalled.x, scale.x, input.x) * squash(fmaf(recalled.w, scale.w, input.w));
    const float cell = fmaf(gate(recalled.z, scale.z, input.z), state.cell, added);
    return {passing_gate(recalled.y, scale.y, input.y) * squash(cell), cell};
  } else if constexpr (kCell == Cell::kGru) {
    const float reset = gate(recalled.y, scale.y, input.y);
    const float update = gate(recalled.x, scale.x, input.x);
    const float candidate = squash(fmaf(reset, fmaf(recalled.z, scale.z, input.w), input.z));
    return {fmaf(1 - update, candidate, update * state.hidden), 0};
  } else {
    return {squash(fmaf(recalled.x, scale.x, input.x)), 0};
  }
}

// Leaves out padding, and states that are not wanted.
template <int kHidden, class Element>
__device__ __forceinline__ void store_final_state(const States<Element>& states, const Batch& batch,
                                                  int side, int row, int unit, UnitState state) {
  if (row >= batch.rows || unit >= kHidden) return;
  const int64_t index = (int64_t{side} * batch.rows + row) * kHidden + unit;
  if (states.final_hidden != nullptr) states.final_hidden[index] = narrow<Element>(state.hidden);
  if (states.final_cell != nullptr) states.final_cell[index] = narrow<Element>(state.cell);
}

// A unit's gates in a matmul made beforehand, [gates,kHidden].
template <class Config>
__device__ __forceinline__ float4 load_gates(const float* first) {
  const auto gate = [&](int index) {
    return index < kGates<Config::kCell> ? first[index_of_gate<Config>(index) * Config::kHidden]
                                         : 0;
  };
  return {gate(0), gate(1), gate(2), gate(3)};
}

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ __forceinline__ float4 operator*(float4 a, float b) {
  return {a.x * b, a.y * b, a.z * b, a.w * b};
}

// A word that another block awaits is its own flag: its place is filled with these bits beforehand.
// So a hand-over is one store and one load, with no fence. Neither a Scale nor a conversion to
// float16 makes these bits.
constexpr uint32_t kAwaited = ~0U;

template <int kCount>
__device__ __forceinline__ bool is_awaited(const uint4 (&words)[kCount]) {
  uint32_t highest = 0;
#pragma unroll
  for (const uint4& v : words) highest = max(highest, max(max(v.x, v.y), max(v.z, v.w)));
  return highest == kAwaited;
}

}  // namespace fuseline::cuda::recurrent
