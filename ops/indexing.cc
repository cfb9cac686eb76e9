#include "ops/indexing.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "ops/builder.h"
#include "ops/pointwise.h"
#include "ops/sort_keys.h"
#include "ops/source.h"

namespace fuseline {
namespace {

Type gathered_type(const Type& data, const Type& indices, int axis) {
  require_axis(axis, data.rank());
  require_equal(data.rank(), indices.rank(), "the ranks of the data and the indices");
  if (indices.element != ElementType::kInt32 && indices.element != ElementType::kInt64) {
    invalid("expected int32 or int64 indices, got ", indices.to_string());
  }
  for (int other = 0; other < data.rank(); ++other) {
    if (other == axis || indices.shape[other] == 1) continue;
    require_equal(data.shape[other], indices.shape[other], "sizes beside the indexed axis");
  }
  Type result = data;
  result.shape[axis] = indices.shape[axis];
  return result;
}

// The offset in the data of each element that Gather reads, in order.
std::vector<std::int64_t> indexed_offsets(const Tensor& data, const Tensor& indices, int axis) {
  Extents extents = data.shape();
  const std::int64_t extent = std::exchange(extents[axis], indices.shape()[axis]);
  Extents strides = dense_strides(data.shape());
  const std::int64_t stride = std::exchange(strides[axis], 0);

  std::vector<std::int64_t> offsets = strided_offsets(extents, strides);
  const auto places = strided_offsets(extents, broadcast_strides(indices.shape()));
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    const std::int64_t index = integer_at(indices, places[i]);
    if (index < -extent || index >= extent) {
      invalid("index ", index, " is out of range for an axis of size ", extent);
    }
    offsets[i] += (index < 0 ? index + extent : index) * stride;
  }
  return offsets;
}

template <class T>
T scatter_combined(ScatterKind kind, T old, T update) {
  switch (kind) {
    case ScatterKind::kAdd:
      return scalar::add(old, update);
    case ScatterKind::kMul:
      return scalar::mul(old, update);
    case ScatterKind::kMin:
      return scalar::minimum(old, update);
    case ScatterKind::kMax:
      return scalar::maximum(old, update);
    case ScatterKind::kReplace:
      break;
  }
  return update;
}

void require_count_within(std::int64_t count, std::int64_t width) {
  if (count < 0 || count > width) invalid("cannot take ", count, " of ", width, " elements");
}

}  // namespace

Types Gather::infer(const Types& operands) const {
  require_operand_count(operands, 2);
  return {gathered_type(operands[0], operands[1], axis)};
}

void Gather::evaluate(const Evaluation& evaluation) const {
  const Tensor& data = evaluation.operands[0];
  std::int64_t next = 0;
  for (const std::int64_t offset : indexed_offsets(data, evaluation.operands[1], axis)) {
    copy_element(data, offset, evaluation.results[0], next++);
  }
}

std::string Scatter::attributes() const {
  constexpr std::array kNames = {"", " add", " mul", " min", " max"};
  return absl::StrCat("axis=", axis, kNames.at(static_cast<std::size_t>(kind)));
}

Types Scatter::infer(const Types& operands) const {
  require_operand_count(operands, 3);
  const Type expected = gathered_type(operands[0], operands[1], axis);
  const Type& updates = operands[2];
  require_same_element(expected, updates);
  require_equal(expected.rank(), updates.rank(), "the ranks of the data and the updates");
  for (int i = 0; i < updates.rank(); ++i) {
    require_equal(expected.shape[i], updates.shape[i], "the sizes of the updates and their places");
  }
  return {operands[0]};
}

void Scatter::evaluate(const Evaluation& evaluation) const {
  const Tensor& updates = evaluation.operands[2];
  const Tensor& result = evaluation.results[0];
  const auto offsets = indexed_offsets(result, evaluation.operands[1], axis);
  copy_tensors(evaluation.operands.first(1), evaluation.results);
  if (is_real(result.type())) {
    std::vector<double> wide = reals_of(result);
    for (std::int64_t i = 0; i < std::ssize(offsets); ++i) {
      wide[offsets[i]] = scatter_combined(kind, wide[offsets[i]], real_at(updates, i));
    }
    for (const std::int64_t at : offsets) set_real(result, at, wide[at]);
    return;
  }
  for (std::int64_t i = 0; i < std::ssize(offsets); ++i) {
    const std::int64_t at = offsets[i];
    if (is_signed_integer(result.type())) {
      set_integer(result, at,
                  scatter_combined(kind, integer_at(result, at), integer_at(updates, i)));
    } else {
      set_integer(result, at,
                  static_cast<std::int64_t>(scatter_combined<std::uint64_t>(
                      kind, integer_at(result, at), integer_at(updates, i))));
    }
  }
}

std::string TopK::attributes() const {
  return absl::StrCat(largest ? "largest " : "smallest ", count.to_string());
}

Types TopK::infer(const Types& operands) const {
  require_operand_count(operands, 1);
  require_axis(0, operands[0].rank());
  Shape shape = operands[0].shape;
  if (is_static({count, shape.back()})) {
    require_count_within(count.constant(), shape.back().constant());
  }
  shape.back() = count;
  return {{operands[0].element, shape}, {ElementType::kInt64, shape}};
}

void TopK::evaluate(const Evaluation& evaluation) const {
  const Tensor& operand = evaluation.operands[0];
  const std::int64_t width = operand.shape().back();
  const std::int64_t kept = evaluation.results[0].shape().back();
  require_count_within(kept, width);
  const Extents keys = sort_keys(operand);
  std::vector<std::pair<std::int64_t, std::int64_t>> order(width);  // Keys and places.
  std::int64_t next = 0;
  for (std::int64_t start = 0, size = operand.size(); start < size; start += width) {
    for (std::int64_t i = 0; i < width; ++i) {
      order[i] = {largest ? ~keys[start + i] : keys[start + i], i};
    }
    std::nth_element(order.begin(), order.begin() + kept, order.end());
    std::sort(order.begin(), order.begin() + kept);
    for (std::int64_t i = 0; i < kept; ++i, ++next) {
      copy_element(operand, start + order[i].second, evaluation.results[0], next);
      set_integer(evaluation.results[1], next, order[i].second);
    }
  }
}

Types RowOrder::infer(const Types& operands) {
  require_operand_count(operands, 1);
  require_equal(operands[0].rank(), 2, "ranks");
  return {{ElementType::kInt64, {operands[0].shape[0]}}};
}

void RowOrder::evaluate(const Evaluation& evaluation) {
  const Extents keys = sort_keys(evaluation.operands[0]);
  const std::int64_t width = evaluation.operands[0].shape()[1];
  const std::span<std::int64_t> order = evaluation.results[0].values<std::int64_t>();
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](std::int64_t a, std::int64_t b) {
    const std::span<const std::int64_t> row = std::span(keys).subspan(a * width, width);
    const auto [own, other] = std::mismatch(row.begin(), row.end(), keys.begin() + b * width);
    return own != row.end() ? *own < *other : a < b;
  });
}

Types CumSum::infer(const Types& operands) {
  require_operand_count(operands, 1);
  require_axis(0, operands[0].rank());
  if (operands[0].element == ElementType::kBool) unsupported("CumSum does not take bool");
  return operands;
}

void CumSum::evaluate(const Evaluation& evaluation) {
  const Tensor& operand = evaluation.operands[0];
  const Tensor& result = evaluation.results[0];
  const std::int64_t width = operand.shape().back();
  for (std::int64_t start = 0, size = operand.size(); start < size; start += width) {
    double real_sum = 0;
    std::int64_t integer_sum = 0;
    for (std::int64_t i = start; i < start + width; ++i) {
      if (is_real(operand.type())) {
        real_sum += real_at(operand, i);
        set_real(result, i, real_sum);
      } else {
        integer_sum = scalar::add(integer_sum, integer_at(operand, i));
        set_integer(result, i, integer_sum);
      }
    }
  }
}

Types TruePlaces::infer(const Types& operands) const {
  require_operand_count(operands, 1);
  require_equal(operands[0].rank(), 1, "ranks");
  require_same_element(operands[0], {ElementType::kBool});
  return {{ElementType::kInt64, {count}}};
}

void TruePlaces::evaluate(const Evaluation& evaluation) {
  const Tensor& truths = evaluation.operands[0];
  const std::span<std::int64_t> places = evaluation.results[0].values<std::int64_t>();
  auto next = places.begin();
  for (std::int64_t i = 0, length = truths.size(); i < length && next != places.end(); ++i) {
    if (integer_at(truths, i) != 0) *next++ = i;
  }
}

// A running count tells each true element its place in the list. The others go to a place before
// it.
Values TruePlaces::expand(Builder& builder, const Values& operands) const {
  Value* ones = builder.cast(operands[0], ElementType::kInt64);
  const Dim length = ones->shape()[0];
  Value* places = builder.mul(builder.emit(CumSum(), {ones}), ones);
  Value* list = builder.emit(Scatter{0}, {builder.broadcast(builder.size(0), {length + 1}), places,
                                          builder.emit(Iota{length}, {})});
  return {builder.slice(list, 0, 1, count)};
}

}  // namespace fuseline
