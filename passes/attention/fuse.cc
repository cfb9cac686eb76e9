// Writes an attention that was found anew, in the one form of body.h, and outlines that.
#include <algorithm>
#include <limits>

#include "graph/host_tensor.h"
#include "ops/contract.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "ops/strided_view.h"
#include "passes/attention/causal.h"
#include "passes/attention/feeding.h"
#include "passes/outline.h"
#include "passes/passes.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

constexpr double kHiddenScore = -std::numeric_limits<double>::infinity();

// Whether `term` is Select(And(a, b), 0, minus infinity).
bool hides_unless_both(const AttentionTerm& term) {
  const std::vector<AttentionTerm>& operands = term.operands;
  return is_pointwise(term.value, PointwiseKind::kSelect) && !operands[0].operands.empty() &&
         is_pointwise(operands[0].value, PointwiseKind::kAnd) &&
         scalar_of(operands[1].value) == 0 && scalar_of(operands[2].value) == kHiddenScore;
}

bool is_zero_throughout(const Value* value) {
  const Tensor* values = constant_of(value);
  for (std::int64_t i = 0; values != nullptr && i < values->size(); ++i) {
    if (real_at(*values, i) != 0) return false;
  }
  return values != nullptr;
}

class AttentionWriter {
 public:
  AttentionWriter(const AttentionSpelling& found, Builder& builder, std::string name)
      : found_(found),
        builder_(builder),
        name_(std::move(name)),
        score_frame_(frame(found.queries, found.keys)) {
    const ElementType type = found.value.value->element();
    const bool agree = found.query.value->element() == type && found.key.value->element() == type &&
                       found.result.value->element() == type;
    type_ = agree ? type : ElementType::kFloat32;
  }

  void replace_result() {
    Value* query = operand(found_.query, found_.queries, found_.key_width);
    Value* key = operand(found_.key, found_.keys, found_.key_width);
    products_ = emit(
        Contract{letters("QD"), letters("KD"), letters("QK"), ElementType::kFloat32, found_.scale},
        {query, key});
    Value* weights = cast(softmax(with_causal_mask(scores(found_.scores, true))), type_);
    Value* result = emit(Contract{letters("QK"), letters("KD"), letters("QD")},
                         {weights, operand(found_.value, found_.keys, found_.value_width)});
    if (found_.gate) {
      result = apply(PointwiseKind::kMul,
                     {result, operand(*found_.gate, found_.queries, found_.value_width)});
    }
    const std::vector<int> order = result_order();
    const bool writes_in_order = order.back() == result->rank() - 1;
    if (writes_in_order && !std::ranges::is_sorted(order))
      result = emit(Transpose{order}, {result});

    Graph& graph = builder_.graph();
    Value* fused =
        outline(graph, kAttentionFusion, members_, {result}, Captures::kScalarConstants)->result();
    if (!writes_in_order) fused = builder_.transpose(fused, order);
    Value* replaced = found_.result.value;
    fused = builder_.cast(builder_.reshape(fused, replaced->shape()), replaced->element());
    graph.replace_uses(
        replaced, found_.later_gate != nullptr ? builder_.mul(fused, found_.later_gate) : fused);
    graph.release_if_unused(replaced->producer());
    graph.release_if_unused(result->producer());
  }

 private:
  using enum PointwiseKind;

  [[nodiscard]] AxisLabels frame(const AxisRun& rows, const AxisRun& columns) const {
    AxisLabels labels;
    for (const int axis : found_.batch) labels.push_back({axis});
    labels.insert(labels.end(), {rows, columns});
    return labels;
  }

  [[nodiscard]] std::string letters(const char* matrix) const {
    std::string batch;
    while (batch.size() < found_.batch.size()) batch += static_cast<char>('a' + batch.size());
    return batch + matrix;
  }

  // The permutation that takes the result to the order in which the model has it.
  [[nodiscard]] std::vector<int> result_order() const {
    const AxisLabels own = frame(found_.queries, found_.value_width);
    std::vector<int> order;
    if (found_.queries.empty()) order.push_back(static_cast<int>(found_.batch.size()));
    for (const int axis : found_.axes.leaves(found_.result.labels)) {
      order.push_back(static_cast<int>(std::ranges::find(own, AxisRun{axis}) - own.begin()));
    }
    return order;
  }

  void take(Node* node) {
    if (std::ranges::count(members_, node) == 0) members_.push_back(node);
  }

  // Adds a member. Unlike the builder, it folds nothing away.
  Value* emit(Op op, Values operands) {
    take(builder_.graph().add(std::move(op), std::move(operands), name_));
    return members_.back()->result();
  }
  Value* apply(PointwiseKind kind, Values operands) {
    return emit(Pointwise{kind}, std::move(operands));
  }
  Value* cast(Value* x, ElementType to) {
    if (x->element() == to) return x;
    return scalar_of(x) ? builder_.cast(x, to) : emit(Cast{to}, {x});
  }
  Value* number(double value) {
    return builder_.with_rank(builder_.scalar(ElementType::kFloat32, value), products_->rank());
  }
  // An Iota along `axis` of the scores, or a SizeValue.
  Value* source(Op op, const AxisRun& axis) {
    AxisLabels labels = score_frame_;
    std::ranges::replace_if(labels, [&](const AxisRun& run) { return run != axis; }, AxisRun());
    return emit(Reshape{found_.axes.shape_of(labels)}, {emit(std::move(op), {})});
  }

  Value* viewed(Value* value, const ViewFilter& accepts) {
    for (Node* node : view_for_reading(value, accepts).nodes) take(node);
    return value;
  }

  Value* operand(const AttentionTerm& term, const AxisRun& rows, const AxisRun& columns) {
    const AxisLabels axes = frame(rows, columns);
    Value* arranged =
        found_.axes.arrange(builder_, builder_.cast(term.value, type_), term.labels, axes);
    return viewed(builder_.broadcast(arranged, found_.axes.shape_of(axes)),
                  [](const StridedView& view) { return view.strides.back() == 1; });
  }

  Value* side_value(const AttentionTerm& term) {
    const Node* node = term.value->producer();
    if (!term.operands.empty()) {
      Values operands;
      for (const AttentionTerm& operand : term.operands) operands.push_back(side_value(operand));
      return emit(node->op(), operands);
    }
    const AxisRun axes = found_.axes.leaves(term.labels);
    if (term.value->defined_by<SizeValue>() != nullptr ||
        (term.value->defined_by<Iota>() != nullptr && axes.size() == 1)) {
      return source(node->op(), axes);
    }
    // A dense value is copied unless a kernel can read it in lines, one way or the other.
    return viewed(found_.axes.arrange(builder_, term.value, term.labels, score_frame_),
                  [&](const StridedView& view) {
                    if (scalar_of(view.base)) return false;
                    return !found_.is_dense(term) || view.strides.back() == 1 ||
                           view.strides.rbegin()[1] == 1;
                  });
  }

  // An operand of an op on the scores, which works in float32 whatever the model's type.
  Value* score_operand(const AttentionTerm& term, bool keeps_hidden) {
    Value* value = term.is_score ? scores(term, keeps_hidden) : side_value(term);
    return is_real(value->element()) ? cast(value, ElementType::kFloat32) : value;
  }

  // Adds the terms of a sum one by one, so that a kernel can tell a bias from a mask.
  Value* add_terms(Value* sum, const AttentionTerm& term, bool keeps_hidden) {
    if (is_zero_throughout(term.value)) return sum;
    if (!term.operands.empty() && found_.is_dense(term)) {
      if (const auto causal = as_causal(term, found_)) {
        // The lowest number hides a key as well, if every query sees some key that has no mask.
        constexpr double kSwallowsAnyScore = -1e38;
        const bool is_only_mask = sum == products_ && &term == only_side_value();
        if (causal->visible == 0 &&
            (causal->hidden == kHiddenScore || (causal->hidden < kSwallowsAnyScore &&
                                                is_only_mask && causal->offset.is_nonnegative())) &&
            take_causal(*causal, keeps_hidden)) {
          return sum;
        }
      } else if (is_pointwise(term.value, kAdd)) {
        return add_terms(add_terms(sum, term.operands[0], keeps_hidden), term.operands[1],
                         keeps_hidden);
      } else if (hides_unless_both(term)) {
        for (const AttentionTerm& condition : term.operands[0].operands) {
          const AttentionTerm part = {
              term.value, condition.labels, {condition, term.operands[1], term.operands[2]}};
          sum = add_terms(sum, part, keeps_hidden);
        }
        return sum;
      } else if (term.value->defined_by<Cast>() != nullptr &&
                 is_real(term.operands[0].value->element())) {
        return add_terms(sum, term.operands[0], keeps_hidden);
      }
    }
    return apply(kAdd, {sum, score_operand(term, false)});
  }

  // The side value of the last op on the scores, if that has two operands.
  [[nodiscard]] const AttentionTerm* only_side_value() const {
    const AttentionTerm* last = &found_.scores;
    while (last->operands.size() == 1 && last->value->defined_by<Cast>() != nullptr) {
      last = last->operands.data();
    }
    return last->operands.size() == 2 ? &last->operands[last->operands[0].is_score] : nullptr;
  }

  // Puts a causal mask off to the end, if all that comes after it leaves a hidden key hidden.
  bool take_causal(const CausalChoice& causal, bool keeps_hidden) {
    if (!keeps_hidden || causal_offset_) return false;
    causal_offset_ = causal.offset;
    return true;
  }

  Value* scores(const AttentionTerm& term, bool keeps_hidden) {
    const std::vector<AttentionTerm>& operands = term.operands;
    if (operands.empty()) return products_;
    if (term.value->defined_by<Cast>() != nullptr && is_real(term.value->element())) {
      return cast(scores(operands[0], keeps_hidden), ElementType::kFloat32);
    }
    const auto inner = std::ranges::find_if(operands, &AttentionTerm::is_score);
    const bool is_step = std::ranges::count_if(operands, &AttentionTerm::is_score) == 1;
    if (is_step && is_pointwise(term.value, kAdd) && is_real(term.value->element())) {
      return add_terms(scores(*inner, keeps_hidden), operands[operands[0].is_score], keeps_hidden);
    }
    keeps_hidden = keeps_hidden && is_step && is_pointwise(term.value, kSelect) &&
                   !operands[0].is_score &&
                   scalar_of(operands[operands[1].is_score ? 2 : 1].value) == kHiddenScore;
    if (const auto causal = as_causal(operands[0], found_);
        causal && causal->visible != causal->hidden &&
        operands[causal->visible != 0 ? 1 : 2].is_score && take_causal(*causal, keeps_hidden)) {
      return scores(*inner, true);
    }
    Values values;
    for (const AttentionTerm& operand : operands) {
      values.push_back(score_operand(operand, keeps_hidden));
    }
    return emit(term.value->producer()->op(), values);
  }

  Value* with_causal_mask(Value* scores) {
    if (!causal_offset_) return scores;
    Value* last_seen = apply(kAdd, {source(Iota{length(found_.queries)}, found_.queries),
                                    source(SizeValue{*causal_offset_}, {})});
    Value* sees = apply(kLessOrEqual, {source(Iota{length(found_.keys)}, found_.keys), last_seen});
    return apply(kSelect, {sees, scores, number(kHiddenScore)});
  }

  [[nodiscard]] Dim length(const AxisRun& axis) const { return found_.axes.shape_of({axis})[0]; }

  Value* softmax(Value* scores) {
    Value* weights = emit(Softmax{}, {scores});
    if (found_.blind == BlindQueries::kNone) return weights;
    Value* is_blind =
        found_.blind == BlindQueries::kAnyNan
            ? apply(kNot, {apply(kEqual, {weights, weights})})
            : apply(kEqual, {emit(Reduce{ReduceKind::kMax, {scores->rank() - 1}}, {scores}),
                             number(kHiddenScore)});
    return apply(kSelect, {is_blind, number(0), weights});
  }

  const AttentionSpelling& found_;
  Builder& builder_;
  std::string name_;
  AxisLabels score_frame_;
  ElementType type_;
  std::vector<Node*> members_;
  Value* products_ = nullptr;
  std::optional<Dim> causal_offset_;
};

}  // namespace

void fuse_attention(Graph& graph, PassContext& context) {
  const std::int64_t edits = graph.edits();
  std::vector<Node*> matmuls = graph.nodes();
  std::erase_if(matmuls, [](const Node* node) { return node->as<Contract>() == nullptr; });
  for (const Node* matmul : matmuls) {
    if (!matmul->is_used()) continue;
    std::optional<AttentionSpelling> found = find_attention(*matmul, context);
    if (!found) continue;
    Builder builder(graph, matmul->name());
    feed_from_projections(*found, builder, context);
    AttentionWriter(*found, builder, matmul->name()).replace_result();
  }
  graph.tidy();
  if (graph.edits() != edits) merge_duplicates(graph);
}

}  // namespace fuseline
