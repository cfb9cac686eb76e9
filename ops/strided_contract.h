// A Contract whose tensors lie under any strides, and how a library of matrices can take it.
// Tensor 0 is the left operand, 1 the right one, and 2 the result.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "ops/builder.h"
#include "ops/contract.h"

namespace fuseline {

struct ContractAxis {
  Dim extent = 1;
  std::array<Dim, 3> strides;  // In elements, and 0 in a tensor that lacks the axis.
};

struct MatrixLayout {
  std::int64_t rows;
  std::int64_t columns;
  bool is_transposed;
  std::int64_t stride;  // Between rows, or between columns if it is transposed.
};

// result[rows, columns] = lhs[rows, depth] x rhs[depth, columns], at each point of the batch. Each
// matrix is contiguous along its rows or along its columns.
struct BatchedMatmul {
  // Also holds the free axes that do not join the rows or the columns. None has size 1.
  std::vector<ContractAxis> batch;
  ContractAxis rows;
  ContractAxis columns;
  ContractAxis depth;
  // False unless the matrices that such axes leave are proven large enough to beat a copy.
  bool is_efficient = true;

  // For known sizes.
  [[nodiscard]] MatrixLayout layout(int tensor) const;
};

struct StridedContract {
  Contract op;
  std::map<char, ContractAxis> axes;
  std::array<Dim, 3> offsets;  // In elements.

  // With dense tensors.
  StridedContract(Contract contract, const Values& operands);

  void lay_out(int tensor, const Shape& strides);
  [[nodiscard]] Shape shape(const std::string& letters) const;
  // Axes that are 1 in this call no longer stand in the way of a matmul.
  [[nodiscard]] StridedContract at(const Sizes& sizes) const;
  // The one with the largest matrices. Empty if some tensor must be copied first.
  [[nodiscard]] std::optional<BatchedMatmul> as_matmul() const;
};

// Emits `op` between as few transposes as make it an efficient matmul with at most so many batch
// axes.
Value* emit_as_matmul(Builder& builder, const Contract& op, const Values& operands,
                      std::size_t most_batch_axes);

}  // namespace fuseline
