// A convolution over tensors whose channels are last, as the product of each pixel's patch with
// each filter, followed by its epilogue.
//
// Tiles.     A block takes kRows pixels and kColumns filters. Several blocks share a processor, so
//            one's epilogue overlaps another's products. With kSplits, the blocks of a cluster each
//            take a part of one tile's depth, and then finish a part of its rows.
// Warps.     All copy and all multiply; see tile_sums.cuh and patches.cuh.
// Barriers.  After those of the products, one as the sums pass through shared memory, so that a
//            thread has neighbouring channels.
//
// Left open: kChannels, kFilters, kIsPadded, kCachesWeights, kSplits, and what
// tile_sums.cuh and epilogue.cuh leave open.
#pragma once

#include "backends/cuda/kernels/cluster.cuh"
#include "backends/cuda/kernels/window/patches.cuh"

namespace fuseline::cuda {

// In floats. The padding keeps both the stores and the loads of the sums free of bank conflicts.
constexpr int kSumsPitch = kColumns + 8;
// Other blocks of a cluster send sums while this one's stages may still be in use.
constexpr int kSumsStart = kSplits ? (kStages < kSteps ? kStages : kSteps) * kStageBytes : 0;

// Of each 8 columns, the last 4 lie in the second half of the row.
__device__ __forceinline__ int place_of_sum(int row, int column) {
  return row * kSumsPitch + column / 4 % 2 * (kColumns / 2 + 4) + column / 8 * 4 + column % 4;
}

// Runs the epilogue on `rows` rows of the tile. A thread has the same channels in each of its rows.
class RowFinisher {
 public:
  __device__ __forceinline__ RowFinisher(const Tensors& tensors, int64_t first_pixel, int rows,
                                         int first_filter)
      : tensors_(tensors),
        column_(threadIdx.x % kRowThreads * kWidth),
        channel_(first_filter + column_),
        start_(first_pixel * kFilters + channel_),
        rows_(threadIdx.x < kPassRows * kRowThreads && channel_ < kFilters ? rows : 0) {}

  // Has L2 fetch what the epilogue reads of each element.
  __device__ __forceinline__ void prefetch() const {
    if (column_ % (64 / sizeof(Element)) != 0) return;
#pragma unroll 1
    for (int row = first_row(); row < rows_; row += kPassRows) {
      ElementOperands::prefetch(tensors_, offset(row));
    }
  }

  __device__ __forceinline__ void load_first_operands() {
    if (rows_ > 0) channels_.load(tensors_, channel_);
    load_elements(first_row());
  }

  // The sums come in `parts` blocks of rows, which are added in order.
  __device__ __forceinline__ void finish(const float* sums, int parts) {
#pragma unroll 1
    for (int first = first_row(); first < rows_; first += kBatch * kPassRows) {
      if (first != first_row()) load_elements(first);
#pragma unroll
      for (int pass = 0; pass < kBatch; ++pass) {
        const int row = first + pass * kPassRows;
        if (row >= rows_) break;
        float totals[kWidth];
        read_sums(sums, row, [&](int i, float sum) { totals[i] = sum; });
#pragma unroll 4
        for (int part = 1; part < parts; ++part) {
          read_sums(sums, row + part * (kRows / parts),
                    [&](int i, float sum) { totals[i] += sum; });
        }
        finish_run(tensors_, offset(row), totals, channels_, elements_[pass]);
      }
    }
  }

 private:
  static constexpr int kRowThreads = kColumns / kWidth;
  static constexpr int kPassRows = kThreads / kRowThreads;
  static constexpr int kPasses = (kRows + kPassRows - 1) / kPassRows;
  // The loads of so many passes are in flight together.
  static constexpr int kMostBatch = sizeof(ElementOperands) > 32   ? 1
                                    : sizeof(ElementOperands) > 16 ? 2
                                                                   : 4;
  static constexpr int kBatch = kPasses < kMostBatch ? kPasses : kMostBatch;

  static __device__ __forceinline__ int first_row() { return threadIdx.x / kRowThreads; }
  __device__ __forceinline__ int64_t offset(int row) const {
    return start_ + int64_t{row} * kFilters;
  }

  __device__ __forceinline__ void load_elements(int first) {
#pragma unroll
    for (int pass = 0; pass < kBatch; ++pass) {
      const int row = first + pass * kPassRows;
      if (row < rows_) elements_[pass].load(tensors_, offset(row));
    }
  }

  template <class Take>
  __device__ __forceinline__ void read_sums(const float* sums, int row, Take take) const {
    constexpr int kCount = kWidth < 4 ? kWidth : 4;
#pragma unroll
    for (int first = 0; first < kWidth; first += kCount) {
      const auto pack = load_pack<kCount>(sums + place_of_sum(row, column_ + first));
#pragma unroll
      for (int i = 0; i < kCount; ++i) take(first + i, pack[i]);
    }
  }

  const Tensors& tensors_;
  int column_;
  int channel_;
  int64_t start_;
  int rows_;
  ChannelOperands channels_;
  ElementOperands elements_[kBatch];
};

// A small tile has the registers to load its epilogue's operands first, and is bound by latency.
constexpr bool kLoadsOperandsFirst = kRows == 64;

extern "C" __global__ void __launch_bounds__(kThreads, kRelief > 2 ? 1 : 2)
    implicit_matmul(const Element* input, const Element* weights,
                    const __grid_constant__ Tensors tensors, int64_t pixels, Spatial input_size,
                    SpatialDivisors result_size, int cluster_size, int goes_backward) {
  extern __shared__ __align__(1024) char memory[];
  constexpr unsigned kTileColumns = (kFilters + kColumns - 1) / kColumns;
  const int split_bits = kSplits ? __ffs(cluster_size) - 1 : 0;
  const int parts = 1 << split_bits;
  const int part = blockIdx.x & (parts - 1);
  const unsigned tile = (goes_backward ? gridDim.x - 1 - blockIdx.x : blockIdx.x) >> split_bits;
  const int64_t first_pixel = int64_t{tile / kTileColumns} * kRows;
  const int first_filter = tile % kTileColumns * kColumns;
  const int rows = min(pixels - first_pixel, int64_t{kRows});
  const int first_step = part * kSteps >> split_bits;
  const int steps = ((part + 1) * kSteps >> split_bits) - first_step;
  const int own_rows = kRows >> split_bits;

  const PatchCopier copier(input, weights, input_size, result_size, first_pixel, rows,
                           first_filter);
  RowFinisher finisher(tensors, first_pixel + part * own_rows,
                       min(rows - part * own_rows, own_rows), first_filter);
  if constexpr (kSplits) ptx::signal_cluster();
  if (blockIdx.x >> split_bits < kTileColumns) copier.prefetch_weights(first_step, steps);
  take_turn();

  TileSums sums;
  const ptx::SharedAddress stages = ptx::shared_address(memory);
  multiply_steps(sums, copier, stages, first_step, steps, [&] {
    kLoadsOperandsFirst ? finisher.load_first_operands() : finisher.prefetch();
  });

  auto* staged = reinterpret_cast<float*>(memory + kSumsStart);
  if constexpr (kSplits) ptx::wait_for_cluster();  // All of its blocks have started.
  sums.give([&](int row, int column, float first, float second) {
    if constexpr (kSplits) {
      const int place = place_of_sum(part * own_rows + (row & (own_rows - 1)), column);
      const unsigned owner = static_cast<unsigned>(row << split_bits) / kRows;
      ptx::store_in_cluster(ptx::in_block(stages + kSumsStart, owner) + place * sizeof(float),
                            first, second);
    } else {
      *reinterpret_cast<float2*>(staged + place_of_sum(row, column)) = {first, second};
    }
  });
  if constexpr (!kLoadsOperandsFirst) finisher.load_first_operands();
  if constexpr (kSplits) {
    ptx::sync_cluster();
  } else {
    __syncthreads();
  }
  finisher.finish(staged, parts);
}

}  // namespace fuseline::cuda
