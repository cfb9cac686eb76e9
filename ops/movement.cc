#include "ops/movement.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"
#include "graph/host_tensor.h"
#include "graph/interpret.h"

namespace fuseline {
namespace {

// Fills the result from the operand, read under `strides` from `start`.
void read_strided(const Evaluation& evaluation, const Extents& strides, std::int64_t start = 0) {
  const Tensor& result = evaluation.results[0];
  std::int64_t next = 0;
  for (const std::int64_t offset : strided_offsets(result.shape(), strides, start)) {
    copy_element(evaluation.operands[0], offset, result, next++);
  }
}

void require_slice_within(std::int64_t start, std::int64_t size, std::int64_t step,
                          std::int64_t extent) {
  const std::int64_t last = ((Dim(size) - 1) * step + start).constant();
  if (size < 0 || (size > 0 && (std::min(start, last) < 0 || std::max(start, last) >= extent))) {
    invalid("elements ", start, " to ", last, " do not lie in an axis of size ", extent);
  }
}

}  // namespace

Types Reshape::infer(const Types& operands) const {
  require_operand_count(operands, 1);
  const Dim excess = element_count(shape) - element_count(operands[0].shape);
  if (excess.is_constant() && excess != 0) {
    invalid("cannot reshape ", to_string(operands[0].shape), " to ", to_string(shape));
  }
  return {{operands[0].element, shape}};
}

void Reshape::evaluate(const Evaluation& evaluation) {
  const Tensor view = reshaped(evaluation.operands[0], evaluation.results[0].shape());
  copy_tensors({&view, 1}, evaluation.results);
}

std::string Transpose::attributes() const { return absl::StrJoin(permutation, ","); }

Types Transpose::infer(const Types& operands) const {
  require_operand_count(operands, 1);
  if (!std::ranges::is_permutation(permutation, identity_permutation(operands[0].rank()))) {
    invalid("[", attributes(), "] does not permute the axes of ", operands[0].to_string());
  }
  return {{operands[0].element, permuted(operands[0].shape, permutation)}};
}

void Transpose::evaluate(const Evaluation& evaluation) const {
  read_strided(evaluation, permuted(dense_strides(evaluation.operands[0].shape()), permutation));
}

std::string Slice::attributes() const {
  return absl::StrCat("axis=", axis, " start=", start.to_string(), " size=", size.to_string(),
                      step == 1 ? "" : absl::StrCat(" step=", step));
}

Types Slice::infer(const Types& operands) const {
  require_operand_count(operands, 1);
  Type result = operands[0];
  require_axis(axis, result.rank());
  if (is_static({start, size, result.shape[axis]})) {
    require_slice_within(start.constant(), size.constant(), step, result.shape[axis].constant());
  }
  result.shape[axis] = size;
  return {result};
}

void Slice::evaluate(const Evaluation& evaluation) const {
  const Extents& extents = evaluation.operands[0].shape();
  const std::int64_t first = start.evaluate(evaluation.sizes);
  require_slice_within(first, size.evaluate(evaluation.sizes), step, extents[axis]);
  Extents strides = dense_strides(extents);
  const std::int64_t offset = first * strides[axis];
  strides[axis] *= step;
  read_strided(evaluation, strides, offset);
}

Types Broadcast::infer(const Types& operands) const {
  require_operand_count(operands, 1);
  const Type& operand = operands[0];
  require_equal(operand.rank(), std::ssize(shape), "ranks");
  for (int axis = 0; axis < operand.rank(); ++axis) {
    if (operand.shape[axis] != 1) {
      require_equal(operand.shape[axis], shape[axis], "sizes to broadcast");
    }
  }
  return {{operand.element, shape}};
}

void Broadcast::evaluate(const Evaluation& evaluation) {
  read_strided(evaluation, broadcast_strides(evaluation.operands[0].shape()));
}

Types Concat::infer(const Types& operands) const {
  if (operands.empty()) invalid("expected at least one input");
  Type result = operands[0];
  require_axis(axis, result.rank());
  result.shape[axis] = 0;
  for (const Type& operand : operands) {
    require_same_element(operand, result);
    require_equal(operand.rank(), result.rank(), "ranks");
    for (int other = 0; other < result.rank(); ++other) {
      if (other != axis) {
        require_equal(result.shape[other], operand.shape[other], "sizes beside the joined axis");
      }
    }
    result.shape[axis] = result.shape[axis] + operand.shape[axis];
  }
  return {result};
}

void Concat::evaluate(const Evaluation& evaluation) const {
  const Tensor& result = evaluation.results[0];
  const Extents strides = dense_strides(result.shape());
  std::int64_t start = 0;
  for (const Tensor& operand : evaluation.operands) {
    std::int64_t next = 0;
    for (const std::int64_t offset : strided_offsets(operand.shape(), strides, start)) {
      copy_element(operand, next++, result, offset);
    }
    start += operand.shape()[axis] * strides[axis];
  }
}

bool keeps_order(const Shape& shape, std::vector<int> permutation) {
  std::erase_if(permutation, [&](int axis) { return shape[axis] == 1; });
  return std::ranges::is_sorted(permutation);
}

std::vector<int> identity_permutation(int rank) {
  std::vector<int> permutation(rank);
  std::iota(permutation.begin(), permutation.end(), 0);
  return permutation;
}

std::vector<int> inverse_permutation(const std::vector<int>& permutation) {
  std::vector<int> inverse(permutation.size());
  for (int i = 0; i < std::ssize(permutation); ++i) inverse[permutation[i]] = i;
  return inverse;
}

}  // namespace fuseline
