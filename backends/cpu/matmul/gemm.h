// A batch of matrix products, as a step that reads two operands and writes one result.
#pragma once

#include <array>
#include <string>

#include "backends/cpu/lowering.h"
#include "ops/strided_contract.h"

namespace fuseline::cpu {

// result = factor * lhs x rhs, for each matrix of a batch.
struct Gemm {
  std::array<MatrixLayout, 3> layouts;
  Extents batch_extents;
  std::array<Extents, 3> batch_strides;
  float factor;
  std::array<int, 2> operands;  // Positions among those of the step.
  std::array<std::int64_t, 3> offsets;

  [[nodiscard]] std::int64_t batch() const { return element_count(batch_extents); }
  // Where the three matrices of one matmul start, in elements.
  [[nodiscard]] std::array<std::int64_t, 3> offsets_of(std::int64_t index) const;
  // In the units of `threads_for`.
  [[nodiscard]] double work() const;
  [[nodiscard]] std::string describe(int threads) const;
};

// Where one of `parts` nearly equal parts of a side starts and ends. Each starts on a whole vector.
std::pair<std::int64_t, std::int64_t> part_of(std::int64_t extent, std::int64_t parts,
                                              std::int64_t part);

// In float32.
Step gemm_step(Gemm gemm, int threads);

}  // namespace fuseline::cpu
