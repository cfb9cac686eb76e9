#include "backends/cuda/attention/hopper_problem.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/emitter.h"
#include "backends/cuda/codegen/expression.h"
#include "ops/pointwise.h"
#include "ops/source.h"
#include "ops/strided_view.h"

namespace fuseline::cuda {
namespace {

bool varies_by_query(const Value* value) { return value->shape().rbegin()[1] != 1; }

// Reads the function of the scores as a bias, and then steps that add to a key's scores or replace
// them.
class ScoreSteps {
 public:
  explicit ScoreSteps(const AttentionBody& parts) : parts_(parts) {
    const std::optional<std::string> text = score_text(parts.scores);
    mask = is_supported_ ? text : std::nullopt;
  }

  Value* bias = nullptr;
  bool replaces = false;
  Values tensors;
  std::vector<Dim> sizes;
  std::optional<std::string> mask;

 private:
  // Nothing, for a value that does not depend on the products.
  std::optional<std::string> score_text(const Value* value) {
    using enum PointwiseKind;
    if (value == parts_.products) return "score";
    const Node* node = value->producer();
    if (node == nullptr || !is_elementwise(*node) || !is_supported_) return std::nullopt;
    std::vector<std::optional<std::string>> scores;
    for (const Value* operand : node->operands()) scores.push_back(score_text(operand));
    const auto count = std::ranges::count_if(scores, &std::optional<std::string>::has_value);
    if (count == 0) return std::nullopt;

    const bool adds = (is_pointwise(value, kAdd) || is_pointwise(value, kSub)) && scores[0];
    if (count == 1 && adds && is_pointwise(value, kAdd) && take_bias(node->operand(1))) {
      return scores[0];
    }
    const bool selects = is_pointwise(value, kSelect) && !scores[0];
    is_supported_ &= count == 1 && (adds || selects);
    replaces |= selects;
    std::vector<std::string> operands;
    for (int i = 0; i < std::ssize(scores); ++i) {
      operands.push_back(scores[i] ? *scores[i] : side_text(node->operand(i)));
    }
    return emit_op(*node, operands, Precision::kStrict);
  }

  bool take_bias(Value* term) {
    if (bias != nullptr || replaces || !varies_by_query(term) || term->shape().back() == 1 ||
        term->defined_by<Cast>() == nullptr || term->source()->element() != parts_.key->element()) {
      return false;
    }
    const Node* source = term->source()->producer();
    if (source != nullptr && is_elementwise(*source)) return false;
    bias = term->source();
    return true;
  }

  std::string side_text(Value* value) {
    is_supported_ &= !varies_by_query(value);
    if (scalar_of(value)) return literal(*constant_of(value));
    if (const Node* node = value->producer(); node != nullptr && is_elementwise(*node)) {
      std::vector<std::string> operands;
      for (Value* operand : node->operands()) operands.push_back(side_text(operand));
      return emit_op(*node, operands, Precision::kStrict);
    }
    const Value* base = view_for_reading(value).base;
    if (const auto* size = base->defined_by<SizeValue>()) {
      sizes.push_back(size->size);
      return absl::StrCat("size", sizes.size() - 1);
    }
    if (base->defined_by<Iota>() != nullptr) {
      is_supported_ &= value->shape().back() != 1;
      return "int64_t{key}";
    }
    tensors.push_back(value);
    return absl::Substitute("widen(tensor$0[strides$0.at(item, key)])", tensors.size() - 1);
  }

  const AttentionBody& parts_;
  bool is_supported_ = true;
};

// A batch axis, with its stride in each of some views.
struct BatchAxis {
  Dim extent;
  Shape strides;
};

// Innermost first, and as few as the strides allow.
std::vector<BatchAxis> merged_axes(const Shape& batch, const std::vector<StridedView>& views) {
  std::vector<BatchAxis> axes;
  for (auto axis = std::ssize(batch) - 1; axis >= 0; --axis) {
    BatchAxis next = {batch[axis]};
    for (const StridedView& view : views) next.strides.push_back(view.strides[axis]);
    if (!axes.empty() &&
        std::ranges::equal(next.strides, axes.back().strides, {}, {},
                           [&](const Dim& stride) { return stride * axes.back().extent; })) {
      axes.back().extent = axes.back().extent * next.extent;
    } else {
      axes.push_back(next);
    }
  }
  return axes;
}

bool is_aligned(const HopperProblem::View& view) {
  return suits_copy_engine(view.offset) && suits_copy_engine(view.line_stride) &&
         std::ranges::all_of(view.batch_strides, suits_copy_engine);
}

}  // namespace

std::optional<HopperProblem> as_hopper_problem(const AttentionBody& parts) {
  const ScoreSteps steps(parts);
  if (!is_half(parts.key->element()) || parts.key_width != parts.value_width ||
      parts.key_width % 8 != 0 || parts.key_width > 128 || parts.causal_offset || !steps.mask ||
      !(parts.scale > 1e-6 && parts.scale < 1e6)) {
    return std::nullopt;
  }
  enum : std::uint8_t { kResult, kQuery, kKey, kValue, kGate, kBias, kFirstMask };
  std::vector<StridedView> views = {view_for_writing(parts.result)};
  for (Value* value : {parts.query, parts.key, parts.value, parts.gate, steps.bias}) {
    views.push_back(view_for_reading(value != nullptr ? value : parts.query));
  }
  for (Value* value : steps.tensors) views.push_back(view_for_reading(value));

  std::vector<BatchAxis> axes = merged_axes(parts.batch, views);
  if (axes.size() > 3) return std::nullopt;
  const auto shared = std::ranges::find_if(axes, [&](const BatchAxis& axis) {
    return steps.bias != nullptr && axis.strides[kBias] == 0;
  });
  const auto row = shared - axes.begin();
  HopperProblem problem = {.parts = parts, .rows_share_bias = shared != axes.end()};
  axes.resize(3, {1, Shape(views.size())});
  if (problem.rows_share_bias) std::swap(axes[row], axes[HopperProblem::kRow]);
  std::ranges::transform(axes, problem.batch.begin(), &BatchAxis::extent);

  const auto view = [&](std::size_t index) -> HopperProblem::View {
    const auto& [base, offset, strides, nodes] = views[index];
    return {base,
            offset,
            {axes[0].strides[index], axes[1].strides[index], axes[2].strides[index]},
            strides.rbegin()[1],
            strides.back()};
  };
  for (std::size_t index = kResult; index <= kGate; ++index) {
    if (!is_aligned(view(index))) return std::nullopt;
  }
  problem.result = view(kResult);
  problem.query = view(kQuery);
  problem.key = view(kKey);
  problem.value = view(kValue);
  if (parts.gate != nullptr) problem.gate = view(kGate);
  if (steps.bias != nullptr) {
    problem.bias = view(kBias);
    if (problem.bias->element_stride != 1 && problem.bias->line_stride != 1) return std::nullopt;
  }
  if (problem.bias && parts.key->element() == ElementType::kBFloat16 && parts.scale < 1) {
    problem.query_factor = std::exp2(std::floor(std::log2(parts.scale)));
  }
  problem.scale = parts.scale / problem.query_factor;
  problem.mask = *steps.mask;
  problem.mask_replaces = steps.replaces;
  problem.mask_sizes = steps.sizes;
  for (std::size_t index = kFirstMask; index < views.size(); ++index) {
    problem.mask_tensors.push_back(view(index));
  }
  return problem;
}

}  // namespace fuseline::cuda
