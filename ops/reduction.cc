#include "ops/reduction.h"

#include <algorithm>
#include <array>
#include <limits>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "graph/host_tensor.h"
#include "ops/pointwise.h"
#include "ops/range.h"

namespace fuseline {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <class T>
T fold_values(const std::vector<T>& values, T start, T (*combine)(T, T)) {
  for (const T value : values) start = combine(start, value);
  return start;
}

double mean_square_from(const std::vector<double>& values, double center) {
  double sum = 0;
  for (const double value : values) sum += (value - center) * (value - center);
  return sum / static_cast<double>(values.size());
}

// `values` is not empty where the kind is kMin or kMax.
template <class T>
T reduce_values(ReduceKind kind, const std::vector<T>& values) {
  switch (kind) {
    case ReduceKind::kSum:
      return fold_values<T>(values, 0, scalar::add<T>);
    case ReduceKind::kMean:
      return scalar::div<T>(reduce_values(ReduceKind::kSum, values), values.size());
    case ReduceKind::kProduct:
      return fold_values<T>(values, 1, scalar::mul<T>);
    case ReduceKind::kMin:
      return fold_values<T>(values, values.front(), scalar::minimum<T>);
    case ReduceKind::kMax:
      return fold_values<T>(values, values.front(), scalar::maximum<T>);
    case ReduceKind::kVariance:
      if constexpr (scalar::kIsReal<T>) {
        return mean_square_from(values, reduce_values(ReduceKind::kMean, values));
      }
  }
  internal_error("no such reduction");
}

template <class T, class Read>
std::vector<T> read_group(const Tensor& tensor, std::int64_t start,
                          const std::vector<std::int64_t>& offsets, Read read) {
  std::vector<T> values;
  values.reserve(offsets.size());
  for (const std::int64_t offset : offsets) values.push_back(read(tensor, start + offset));
  return values;
}

Types infer_row_op(const Types& operands) {
  require_operand_count(operands, 1);
  require_real(operands[0]);
  require_axis(0, operands[0].rank());
  return operands;
}

// Passes each row of the operand through `transform`, which edits it in place.
template <class Transform>
void transform_rows(const Evaluation& evaluation, Transform transform) {
  const Tensor& operand = evaluation.operands[0];
  const std::int64_t width = operand.shape().back();
  std::vector<double> row(width);
  for (std::int64_t start = 0, count = operand.size(); start < count; start += width) {
    for (std::int64_t i = 0; i < width; ++i) row[i] = real_at(operand, start + i);
    transform(row);
    for (std::int64_t i = 0; i < width; ++i) set_real(evaluation.results[0], start + i, row[i]);
  }
}

}  // namespace

std::string Reduce::name() const {
  constexpr std::array kNames = {"Sum", "Mean", "Variance", "Product", "Min", "Max"};
  return absl::StrCat("Reduce", kNames.at(static_cast<std::size_t>(kind)));
}

std::string Reduce::attributes() const { return "axes=" + absl::StrJoin(axes, ","); }

Types Reduce::infer(const Types& operands) const {
  require_operand_count(operands, 1);
  Type result = operands[0];
  if (kind == ReduceKind::kVariance) require_real(result);
  if (std::ranges::adjacent_find(axes, std::greater_equal()) != axes.end()) {
    invalid("expected distinct ascending axes, got ", attributes());
  }
  for (const int axis : axes) {
    require_axis(axis, result.rank());
    result.shape[axis] = 1;
  }
  return {result};
}

void Reduce::evaluate(const Evaluation& evaluation) const {
  const Tensor& operand = evaluation.operands[0];
  const Tensor& result = evaluation.results[0];
  const Extents strides = dense_strides(operand.shape());
  Extents group(strides.size(), 1);
  for (const int axis : axes) group[axis] = operand.shape()[axis];
  const std::vector<std::int64_t> offsets = strided_offsets(group, strides);

  std::int64_t next = 0;
  for (const std::int64_t start : strided_offsets(result.shape(), strides)) {
    if (offsets.empty() && kind == ReduceKind::kMin) {
      set_real(result, next, kInfinity);
    } else if (offsets.empty() && kind == ReduceKind::kMax) {
      set_real(result, next, result.type() == ElementType::kBool ? 0 : -kInfinity);
    } else if (is_real(result.type())) {
      set_real(result, next,
               reduce_values(kind, read_group<double>(operand, start, offsets, real_at)));
    } else if (is_signed_integer(result.type())) {
      set_integer(
          result, next,
          reduce_values(kind, read_group<std::int64_t>(operand, start, offsets, integer_at)));
    } else {
      const auto values = read_group<std::uint64_t>(operand, start, offsets, integer_at);
      set_integer(result, next, static_cast<std::int64_t>(reduce_values(kind, values)));
    }
    ++next;
  }
}

std::string Normalize::attributes() const {
  const std::string digits = epsilon == static_cast<float>(epsilon)
                                 ? absl::StrFormat("%.9g", epsilon)
                                 : absl::StrFormat("%.16e", epsilon);
  return absl::StrCat("epsilon=", digits, centered ? "" : " uncentered");
}

Types Normalize::infer(const Types& operands) { return infer_row_op(operands); }

void Normalize::evaluate(const Evaluation& evaluation) const {
  transform_rows(evaluation, [&](std::vector<double>& row) {
    const double mean = centered ? reduce_values(ReduceKind::kMean, row) : 0;
    const double deviation = std::sqrt(mean_square_from(row, mean) + epsilon);
    for (double& value : row) value = (value - mean) / deviation;
  });
}

Types Softmax::infer(const Types& operands) { return infer_row_op(operands); }

// A row's peak is from 1 / length to 1.
Range Softmax::range(const Node& node, RangeFinder& finder) const {
  const Dim& length = node.result()->shape().back();
  if (logarithm || !length.is_constant()) return {};
  return {.spread = finder.scalar(ElementType::kFloat32, 1 / std::sqrt(length.constant()))};
}

void Softmax::evaluate(const Evaluation& evaluation) const {
  transform_rows(evaluation, [&](std::vector<double>& row) {
    const double largest = reduce_values(ReduceKind::kMax, row);
    double sum = 0;
    for (const double value : row) sum += std::exp(value - largest);
    for (double& value : row) {
      value = logarithm ? value - largest - std::log(sum) : std::exp(value - largest) / sum;
    }
  });
}

}  // namespace fuseline
