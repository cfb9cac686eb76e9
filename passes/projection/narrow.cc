#include <algorithm>
#include <map>

#include "graph/host_tensor.h"
#include "ops/builder.h"
#include "ops/source.h"
#include "passes/projection/projection.h"
#include "passes/projection/stages.h"
#include "passes/projection_body.h"
#include "passes/range_analysis.h"

namespace fuseline {
namespace {

constexpr ElementType kNarrow = ElementType::kFloat16;
constexpr ElementType kWide = ElementType::kFloat32;
// Bounds are scaled up to this, half of float16's largest value. Its smallest normal one is 2^29
// times less, which is the room for all the slack below and for the spread of the data.
constexpr double kCeiling = 0x1p15;
constexpr double kMostSlack = 0x1p16;
// Channels whose bounds lie within this ratio share one scale. A weight's bounds have no slack.
constexpr double kSharedSpread = 0x1p6;
constexpr double kSharedWeightSpread = 0x1p18;

using Scales = std::vector<double>;  // Powers of two: one for each channel, or one for all.

// The scales that bring `bounds` just under the ceiling.
Scales scales_for(const std::vector<double>& bounds, double shared_spread = kSharedSpread) {
  const double largest = std::ranges::max(bounds);
  const auto scale_of = [&](double bound) {
    return largest == 0
               ? 1
               : std::exp2(std::floor(std::log2(kCeiling / (bound > 0 ? bound : largest))));
  };
  const bool is_spread = std::ranges::any_of(
      bounds, [&](double bound) { return bound > 0 && bound * shared_spread < largest; });
  if (!is_spread) return {scale_of(largest)};
  Scales scales;
  // A channel this far under the largest cannot matter, and its scale must stay a normal float.
  for (const double bound : bounds) scales.push_back(scale_of(std::max(bound, largest * 0x1p-40)));
  return scales;
}

double scale_at(const Scales& scales, std::size_t channel) {
  return scales[scales.size() == 1 ? 0 : channel];
}

// The scales that undo both `a` and `b`.
Scales inverse_scales(const Scales& a, const Scales& b = {1}) {
  Scales inverse(std::max(a.size(), b.size()));
  for (std::size_t c = 0; c < inverse.size(); ++c) {
    inverse[c] = 1 / (scale_at(a, c) * scale_at(b, c));
  }
  return inverse;
}

Value* scale_constant(Builder& builder, const Scales& scales) {
  return builder.constant(tensor_of_reals(kWide, {std::ssize(scales)}, scales));
}

// Whether float16 can hold a value of this range, with scales and their products within float32.
bool is_narrowable(const Range* range) {
  return range != nullptr && range->slack() <= kMostSlack && range->largest() < 0x1p40 &&
         range->largest() > 0x1p-20;
}

bool is_statically_narrowable(const Range* range) {
  return is_narrowable(range) && range->factors.empty();
}

Value* narrowed(Builder& builder, Value* value, const Scales& scales) {
  return builder.cast(builder.mul(value, scale_constant(builder, scales)), kNarrow);
}

// `value` times the per-row `by`, where `value` is a product with `factor` among its terms: one
// multiplication for each row instead of one for each element. Null if it is not such a product.
Value* scale_through_factor(Builder& builder, Value* value, const Value* factor, Value* by,
                            int depth = 0) {
  constexpr int kDeepest = 4;
  if (value == factor) return builder.mul(value, by);
  if (!is_pointwise(value, PointwiseKind::kMul) || depth == kDeepest) return nullptr;
  for (const int side : {0, 1}) {
    if (Value* scaled = scale_through_factor(builder, value->source(side), factor, by, depth + 1)) {
      return builder.mul(scaled, value->source(1 - side));
    }
  }
  return nullptr;
}

// One operand of a pairwise contraction, narrowed.
struct ScaledOperand {
  Value* value;
  Scales scales;
  Value* line_peaks = nullptr;  // The largest factor on each summed line, if there are factors.
};

// A line of zeros must not be divided by its peak.
Value* positive_peaks(Builder& builder, Value* peaks) {
  return builder.pointwise(PointwiseKind::kMax, {peaks, builder.scalar(kWide, 0x1p-80)});
}

// The largest product of some factors on each line along an axis. It is found once for all the
// blocks that share a mask.
class LinePeaks {
 public:
  Value* find(Builder& builder, const Values& factors, int axis) {
    Value*& peaks = known_[{factors, axis}];
    if (peaks != nullptr) return peaks;
    Value* product = builder.cast(factors.front(), kWide);
    for (Value* next : std::span(factors).subspan(1)) {
      product = builder.mul(product, builder.cast(next, kWide));
    }
    return peaks = builder.reduce(ReduceKind::kMax,
                                  builder.pointwise(PointwiseKind::kAbs, {product}), {axis});
  }

 private:
  std::map<std::pair<Values, int>, Value*> known_;
};

// Each line that the contraction sums gets a scale of its own, so one heavy entry of a mask does
// not push the other lines into underflow.
ScaledOperand narrow_pairwise_operand(Builder& builder, Value* operand, const Range& range,
                                      int summed_axis, LinePeaks& peaks) {
  ScaledOperand result = {.scales = scales_for(range.channels)};
  Value* wide = builder.cast(operand, kWide);
  if (range.factors.empty()) {
    result.value = narrowed(builder, wide, result.scales);
    return result;
  }
  result.line_peaks = peaks.find(builder, range.factors, summed_axis);

  const bool is_shared = result.scales.size() == 1;
  Value* by = builder.div(builder.scalar(kWide, 1), positive_peaks(builder, result.line_peaks));
  if (is_shared) by = builder.mul(by, scale_constant(builder, result.scales));
  Value* scaled = scale_through_factor(builder, wide, range.factors.front(), by);
  if (scaled == nullptr) scaled = builder.mul(wide, by);
  result.value =
      is_shared ? builder.cast(scaled, kNarrow) : narrowed(builder, scaled, result.scales);
  return result;
}

// A LayerNorm of `old` reads `wide` instead, so that even a float16 model cannot overflow there.
void replace_contraction(Builder& builder, Value* old, Value* wide) {
  Graph& graph = builder.graph();
  for (Node* user : Users(old->users())) {
    if (old->element() == kWide || user->as<Normalize>() == nullptr) continue;
    graph.replace_uses(user->result(),
                       builder.cast(builder.emit(user->op(), {wide}), old->element()));
  }
  graph.replace_uses(old, builder.cast(wide, old->element()));
}

// The product is stored as the mean of its terms over the ceiling, which is under the ceiling
// again.
void narrow_pairwise(Graph& graph, Node* node, const Range& lhs_range, const Range& rhs_range,
                     LinePeaks& line_peaks) {
  Builder builder(graph, node->name());
  Contract op = *node->as<Contract>();
  const auto summed_axis = [&](const std::string& letters) {
    return static_cast<int>(letters.find(op.summed()));
  };
  const ScaledOperand lhs = narrow_pairwise_operand(builder, node->operand(0), lhs_range,
                                                    summed_axis(op.lhs), line_peaks);
  const ScaledOperand rhs = narrow_pairwise_operand(builder, node->operand(1), rhs_range,
                                                    summed_axis(op.rhs), line_peaks);
  op.scale = 1 / kCeiling;
  op.divisor = node->operand(0)->shape()[summed_axis(op.lhs)];
  Value* product = builder.cast(builder.emit(op, {lhs.value, rhs.value}), kWide);

  Value* terms = builder.cast(builder.with_rank(builder.size(op.divisor), product->rank()), kWide);
  Value* by = builder.mul(terms, builder.scalar(kWide, kCeiling));
  const Scales inverse = inverse_scales(lhs.scales, rhs.scales);
  Value*& first_scaled = inverse.size() == 1 ? by : product;
  first_scaled = builder.mul(first_scaled, scale_constant(builder, inverse));
  for (const auto& [peaks, letters] :
       {std::pair(lhs.line_peaks, op.lhs), std::pair(rhs.line_peaks, op.rhs)}) {
    if (peaks == nullptr) continue;
    Shape shape;
    for (const char letter : op.result) {
      const std::size_t axis = letters.find(letter);
      shape.push_back(axis == std::string::npos ? 1 : peaks->shape()[axis]);
    }
    by = builder.mul(by, positive_peaks(builder, builder.reshape(peaks, shape)));
  }
  replace_contraction(builder, node->result(), builder.mul(product, by));
}

// The weight absorbs the operand's scales, and takes scales of its own by column. The first product
// on an operand narrows it for all, in `shared_operand`.
void narrow_projection(Graph& graph, Node* node, const Range& range, Value*& shared_operand) {
  const Tensor& weight = *constant_of(node->operand(1));
  const std::int64_t width = weight.shape()[1];
  const Scales operand_scales = scales_for(range.channels);
  std::vector<double> weights = reals_of(weight);
  std::vector<double> peaks(width);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    weights[i] /= scale_at(operand_scales, i / width);
    peaks[i % width] = std::max(peaks[i % width], std::abs(weights[i]));
  }
  const Scales column_scales = scales_for(peaks, kSharedWeightSpread);
  for (std::size_t i = 0; i < weights.size(); ++i) weights[i] *= scale_at(column_scales, i % width);

  Builder builder(graph, node->name());
  Contract op = *node->as<Contract>();
  op.result_type = kWide;
  if (shared_operand == nullptr) {
    shared_operand = narrowed(builder, node->operand(0), operand_scales);
  }
  Value* product = builder.emit(
      op, {shared_operand, builder.constant(tensor_of_reals(kNarrow, weight.shape(), weights))});
  graph.replace_uses(node->result(),
                     builder.mul(product, scale_constant(builder, inverse_scales(column_scales))));
}

// A value that passes from one fused stage to the prologue of another is stored as float16.
void narrow_stored_value(Graph& graph, Value* value, const Range& range) {
  Node* user = value->users().front();
  Builder builder(graph, value->producer()->name());
  const Scales scales = scales_for(range.channels);
  Value* stored = builder.cast(narrowed(builder, value, scales), kWide);
  graph.set_operand(user, user->operand(0) == value ? 0 : 1,
                    builder.mul(stored, scale_constant(builder, inverse_scales(scales))));
}

class Narrower {
 public:
  Narrower(Graph& graph, PassContext& context)
      : graph_(graph),
        context_(context),
        ranges_(graph),
        stages_(graph, context.options.target, has_fusable_shape) {}

  // Decides everything first, as a rewrite leaves the analyses out of date.
  void run() {
    for (Node* node : graph_.nodes()) {
      if (is_row_product(*node)) {
        consider_projection(node);
      } else if (is_pairwise_contraction(*node)) {
        consider_pairwise(node);
      }
    }
    for (const auto& [value, range] : stored_) narrow_stored_value(graph_, value, *range);
    LinePeaks peaks;
    for (const auto& [node, lhs, rhs] : pairwise_) narrow_pairwise(graph_, node, *lhs, *rhs, peaks);
    std::unordered_map<const Value*, Value*> operands;
    for (const auto& [node, range] : projections_) {
      narrow_projection(graph_, node, *range, operands[node->operand(0)]);
    }
  }

 private:
  static bool has_fusable_shape(const Node& product, const Target& target) {
    return !projection_obstacle(product, target);
  }

  void consider_projection(Node* node) {
    if (!stages_.is_open(node->result()) || node->operand(0)->element() != kWide) return;
    const Range* range = ranges_.find(node->operand(0));
    if (!is_statically_narrowable(range) || !is_narrowable(ranges_.find(node->result()))) {
      context_.remark(*node, "not fused: nothing keeps its operand within float16's range");
      return;
    }
    projections_.emplace_back(node, range);
    find_stored_values(node->operand(0));
  }

  void find_stored_values(Value* value) {
    if (stages_.is_open(value) || value->defined_by<Pointwise>() == nullptr ||
        !value->has_one_use())
      return;
    for (Value* operand : value->producer()->operands()) {
      const Range* range = ranges_.find(operand);
      if (stages_.is_open(operand) && operand->has_one_use() &&
          value->producer()->operands().size() <= 2 && is_statically_narrowable(range)) {
        stored_.emplace_back(operand, range);
      } else if (range != nullptr) {
        find_stored_values(operand);
      }
    }
  }

  void consider_pairwise(Node* node) {
    const ElementType type = node->result()->element();
    if ((type != kWide && type != kNarrow) || !stages_.is_open(node->operand(0)) ||
        !stages_.is_open(node->operand(1)))
      return;
    const Range* lhs = ranges_.find(node->operand(0));
    const Range* rhs = ranges_.find(node->operand(1));
    if (!is_narrowable(lhs) || !is_narrowable(rhs) || lhs->slack() * rhs->slack() > kMostSlack) {
      context_.remark(*node, "not narrowed: nothing keeps its operands within float16's range");
      return;
    }
    pairwise_.emplace_back(node, lhs, rhs);
  }

  Graph& graph_;
  PassContext& context_;
  RangeAnalysis ranges_;
  Stages stages_;
  std::vector<std::pair<Value*, const Range*>> stored_;
  std::vector<std::tuple<Node*, const Range*, const Range*>> pairwise_;
  std::vector<std::pair<Node*, const Range*>> projections_;
};

}  // namespace

void narrow_to_float16(Graph& graph, PassContext& context) { Narrower(graph, context).run(); }

}  // namespace fuseline
