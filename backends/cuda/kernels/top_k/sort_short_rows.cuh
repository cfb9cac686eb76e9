// Sorts rows of up to 4096 candidates by a bitonic network in shared memory.
//
// Each row is padded to 2^row_bits entries, and a block takes as many rows as give each thread 8.
// A thread runs three stages of the network in registers between two barriers.
#pragma once

#include "backends/cuda/kernels/top_k/candidates.cuh"

namespace fuseline::cuda {

constexpr int kThreadBits = 3;
constexpr int kThreadEntries = 1 << kThreadBits;

// A key and a place in the row, compared in that order.
template <int kBits>
struct Entry {
  using Word = Unsigned<(kBits <= 16 ? 4 : 8)>;
  Word word;

  static __device__ Entry of(Key key, unsigned place) { return {Word{key} << 16 | place}; }
  __device__ unsigned place() const { return word & 0xFFFF; }
  __device__ bool operator<(const Entry& other) const { return word < other.word; }
};

template <>
struct Entry<64> {
  uint64_t key;
  uint64_t at;

  static __device__ Entry of(Key key, unsigned place) { return {key, place}; }
  __device__ unsigned place() const { return at; }
  __device__ bool operator<(const Entry& other) const {
    return key < other.key || (key == other.key && at < other.at);
  }
};

using RowEntry = Entry<kKeyBits>;

// With a gap after each thread's worth, against bank conflicts.
__device__ __forceinline__ RowEntry& entry_at(unsigned index) {
  extern __shared__ __align__(16) char memory[];
  return reinterpret_cast<RowEntry*>(memory)[index + index / kThreadEntries];
}

// The stages that pair the entries whose indices differ in one of the three bits below `top`. An
// index with a bit of `falling` lies in a run that is sorted the other way.
__device__ __forceinline__ void run_stages(int top, unsigned falling) {
  const int low = max(top - kThreadBits, 0);
  const unsigned first =
      (threadIdx.x >> low << (low + kThreadBits)) | (threadIdx.x & ((1U << low) - 1));
  RowEntry entries[kThreadEntries];
#pragma unroll
  for (int i = 0; i < kThreadEntries; ++i) entries[i] = entry_at(first | i << low);
#pragma unroll
  for (int bit = kThreadBits - 1; bit >= 0; --bit) {
    if (bit >= top) continue;
#pragma unroll
    for (int i = 0; i < kThreadEntries; ++i) {
      if (i >> bit & 1) continue;
      const RowEntry a = entries[i];
      const RowEntry b = entries[i | 1 << bit];
      const bool swaps = (b < a) != (((first | i << low) & falling) != 0);
      entries[i] = swaps ? b : a;
      entries[i | 1 << bit] = swaps ? a : b;
    }
  }
#pragma unroll
  for (int i = 0; i < kThreadEntries; ++i) entry_at(first | i << low) = entries[i];
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(512, kKeyBits > 32 ? 1 : 2)
    sort_short_rows(Candidates from, Candidates to, RowSizes sizes, int row_bits) {
  const int64_t first_row = int64_t{blockIdx.x} * (blockDim.x * kThreadEntries >> row_bits);
  const unsigned place_mask = (1U << row_bits) - 1;
  take_turn();
#pragma unroll
  for (int i = 0; i < kThreadEntries; ++i) {
    const unsigned index = threadIdx.x + i * blockDim.x;
    const unsigned place = index & place_mask;
    const int64_t row = min(first_row + (index >> row_bits), sizes.rows - 1);
    const Bits value = from.values[row * sizes.length + min(int64_t{place}, sizes.length - 1)];
    entry_at(index) = RowEntry::of(place < sizes.length ? key_of(value) : kLastKey, place);
  }
  __syncthreads();
#pragma unroll 1
  for (int run_bits = 1; run_bits <= row_bits; ++run_bits) {
#pragma unroll 1
    for (int top = run_bits; top > 0; top -= kThreadBits) {
      run_stages(top, 1U << run_bits & place_mask);
    }
  }
#pragma unroll 4
  for (int i = 0; i < kThreadEntries; ++i) {
    const unsigned index = threadIdx.x + i * blockDim.x;
    const int64_t row = first_row + (index >> row_bits);
    const unsigned rank = index & place_mask;
    if (row < sizes.rows && rank < sizes.kept) {
      keep(from, to, sizes, row, entry_at(index).place(), rank);
    }
  }
}

}  // namespace fuseline::cuda
