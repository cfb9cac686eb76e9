#include "passes/windows/integer_convolution.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "graph/host_tensor.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "passes/rewrite.h"
#include "passes/windows/convolution_tree.h"

namespace fuseline {
namespace {

constexpr double kLargestExactSum = 0x1p24;
constexpr double kLargestFactor = 0x1p11;  // TF32 holds it too.

// A bound on the magnitudes of `value`, or infinity unless they are proven to be whole numbers.
double whole_number_bound(const Value* value, int depth = 0) {
  constexpr int kDeepest = 4;
  constexpr double kUnknown = std::numeric_limits<double>::infinity();
  if (const Tensor* constant = constant_of(value)) {
    double bound = 0;
    for (std::int64_t i = 0; i < constant->size(); ++i) {
      const double x = real_at(*constant, i);
      if (x != std::round(x)) return kUnknown;
      bound = std::max(bound, std::abs(x));
    }
    return bound;
  }
  if (depth == kDeepest) return kUnknown;
  const auto of_source = [&](int i) { return whole_number_bound(value->source(i), depth + 1); };
  if (value->defined_by<Reshape>() != nullptr) return of_source(0);
  if (is_pointwise(value, PointwiseKind::kSub)) return of_source(0) + of_source(1);
  if (value->defined_by<Cast>() == nullptr) return kUnknown;
  const ElementType from = value->source()->element();
  return from == ElementType::kUInt8 ? 255 : from == ElementType::kInt8 ? 128 : kUnknown;
}

// The same whole numbers, computed in float32.
Value* in_float32(Builder& builder, Value* value) {
  if (constant_of(value) != nullptr) return builder.cast(value, ElementType::kFloat32);
  if (value->defined_by<Cast>() != nullptr) {
    return builder.cast(value->source(), ElementType::kFloat32);
  }
  Values operands = value->producer()->operands();
  for (Value*& operand : operands) operand = in_float32(builder, operand);
  return builder.emit(value->producer()->op(), operands);
}

// The largest sum of the magnitudes of one filter.
double heaviest_filter(const Tensor& weights) {
  const std::span<const float> values = weights.values<float>();
  const std::size_t terms = values.size() / std::max<std::int64_t>(weights.shape()[0], 1);
  double heaviest = 0;
  for (std::size_t first = 0; first < values.size(); first += terms) {
    double sum = 0;
    for (const float weight : values.subspan(first, terms)) sum += std::abs(weight);
    heaviest = std::max(heaviest, sum);
  }
  return heaviest;
}

Value* narrow_integer_convolution(Value* root, Builder& builder, PassContext& /*context*/) {
  const Value* sums = wide_convolution_at(root);
  if (sums == nullptr) return nullptr;
  const auto* op = sums->defined_by<Convolution>();
  const double input_bound = whole_number_bound(sums->source(0));
  const double weight_bound = whole_number_bound(sums->source(1));
  if (std::max(input_bound, weight_bound) > kLargestFactor) return nullptr;

  const auto leaf = [&](const Convolution& part, Value* x, Value* weights) -> Value* {
    const Tensor* known = constant_of(weights);
    const double filter =
        known != nullptr ? heaviest_filter(*known) : summed_terms(part, weights) * weight_bound;
    if (filter * input_bound > kLargestExactSum) return nullptr;
    return builder.emit(part, {x, weights});
  };
  Value* x = in_float32(builder, sums->source(0));
  Value* weights = in_float32(builder, sums->source(1));
  Value* exact = leaf(*op, x, weights);
  if (exact == nullptr) {
    const auto widened_leaf = [&](const Convolution& part, Value* input, Value* filters) {
      Value* result = leaf(part, input, filters);
      return result != nullptr ? builder.cast(result, ElementType::kFloat64) : nullptr;
    };
    exact = convolve_in_parts(builder, widened_leaf, *op, x, weights);
  }
  return builder.cast(exact, root->element());
}

}  // namespace

const Value* wide_convolution_at(const Value* root) {
  const Value* sums = root->defined_by<Cast>() != nullptr ? root->source() : root;
  const auto* op = sums->defined_by<Convolution>();
  if (op == nullptr || op->transposed || sums->element() != ElementType::kFloat64 ||
      !sums->source(1)->shape()[1].is_constant()) {
    return nullptr;
  }
  const bool has_lone_cast =
      sums->has_one_use() && !sums->is_output() && sums->users()[0]->as<Cast>() != nullptr;
  return has_lone_cast != (root == sums) ? sums : nullptr;
}

void narrow_integer_convolutions(Graph& graph, PassContext& context) {
  apply_rules(std::array<Rule, 1>{narrow_integer_convolution}, graph, context);
}

}  // namespace fuseline
