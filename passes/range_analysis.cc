#include "passes/range_analysis.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>

#include "graph/host_tensor.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/source.h"
#include "passes/projection_body.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

using MaybeRange = std::optional<Range>;

double root_mean_square(const std::vector<double>& values) {
  const double sum = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  return values.empty() ? 0 : std::sqrt(sum / static_cast<double>(values.size()));
}

Range uniform_range(double bound, double typical) { return {{bound}, INFINITY, typical, {}}; }

Range constant_range(const Value* value) {
  std::vector<double> magnitudes = reals_of(*constant_of(value));
  for (double& magnitude : magnitudes) {
    magnitude = std::isnan(magnitude) ? INFINITY : std::abs(magnitude);
  }
  const double typical = root_mean_square(magnitudes);
  if (is_channel_constant(value)) return {magnitudes, INFINITY, typical, {}};
  return uniform_range(std::ranges::max(magnitudes), typical);
}

template <class Combine>
std::vector<double> combine_channels(const Range& a, const Range& b, Combine combine) {
  std::vector<double> channels(std::max(a.channels.size(), b.channels.size()));
  for (std::size_t c = 0; c < channels.size(); ++c) channels[c] = combine(a.bound(c), b.bound(c));
  return channels;
}

Range product_range(const Range& a, const Range& b) {
  Values factors = a.factors;
  factors.insert(factors.end(), b.factors.begin(), b.factors.end());
  return {combine_channels(a, b, std::multiplies()),
          std::fmin(a.row_norm * b.largest(), b.row_norm * a.largest()), a.typical * b.typical,
          std::move(factors)};
}

MaybeRange sum_range(const Range& a, const Range& b) {
  if (a.factors != b.factors && a.largest() != 0 && b.largest() != 0) return std::nullopt;
  return Range{combine_channels(a, b, std::plus()), a.row_norm + b.row_norm,
               std::hypot(a.typical, b.typical), a.largest() != 0 ? a.factors : b.factors};
}

// Each column is bounded term by term, and by the Cauchy-Schwarz inequality.
Range projected_range(const Range& operand, const Tensor& weight) {
  const std::int64_t depth = weight.shape()[0];
  const std::int64_t width = weight.shape()[1];
  const std::vector<double> weights = reals_of(weight);
  std::vector<double> sums(width);
  std::vector<double> lengths(width);
  for (std::int64_t k = 0; k < depth; ++k) {
    for (std::int64_t c = 0; c < width; ++c) {
      const double w = weights[k * width + c];
      sums[c] += std::abs(w) * operand.bound(k);
      lengths[c] += w * w;
    }
  }
  for (std::int64_t c = 0; c < width; ++c) {
    lengths[c] = std::sqrt(lengths[c]);
    sums[c] = std::min(sums[c], lengths[c] * operand.row_norm);
  }
  return {sums, INFINITY, operand.typical * root_mean_square(lengths), operand.factors};
}

class RangeRules {
 public:
  explicit RangeRules(const RangeAnalysis& known) : known_(known) {}

  [[nodiscard]] MaybeRange infer(Value* value) const {
    if (value->element() == ElementType::kBool) return uniform_range(1, 1);
    if (const auto* op = value->defined_by<Pointwise>()) {
      return of_pointwise(op->kind, *value->producer());
    }
    if (value->defined_by<Cast>() != nullptr && is_real(value->element())) {
      return of_operand(value->source(), value);
    }
    if (value->defined_by<Normalize>() != nullptr && value->shape().back().is_constant()) {
      const double length = std::sqrt(static_cast<double>(value->shape().back().constant()));
      return Range{{length}, length, 1, {}};
    }
    if (is_projection(value) && constant_of(value->source(1))->size() > 0) {
      const Range* operand = known_.find(value->source());
      if (operand != nullptr && !is_per_row(value->source())) {
        return projected_range(*operand, *constant_of(value->source(1)));
      }
    }
    return std::nullopt;
  }

 private:
  // The range of `operand`, broadcast along the rows of `result`.
  MaybeRange of_operand(Value* operand, const Value* result) const {
    MaybeRange range;
    if (const Range* known = known_.find(operand)) {
      range = *known;
    } else if (constant_of(operand) != nullptr && constant_of(operand)->size() > 0) {
      range = constant_range(operand);
    } else if (is_per_row(operand) && !is_per_row(result)) {
      range = Range{{1}, INFINITY, 1, {operand}};
    }
    if (range && (is_per_row(operand) || std::isinf(range->row_norm))) {
      const auto width = static_cast<double>(result->shape().back().constant());
      range->row_norm = root_mean_square(range->channels) * std::sqrt(width);
    }
    return range;
  }

  [[nodiscard]] MaybeRange of_pointwise(PointwiseKind kind, const Node& node) const {
    using enum PointwiseKind;
    if (kind == kSigmoid) return uniform_range(1, 0.5);
    MaybeRange a = of_operand(node.operand(kind == kSelect ? 1 : 0), node.result());
    const MaybeRange b =
        node.operands().size() > 1 ? of_operand(node.operands().back(), node.result()) : a;
    if (kind == kTanh) {
      return uniform_range(1, a && a->factors.empty() ? std::min(a->typical, 1.0) : 1);
    }
    if (!a || !b) return std::nullopt;
    switch (kind) {
      case kAbs:
      case kNeg:
      case kRelu:
      case kSilu:
      case kGelu:
        return a;
      case kMul:
        return product_range(*a, *b);
      case kDiv:
        if (!scalar_of(node.operand(1))) return std::nullopt;
        return product_range(*a, uniform_range(1 / b->largest(), 1 / b->largest()));
      case kAdd:
      case kSub:
      case kMin:
      case kMax:
      case kSelect:
        return sum_range(*a, *b);
      default:
        return std::nullopt;
    }
  }

  const RangeAnalysis& known_;
};

}  // namespace

double Range::largest() const { return std::ranges::max(channels); }

double Range::slack() const { return largest() == 0 ? 1 : root_mean_square(channels) / typical; }

RangeAnalysis::RangeAnalysis(const Graph& graph) {
  constexpr std::size_t kMostFactors = 4;
  const auto visit = [&](Value* value) {
    if (value->rank() == 0 || !value->shape().back().is_constant() ||
        is_integer(value->element())) {
      return;
    }
    MaybeRange range = RangeRules(*this).infer(value);
    if (range && range->factors.size() <= kMostFactors &&
        std::ranges::all_of(range->channels, [](double bound) { return std::isfinite(bound); })) {
      ranges_.emplace(value, *std::move(range));
    }
  };
  std::ranges::for_each(graph.inputs(), visit);
  for (const Node* node : graph.nodes()) std::ranges::for_each(node->results(), visit);
}

const Range* RangeAnalysis::find(const Value* value) const {
  const auto found = ranges_.find(value);
  return found != ranges_.end() ? &found->second : nullptr;
}

}  // namespace fuseline
