// What the recurrent kernels share: the scaling that lets float16 stand in for wider operands, the
// sequences of a call, and their states.
#pragma once

#include "backends/cuda/kernels/alarm.cuh"
#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/ptx.cuh"

namespace fuseline::cuda::recurrent {

enum class Cell { kRnn, kGru, kLstm };

template <Cell kCell>
constexpr int kGates = kCell == Cell::kLstm  ? 4
                       : kCell == Cell::kGru ? 3
                                             : 1;

// Where a gate lies among the blocks of a layer's own weights and biases, and so of their matmuls.
template <class Config>
__device__ constexpr int index_of_gate(int gate) {
  return Config::kGatePositions >> 2 * gate & 3;
}

constexpr unsigned kAllLanes = ~0U;

// One layer's states in global memory, each [directions,batch,hidden] or null.
template <class Element>
struct States {
  const Element* initial_hidden;
  const Element* initial_cell;
  Element* final_hidden;
  Element* final_cell;
};

// The sequences of one call.
struct Batch {
  const int* lengths;  // Null if all have every step.
  int steps;
  int rows;
  Alarm alarm;

  // Rows past the batch, which pad a tile, have no steps.
  __device__ int length(int row) const {
    if (row >= rows) return 0;
    if (lengths == nullptr) return steps;
    const int length = lengths[row];
    if (length < 0 || length > steps) alarm.raise();
    return max(min(length, steps), 0);
  }
  // Whether the row starts from its initial state, and not from zeros.
  __device__ bool has_state(int row) const {
    return lengths != nullptr ? length(row) > 0 : row < rows;
  }
  template <bool kBatchMajor>
  __device__ int64_t frame(int time, int row) const {
    return kBatchMajor ? int64_t{row} * steps + time : int64_t{time} * rows + row;
  }
};

// A power of two that brings magnitudes up to `peak` to the top of float16's range, and its
// inverse.
struct Scale {
  float up;
  float down;

  __device__ explicit Scale(float peak) {
    const uint32_t exponent = min(max(__float_as_uint(peak) >> 23, 15U), 254U);
    up = __uint_as_float((268 - exponent) << 23);
    down = __uint_as_float((exponent - 14) << 23);
  }
};

// The largest `value` among each aligned run of `kLanes` lanes.
template <int kLanes>
__device__ __forceinline__ float max_over_lanes(float value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, mask));
  }
  return value;
}

// What decides the scale of one sequence's hidden state.
template <Cell kCell>
struct Row {
  float peak;  // Of the initial hidden state.
  int length;

  // After a step, a GRU's state is within the larger of 1 and its start, and the others within 1.
  __device__ Scale running_scale() const { return Scale(kCell == Cell::kGru ? fmaxf(peak, 1) : 1); }
  // The scale of the state that `step` starts from.
  __device__ Scale scale_before(int step, const Batch& batch, bool is_reversed) const {
    const int first_live_step = is_reversed ? batch.steps - length : 0;
    return step <= first_live_step ? Scale(peak) : running_scale();
  }
};

// One sequence's initial state, which reads as zero where there is none.
template <class Element>
class InitialState {
 public:
  __device__ InitialState(const Element* states, const Batch& batch, int side, int row, int hidden)
      : start_(states + (int64_t{side} * batch.rows + row) * hidden),
        units_(states != nullptr && batch.has_state(row) ? hidden : 0) {}

  __device__ Compute<Element> operator[](int unit) const {
    return unit < units_ ? widen(start_[unit]) : 0;
  }

  // The largest magnitude, found by each run of `kLanes` threads. The whole warp calls it.
  template <int kLanes = 32>
  __device__ float peak() const {
    float peak = 0;
#pragma unroll 8
    for (int unit = threadIdx.x % kLanes; unit < units_; unit += kLanes) {
      peak = fmaxf(peak, fabsf(static_cast<float>(widen(start_[unit]))));
    }
    return max_over_lanes<kLanes>(peak);
  }

 private:
  const Element* start_;
  int units_;
};

}  // namespace fuseline::cuda::recurrent
