#include "ops/fused/planes.h"

#include <algorithm>
#include <cstring>

#include "graph/host_tensor.h"
#include "ops/builder.h"
#include "ops/movement.h"

namespace fuseline {
namespace {

// Where each element of `rows` lies in `planes`.
std::vector<std::int64_t> offsets_in_planes(const Tensor& rows, const Tensor& planes) {
  Extents strides = dense_strides(planes.shape());
  std::ranges::rotate(strides, strides.begin() + 1);
  return strided_offsets(rows.shape(), strides);
}

// The permutation that moves the last axis to the front.
std::vector<int> channels_first(int rank) {
  std::vector<int> permutation = identity_permutation(rank);
  std::ranges::rotate(permutation, permutation.end() - 1);
  return permutation;
}

}  // namespace

Shape planes_shape(const Shape& shape) {
  if (shape.size() < 3) invalid("planes need three axes or more, got ", to_string(shape));
  Shape planes = shape;
  std::ranges::rotate(planes, planes.end() - 1);
  for (Dim& side : std::span(planes).last(2)) side = round_up(side, kPlanePadding);
  return planes;
}

Types ToPlanes::infer(const Types& operands) const {
  require_operand_count(operands, 1);
  Shape shape = planes_shape(operands[0].shape);
  shape[0] = shape[0] - dropped;
  return {{operands[0].element, shape}};
}

void ToPlanes::evaluate(const Evaluation& evaluation) {
  const Tensor& rows = evaluation.operands[0];
  const Tensor& planes = evaluation.results[0];
  std::memset(planes.data(), 0, planes.size_bytes());
  std::int64_t next = 0;
  for (const std::int64_t offset : offsets_in_planes(rows, planes)) {
    if (offset < planes.size()) copy_element(rows, next, planes, offset);
    ++next;
  }
}

Values ToPlanes::expand(Builder& builder, const Values& operands) const {
  const Shape padded = planes_shape(operands[0]->shape());
  Value* planes = builder.transpose(operands[0], channels_first(operands[0]->rank()));
  planes = builder.slice(planes, 0, 0, padded[0] - dropped);
  for (const int axis : {planes->rank() - 2, planes->rank() - 1}) {
    Shape padding = planes->shape();
    padding[axis] = padded[axis] - padding[axis];
    if (padding[axis] == 0) continue;
    planes = builder.concat(
        {planes, builder.broadcast(builder.scalar(planes->element(), 0), padding)}, axis);
  }
  return {planes};
}

Types FromPlanes::infer(const Types& operands) const {
  require_operand_count(operands, 1);
  if (operands[0].shape != planes_shape(shape)) {
    invalid(operands[0].to_string(), " is not the planes of ", to_string(shape));
  }
  return {{operands[0].element, shape}};
}

void FromPlanes::evaluate(const Evaluation& evaluation) {
  const Tensor& planes = evaluation.operands[0];
  const Tensor& rows = evaluation.results[0];
  std::int64_t next = 0;
  for (const std::int64_t offset : offsets_in_planes(rows, planes)) {
    copy_element(planes, offset, rows, next++);
  }
}

Values FromPlanes::expand(Builder& builder, const Values& operands) const {
  Value* planes = operands[0];
  for (const int axis : {planes->rank() - 2, planes->rank() - 1}) {
    const Dim& size = shape[axis - 1];
    if (planes->shape()[axis] != size) planes = builder.emit(Slice{axis, 0, size}, {planes});
  }
  return {builder.transpose(planes, inverse_permutation(channels_first(planes->rank())))};
}

}  // namespace fuseline
