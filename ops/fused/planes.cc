#include "ops/fused/planes.h"

#include <algorithm>
#include <cstring>

#include "graph/host_tensor.h"

namespace fuseline {
namespace {

// Where each element of `rows` lies in `planes`.
std::vector<std::int64_t> offsets_in_planes(const Tensor& rows, const Tensor& planes) {
  Extents strides = dense_strides(planes.shape());
  std::ranges::rotate(strides, strides.begin() + 1);
  return strided_offsets(rows.shape(), strides);
}

}  // namespace

Shape planes_shape(const Shape& shape) {
  if (shape.size() < 3) invalid("planes need three axes or more, got ", to_string(shape));
  Shape planes = shape;
  std::ranges::rotate(planes, planes.end() - 1);
  for (Dim& side : std::span(planes).last(2)) side = round_up(side, kPlanePadding);
  return planes;
}

Types ToPlanes::infer(const Types& operands) {
  require_operand_count(operands, 1);
  return {{operands[0].element, planes_shape(operands[0].shape)}};
}

void ToPlanes::evaluate(const Evaluation& evaluation) {
  const Tensor& rows = evaluation.operands[0];
  const Tensor& planes = evaluation.results[0];
  std::memset(planes.data(), 0, planes.size_bytes());
  std::int64_t next = 0;
  for (const std::int64_t offset : offsets_in_planes(rows, planes)) {
    copy_element(rows, next++, planes, offset);
  }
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

}  // namespace fuseline
