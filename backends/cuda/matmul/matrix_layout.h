// Seeing a contraction's tensors as batches of matrices, whatever the sizes.
#pragma once

#include <optional>
#include <string>

namespace fuseline::cuda {

// The letters of a contraction's axes, without those of size 1.
struct Subscripts {
  std::string lhs;
  std::string rhs;
  std::string result;

  bool operator==(const Subscripts&) const = default;
};

// result[batch, rows, columns] = lhs[batch, rows, depth] x rhs[batch, depth, columns]. Each group
// is a run of neighbouring letters in every tensor that has it. One operand may lack the batch.
struct MatrixLayout {
  std::string batch;
  std::string rows;
  std::string columns;
  std::string depth;
  bool swapped = false;  // Whether `lhs` here is the contraction's right operand.
};

// Empty if some tensor would have to be transposed first.
std::optional<MatrixLayout> find_matrix_layout(const Subscripts& subscripts);

// Subscripts that have a layout, and that reorder as few of the tensors as can be.
Subscripts nearest_with_layout(const Subscripts& subscripts);

// Whether a tensor with these letters holds its `rows` x `columns` matrices column by column.
bool is_transposed(const std::string& letters, const std::string& rows, const std::string& columns);

}  // namespace fuseline::cuda
