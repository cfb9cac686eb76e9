// A contraction of any layout and type, straight from its definition: for integers, and for
// products too small to gain from a library. `lanes` neighbouring threads share each sum.
//
// Left open: Operand, Result, kAxisCapacity, finish_sum.
#pragma once

namespace fuseline::cuda {

template <class Sum>
__device__ __forceinline__ Compute<Result> scaled_sum(Sum sum, double factor) {
  if constexpr (kIsFloating<Sum>) sum *= static_cast<Sum>(factor);
  return cast<Compute<Result>>(sum);
}

extern "C" __global__ void direct_matmul(const Operand* lhs, const Operand* rhs, const Result* bias,
                                         Result* result, int64_t count, int64_t depth,
                                         int64_t columns, int lanes, double factor,
                                         const __grid_constant__ PairedAxes<kAxisCapacity> kept,
                                         const __grid_constant__ PairedAxes<kAxisCapacity> summed) {
  using Sum = decltype(SumOf<Operand>{} + SumOf<Result>{});
  const int64_t index = thread_in_grid() >> (__ffs(lanes) - 1);
  const int lane = threadIdx.x & (lanes - 1);
  const OffsetPair start = kept.at(index);
  const auto term = [&](int64_t left, int64_t right) {
    return static_cast<Sum>(widen(lhs[start.first + left])) *
           static_cast<Sum>(widen(rhs[start.second + right]));
  };
  take_turn();

  Sum sum = 0;
  if (index < count && summed.count == 1) {
    const OffsetPair stride = summed.axes[0].stride;
    sum = sum_terms<Sum, 8>(lane, lanes, depth,
                            [&](int64_t k) { return term(k * stride.first, k * stride.second); });
  } else if (index < count) {
    sum = sum_terms<Sum, 1>(lane, lanes, depth, [&](int64_t k) {
      const OffsetPair offset = summed.at(k);
      return term(offset.first, offset.second);
    });
  }
  sum = sum_over_lanes(sum, lanes);
  if (index < count && lane == 0) {
    result[index] = narrow<Result>(finish_sum(scaled_sum(sum, factor), bias, index % columns));
  }
}

}  // namespace fuseline::cuda
