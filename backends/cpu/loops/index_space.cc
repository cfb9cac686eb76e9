#include "backends/cpu/loops/index_space.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "graph/host_tensor.h"
#include "ops/movement.h"

namespace fuseline::cpu {
namespace {

// The coordinates in `shape` of the element at `flat`, or, negated, of the one at -`flat`.
Extents coordinates_of(std::int64_t flat, const Extents& shape) {
  Extents coordinates(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 1;) {
    coordinates[axis] = flat % shape[axis];
    flat /= shape[axis];
  }
  if (!shape.empty()) coordinates[0] = flat;
  return coordinates;
}

// Where the operand is read for each element of the result.
Access read_pattern(const Node& node, const Extents& operand, const Sizes& sizes) {
  if (const auto* transpose = node.as<Transpose>()) {
    return {0, permuted(dense_strides(operand), transpose->permutation)};
  }
  if (const auto* slice = node.as<Slice>()) {
    Access access = {0, dense_strides(operand)};
    access.offset = slice->start.evaluate(sizes) * access.strides[slice->axis];
    if (slice->size.evaluate(sizes) > 1) access.strides[slice->axis] *= slice->step;
    return access;
  }
  return {0, broadcast_strides(operand)};
}

// Drops the axes of size 1, and joins neighbours that the pattern reads as one.
void join_axes(Extents& shape, Extents& strides) {
  std::size_t kept = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    const bool joins = kept > 0 && strides[kept - 1] == strides[axis] * shape[axis];
    if (!joins) ++kept;
    shape[kept - 1] = joins ? shape[kept - 1] * shape[axis] : shape[axis];
    strides[kept - 1] = strides[axis];
  }
  shape.resize(kept);
  strides.resize(kept);
}

std::int64_t dot_product(const Extents& a, const Extents& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), std::int64_t{0});
}

}  // namespace

void AxisSplit::apply(Extents& extents) const {
  extents[axis] /= inner;
  extents.insert(extents.begin() + static_cast<std::ptrdiff_t>(axis) + 1, inner);
}

void AxisSplit::apply(Access& access) const {
  const std::int64_t outer = access.strides[axis] * inner;
  access.strides.insert(access.strides.begin() + static_cast<std::ptrdiff_t>(axis), outer);
}

std::variant<Access, AxisSplit, NotAffine> operand_access(const Node& node, int operand,
                                                          const Access& access,
                                                          const Extents& extents,
                                                          const Sizes& sizes) {
  if (node.as<Reshape>() != nullptr) return access;
  Extents shape = evaluate(node.result()->shape(), sizes);
  Access pattern = read_pattern(node, evaluate(node.operand(operand)->shape(), sizes), sizes);
  join_axes(shape, pattern.strides);

  // The access is affine in the result's coordinates as long as none of them carries into the next.
  const Extents origin = coordinates_of(access.offset, shape);
  std::vector<Extents> steps;
  for (const std::int64_t stride : access.strides) steps.push_back(coordinates_of(stride, shape));
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    std::int64_t lowest = origin[axis];
    std::int64_t highest = origin[axis];
    for (std::size_t loop = 0; loop < extents.size(); ++loop) {
      const std::int64_t step = steps[loop][axis];
      (step < 0 ? lowest : highest) += step * (extents[loop] - 1);
      if (step == 0 || shape[axis] % step != 0) continue;
      const std::int64_t inner = shape[axis] / std::abs(step);
      if (extents[loop] > inner && extents[loop] % inner == 0) return AxisSplit{loop, inner};
    }
    if (lowest < 0 || highest >= shape[axis]) return NotAffine();
  }

  Access result = {pattern.offset + dot_product(origin, pattern.strides), {}};
  for (const Extents& step : steps) result.strides.push_back(dot_product(step, pattern.strides));
  return result;
}

}  // namespace fuseline::cpu
