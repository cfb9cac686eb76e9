// The warps of the wavefront kernel that supply each turn's input sums. They load one turn ahead,
// into registers, and stage the operand in one of two shared buffers, so one barrier a turn is
// enough.
#pragma once

#include "backends/cuda/kernels/recurrent/wavefront_job.cuh"

namespace fuseline::cuda::recurrent {

template <class Config>
class InputWarps {
 public:
  __device__ explicit InputWarps(const Job<Config>& job)
      : job_(job), batch_(job.batch), shared_(job.shared) {}

  __device__ __forceinline__ void run() const {
    if (Config::kLayers > 1 && job_.layer > 0) {
      multiply_handed_states();
    } else if constexpr (Config::kProjected) {
      relay_matmuls();
    } else {
      multiply_sequence();
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kInputs = Config::kInputs;
  static constexpr int kHidden = Config::kHidden;
  static constexpr int kParts = Config::kParts;
  // In the first layer, 16 threads take a sequence, and each takes 4 inputs of every 64.
  static constexpr int kQuads = (Config::kDepth + 63) / 64;

  // Calls `sums_of(turn, next_turn, buffer, sums)` for every turn, and hands the sums, with their
  // biases, to the state warp.
  template <class SumsOf>
  __device__ __forceinline__ void feed(SumsOf sums_of) const {
    const float4 bias = job_.arguments.biases[job_.scale_index()];
    int buffer = 0;
    for (Turn turn; turn.step < batch_.steps; turn = job_.after(turn), buffer ^= 1) {
      float4 sums[2];
      sums_of(turn, job_.after(turn), buffer, sums);
      ptx::wait_phase(job_.sums_empty(), buffer ^ 1);
      shared_.sums[0][job_.thread] = sums[0] + bias;
      shared_.sums[1][job_.thread] = sums[1] + bias;
      ptx::arrive(job_.sums_full());
    }
  }

  // Waits until the operand is staged, and multiplies it.
  template <class Weights, class Operand>
  __device__ __forceinline__ void multiply(const Weights& weights, Operand operand,
                                           float4 (&gates)[2]) const {
    ptx::sync_threads(kInputWarps, kRoleThreads);
    float sums[4][2];
    weights.multiply(operand, sums);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      gates[i] = {sums[0][i], sums[1][i], sums[2][i],
                  Config::kCell == Cell::kLstm ? sums[3][i] : 0};
    }
  }

  __device__ __forceinline__ void multiply_handed_states() const {
    const PackedWeights& packed = job_.arguments.upper_weights;
    const typename Job<Config>::SquareWeights weights(packed.fragments, job_.matrix_index(1),
                                                      shared_.input_weights.upper, job_.warp);
    const float4 weight_scale = packed.scales[job_.scale_index(1)];
    if (job_.thread < job_.tiles * kTileRows / 4) {
      const uint4* from =
          reinterpret_cast<const uint4*>(job_.handed_scales(job_.layer - 1)) + job_.thread;
      uint4 scales[1];
      do scales[0] = ptx::load_relaxed(from);
      while (is_awaited(scales));
      reinterpret_cast<uint4*>(shared_.input_scales)[job_.thread] = scales[0];
    }

    constexpr int kSize = kParts * Config::kUnits;
    constexpr int kLoads = (kSize + kRoleThreads - 1) / kRoleThreads;
    const auto has = [&](int load) {
      return kSize % kRoleThreads == 0 || load * kRoleThreads + job_.thread < kSize;
    };
    auto handed = job_.template walk_handed<uint4>(job_.layer - 1, job_.thread);
    uint4 units[kLoads] = {};
    const auto fetch = [&] {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (has(i)) units[i] = ptx::load_relaxed(handed.get() + i * kRoleThreads);
      }
    };
    if (batch_.steps > 0) fetch();
    feed([&](Turn turn, Turn next, int buffer, float4(&sums)[2]) {
      while (__any_sync(kAllLanes, is_awaited(units))) fetch();
      uint4* staged = shared_.inputs.handed[buffer][0];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (has(i)) staged[i * kRoleThreads + job_.thread] = units[i];
      }
      handed.move_to(next);
      if (next.step < batch_.steps) fetch();
      const auto operand = [&](int pair, int part, uint32_t (&words)[4]) {
        ptx::load_matrices_transposed(words, ptx::shared_address(staged + job_.lane) +
                                                 16 * (part * Config::kUnits + 32 * pair));
      };
      multiply(weights, operand, sums);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float4 by = weight_scale * shared_.input_scales[turn.tile][job_.column + i];
        sums[i] = {sums[i].x * by.x, sums[i].y * by.y, sums[i].z * by.z, sums[i].w * by.w};
      }
    });
  }

  // In TF32, since a frame's features may differ by more than float16's range.
  __device__ __forceinline__ void multiply_sequence() const {
    const typename Job<Config>::FirstWeights weights(
        job_.arguments.first_weights, job_.matrix_index(), shared_.input_weights.first, job_.warp);
    const int column = job_.thread / 16;
    const int first = job_.thread % 16 * 4;
    auto frame = job_.template walk_frames<Config::kBatchMajorInput>(
        static_cast<const Element*>(job_.arguments.input) + first, kInputs, column);
    const int64_t ahead = prefetch_distance() * kInputs;

    float4 quads[kQuads] = {};
    const auto fetch = [&](Turn turn) {
      const bool exists = turn.step < batch_.steps && job_.row_of(turn.tile, column) < batch_.rows;
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const int left = kInputs % 64 == 0 ? 4 : kInputs - 64 * i - first;
        if (!exists || left <= 0) continue;
        quads[i] = load_quad(frame.get() + 64 * i, left);
        if (turn.step + kPrefetchSteps < batch_.steps) {
          ptx::prefetch_line(frame.get() + 64 * i + ahead);
        }
      }
    };
    fetch({});
    feed([&](Turn /*turn*/, Turn next, int buffer, float4(&sums)[2]) {
      stage_sequence(quads, buffer);
      frame.move_to(next);
      fetch(next);
      const auto operand = [&](int pair, int part, uint32_t (&words)[4]) {
        ptx::load_matrices(
            words,
            ptx::shared_address(
                &shared_.inputs.first[buffer][part][job_.lane % 8][4 * pair + job_.lane / 8]));
      };
      multiply(weights, operand, sums);
    });
  }

  // In frames.
  __device__ int64_t prefetch_distance() const {
    return batch_.frame<Config::kBatchMajorInput>(
        job_.is_reversed() ? -kPrefetchSteps : kPrefetchSteps, 0);
  }

  // Four inputs, of which only `left` may exist.
  static __device__ __forceinline__ float4 load_quad(const Element* from, int left) {
    if constexpr (kIsSame<Element, float> && kInputs % 4 == 0) {
      return *reinterpret_cast<const float4*>(from);
    } else {
      const auto at = [&](int i) { return i < left ? widen(from[i]) : 0.0F; };
      return {at(0), at(1), at(2), at(3)};
    }
  }

  __device__ __forceinline__ void stage_sequence(const float4 (&quads)[kQuads], int buffer) const {
#pragma unroll
    for (int i = 0; i < kParts * kQuads; ++i) {
      const unsigned quad = 16 * (i / kParts) + job_.thread % 16;
      if (4 * quad >= Config::kDepth) continue;
      shared_.inputs.first[buffer][i % kParts][job_.thread / 16][quad] =
          tf32_part(i % kParts, quads[i / kParts]);
    }
  }

  __device__ __forceinline__ void relay_matmuls() const {
    constexpr int kOwn = kGates<Config::kCell> * kHidden;
    constexpr int kWidth = Config::kDirections * kOwn;
    auto frame = job_.template walk_frames<Config::kBatchMajorInput>(
        static_cast<const float*>(job_.arguments.input) + job_.side * kOwn + job_.unit, kWidth,
        job_.column);
    const int64_t next_row = batch_.frame<Config::kBatchMajorInput>(0, 1) * kWidth;
    // Each lane of a sequence prefetches another gate.
    const int64_t ahead =
        prefetch_distance() * kWidth + job_.lane / 4 % kGates<Config::kCell> * kHidden;
    const int rows = job_.unit < kHidden ? batch_.rows : 0;

    float4 matmuls[2] = {};
    const auto fetch = [&](Turn turn) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (turn.step >= batch_.steps || job_.row_of(turn.tile, job_.column + i) >= rows) continue;
        const float* from = frame.get() + i * next_row;
        matmuls[i] = load_gates<Config>(from);
        if (turn.step + kPrefetchSteps < batch_.steps) ptx::prefetch_line(from + ahead);
      }
    };
    fetch({});
    feed([&](Turn /*turn*/, Turn next, int /*buffer*/, float4(&sums)[2]) {
      sums[0] = matmuls[0];
      sums[1] = matmuls[1];
      frame.move_to(next);
      fetch(next);
    });
  }

  const Job<Config>& job_;
  const Batch& batch_;
  typename Job<Config>::Shared& shared_;
};

}  // namespace fuseline::cuda::recurrent
