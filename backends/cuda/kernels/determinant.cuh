// Determinants by Gaussian elimination with partial pivoting.
//
// Threads.   kTeam threads share a matrix, which lies in shared memory if kIsShared and else in
//            scratch. Each of them finds every pivot for itself.
// Barriers.  Three a step: after the search, the exchange of rows, and the elimination.
//
// Left open: Element, kSide, kPitch, kTeam, kThreads, kIsShared.
#pragma once

namespace fuseline::cuda {

constexpr int kTeamColumns = kTeam < kWarpThreads ? kTeam : kWarpThreads;

extern "C" __global__ void __launch_bounds__(kThreads)
    determinant(const Element* matrices, Element* result, Element* scratch, int64_t count) {
  extern __shared__ __align__(8) char memory[];
  const int64_t index = thread_in_grid() / kTeam;
  const int member = threadIdx.x % kTeam;
  Element* const matrix =
      kIsShared ? reinterpret_cast<Element*>(memory) + threadIdx.x / kTeam * kSide * kPitch
                : scratch + index * kSide * kPitch;
  const auto at = [&](int row, int column) -> Element& { return matrix[row * kPitch + column]; };
  const Element* const source = matrices + min(index, count - 1) * kSide * kSide;
  take_turn();
  for (int i = member; i < kSide * kSide; i += kTeam) at(i / kSide, i % kSide) = source[i];
  __syncthreads();

  Element product = 1;
#pragma unroll 1
  for (int step = 0; step < kSide; ++step) {
    int chosen = step;
    Element pivot = at(step, step);
    for (int row = step + 1; row < kSide; ++row) {
      if (const Element value = at(row, step); fabs(value) > fabs(pivot)) {
        chosen = row;
        pivot = value;
      }
    }
    product *= chosen == step ? pivot : -pivot;
    __syncthreads();
    for (int column = step + member; chosen != step && column < kSide; column += kTeam) {
      const Element displaced = at(step, column);
      at(step, column) = at(chosen, column);
      at(chosen, column) = displaced;
    }
    __syncthreads();
    for (int row = step + 1 + member / kTeamColumns; row < kSide; row += kTeam / kTeamColumns) {
      const Element factor = at(row, step) / (pivot == 0 ? 1 : pivot);
      for (int column = step + 1 + member % kTeamColumns; column < kSide; column += kTeamColumns) {
        at(row, column) -= factor * at(step, column);
      }
    }
    __syncthreads();
  }
  if (member == 0 && index < count) result[index] = product;
}

}  // namespace fuseline::cuda
