#include "passes/attention/spelling.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "ops/contract.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "passes/match.h"

namespace fuseline {
namespace {

// Ends the search for an attention that is nearly there.
struct NearMiss {
  std::string reason;
};

bool renames_axes(const Node* node) {
  return node != nullptr && (node->as<Reshape>() != nullptr || node->as<Transpose>() != nullptr ||
                             node->as<Broadcast>() != nullptr);
}

bool is_real_cast(const Value* value) {
  return value->defined_by<Cast>() != nullptr && is_real(value->element()) &&
         is_real(value->source()->element());
}

// The operand of `value`, if that is it times a finite constant, which then joins `scale`.
Value* without_factor(const Value* value, double& scale) {
  const bool divides = is_pointwise(value, PointwiseKind::kDiv);
  if (!is_real(value->element()) || (!divides && !is_pointwise(value, PointwiseKind::kMul))) {
    return nullptr;
  }
  const int side = !divides && scalar_of(value->source(0)) ? 0 : 1;
  const double factor = scalar_of(value->source(side)).value_or(0);
  if (!std::isnormal(static_cast<float>(factor))) return nullptr;
  scale *= divides ? 1 / factor : factor;
  return value->source(1 - side);
}

// Whether a kernel can afford this op for every score, where once for each key would do.
bool is_cheap(const Node& node) {
  using enum PointwiseKind;
  constexpr std::array kCheap = {kAdd,  kSub, kMul, kNeg, kMin,         kMax,   kEqual,
                                 kLess, kNot, kAnd, kOr,  kLessOrEqual, kSelect};
  const auto* pointwise = node.as<Pointwise>();
  return pointwise == nullptr || std::ranges::count(kCheap, pointwise->kind) > 0;
}

// Whether `value` is a small mask of two conditions that several layers add to their scores. With a
// finite penalty it cannot be taken apart, so it is best made once and read as a bias.
bool is_shared_joint_mask(const Value* value) {
  constexpr std::int64_t kMostElements = 1 << 24;
  const Dim count = element_count(value->shape());
  const auto is_finite = [&](int side) {
    return std::isfinite(scalar_of(value->source(side)).value_or(NAN));
  };
  return is_pointwise(value, PointwiseKind::kSelect) && !value->has_one_use() &&
         is_pointwise(value->source(0), PointwiseKind::kAnd) && is_finite(1) && is_finite(2) &&
         count.is_constant() && count.constant() <= kMostElements;
}

// All that follows from the products before the next matmul.
struct ScoreRegion {
  explicit ScoreRegion(const Node& products) {
    constexpr std::size_t kMostValues = 48;
    for (Values pending = {products.result()}; !pending.empty();) {
      const Value* value = pending.back();
      pending.pop_back();
      if (!values.insert(value).second) continue;
      escapes |= value->is_output() || values.size() > kMostValues;
      for (Node* user : values.size() > kMostValues ? Users() : value->users()) {
        const auto* softmax = user->as<Softmax>();
        if (user->as<Contract>() != nullptr) {
          matmuls.push_back(user);
        } else if (is_elementwise(*user) || renames_axes(user) || user->as<Reduce>() != nullptr ||
                   (softmax != nullptr && !softmax->logarithm)) {
          has_softmax |= softmax != nullptr;
          pending.push_back(user->result());
        } else {
          escapes = true;
        }
      }
    }
  }

  absl::flat_hash_set<const Value*> values;
  std::vector<const Node*> matmuls;
  bool has_softmax = false;
  bool escapes = false;
};

class AttentionFinder {
 public:
  AttentionFinder(const Node& products, const ScoreRegion& region)
      : products_(products), region_(region) {}

  AttentionSpelling find(std::int64_t most_width) && {
    if (region_.escapes || region_.matmuls.size() > 1) {
      throw NearMiss{"its scores or its weights are needed elsewhere too"};
    }
    follow_plain_products();
    const Node& mixing = *region_.matmuls.front();
    const AttentionTerm scores = through_softmax(label_mixing(mixing));
    score_axes_ = scores.labels;
    found_.scores = trace(scores, 0);
    for (const AxisRun* run : {&found_.key_width, &found_.value_width}) {
      const Dim width = axes_.shape_of({*run}).front();
      if (!width.is_constant()) throw NearMiss{"the width of its heads is not fixed"};
      if (width.constant() > most_width) {
        throw NearMiss{absl::StrCat("its heads are wider than ", most_width)};
      }
    }
    found_.query = stored(without_factors(found_.query));
    found_.key = stored(without_factors(found_.key));
    found_.value = stored(found_.value);
    follow_result();
    found_.batch = axes_.leaves(score_axes_);
    std::erase_if(found_.batch,
                  [&](int axis) { return axes_.has({found_.queries, found_.keys}, {axis}); });
    return std::move(found_);
  }

 private:
  [[nodiscard]] bool is_score(const Value* value) const { return region_.values.contains(value); }

  // The products stay plain through casts, constant factors and changes of shape.
  void follow_plain_products() {
    for (const Value* value = products_.result();;) {
      plain_.insert(value);
      if (!value->has_one_use()) return;
      value = value->users().front()->result();
      if (!renames_axes(value->producer()) && !is_real_cast(value) &&
          without_factor(value, found_.scale) == nullptr) {
        return;
      }
    }
  }

  // Gives the operands of a matmul the labels of its result, and one new axis, which is `summed`.
  std::array<AttentionTerm, 2> label_operands(const Node& node, const AxisLabels& result,
                                              AxisRun& summed) {
    const Contract& op = *node.as<Contract>();
    if (op.is_scaled() || !is_real(node.result()->element()) ||
        std::ranges::count(node.operands(), ElementType::kFloat64, &Value::element) > 0) {
      throw NearMiss{absl::StrCat("its type is ", name_of(node.operand(0)->element()))};
    }
    std::map<char, AxisRun> runs;
    for (std::size_t axis = 0; axis < result.size(); ++axis) runs[op.result[axis]] = result[axis];
    AxisLabels sums;
    for (const char letter : op.summed()) {
      sums.push_back(runs[letter] = axes_.add(node.operand(0)->shape()[op.lhs.find(letter)]));
    }
    summed = one_axis(axes_.leaves(sums));
    std::array<AttentionTerm, 2> terms = {{{node.operand(0)}, {node.operand(1)}}};
    for (const char letter : op.lhs) terms[0].labels.push_back(runs[letter]);
    for (const char letter : op.rhs) terms[1].labels.push_back(runs[letter]);
    return terms;
  }

  AxisRun one_axis(AxisRun run) {
    if (run.size() != 1) throw NearMiss{"its keys or its channels are not one axis, longer than 1"};
    axes_.keep_whole(run);
    return run;
  }

  // Names the axes of the second matmul, and returns its weights.
  AttentionTerm label_mixing(const Node& mixing) {
    found_.result.value = mixing.result();
    for (const Dim& size : mixing.result()->shape()) {
      found_.result.labels.push_back(axes_.add(size));
    }
    auto operands = label_operands(mixing, found_.result.labels, found_.keys);
    if (is_score(operands[1].value)) std::swap(operands[0], operands[1]);
    found_.value = operands[1];
    AxisRun width = axes_.leaves(found_.value.labels);
    std::erase_if(width, [&](int axis) { return axes_.has(operands[0].labels, {axis}); });
    found_.value_width = one_axis(width);
    return operands[0];
  }

  void label_products(const AxisLabels& labels) {
    if (found_.key.value != nullptr) {
      if (axes_.leaves(labels) == axes_.leaves(product_axes_)) return;
      throw NearMiss{"its scores are combined with their own transpose"};
    }
    product_axes_ = labels;
    auto operands = label_operands(products_, labels, found_.key_width);
    if (found_.varies_by_key(operands[0])) std::swap(operands[0], operands[1]);
    found_.query = operands[0];
    found_.key = operands[1];
    if (found_.varies_by_key(found_.query)) throw NearMiss{"its queries differ from key to key"};
    // Any other such axis, like that of the heads in a group, is one of the batch.
    for (const int axis : axes_.leaves(score_axes_)) {
      if (!axes_.has(found_.key.labels, {axis}) && !axes_.has(found_.value.labels, {axis})) {
        found_.queries = {axis};
      }
    }
    axes_.keep_whole(found_.queries);
  }

  std::optional<AttentionTerm> operand_of(const AttentionTerm& term, Value* operand) {
    auto labels = axes_.of_operand(*term.value->producer(), operand, term.labels);
    if (!labels) return std::nullopt;
    return AttentionTerm{operand, std::move(*labels)};
  }

  // The operand of `term` that depends on the products.
  AttentionTerm score_operand(const AttentionTerm& term) {
    const Values& operands = term.value->producer()->operands();
    auto operand = operand_of(
        term, *std::ranges::find_if(operands, [&](const Value* value) { return is_score(value); }));
    if (!operand) throw NearMiss{"a Reshape mixes the queries or the keys of its scores"};
    return *operand;
  }

  AttentionTerm through_softmax(AttentionTerm weights) {
    while (weights.value->defined_by<Softmax>() == nullptr) {
      const BlindQueries blind = blind_queries_of(weights.value);
      if (blind != BlindQueries::kNone) {
        found_.blind = std::max(found_.blind, blind);
        weights.value = weights.value->source(2);
      } else if (renames_axes(weights.value->producer()) || is_real_cast(weights.value)) {
        weights = score_operand(weights);
      } else {
        throw NearMiss{absl::StrCat(weights.value->producer()->op().name(),
                                    " comes between its Softmax and its second matmul")};
      }
    }
    if (weights.labels.back() != found_.keys) {
      throw NearMiss{"its second matmul does not sum along the axis of the Softmax"};
    }
    if (weights.value->element() == ElementType::kFloat64) throw NearMiss{"its type is float64"};
    // Softmax subtracts the maximum itself.
    using namespace match;
    Value* scores = weights.value->source();
    Value* x = nullptr;
    matches(scores, op(PointwiseKind::kSub, {bind(x), row_reduction(ReduceKind::kMax, bind(x))}));
    return {x != nullptr ? x : scores, weights.labels};
  }

  // Goes back through changes of shape for as long as the axes can be followed.
  AttentionTerm stored(AttentionTerm term) {
    while (renames_axes(term.value->producer())) {
      auto source = operand_of(term, term.value->source());
      if (!source) break;
      term = std::move(*source);
    }
    return term;
  }

  // The same through constant factors, and through casts that the matmul has no need of.
  AttentionTerm without_factors(AttentionTerm term) {
    const ElementType type = term.value->element();
    AttentionTerm best = term;
    for (double scale = found_.scale;;) {
      term = stored(std::move(term));
      if (term.value->element() == type || term.value->element() == found_.value.value->element()) {
        best = term;
        found_.scale = scale;
      }
      Value* next =
          is_real_cast(term.value) ? term.value->source() : without_factor(term.value, scale);
      if (next == nullptr) return best;
      term.value = next;
    }
  }

  // Builds the tree of elementwise ops that the fusion computes for `term`.
  AttentionTerm trace(AttentionTerm term, int depth) {
    constexpr int kDeepestSideValue = 12;
    if (is_score(term.value)) return trace_score(std::move(term));
    term = stored(std::move(term));
    const Node* node = term.value->producer();
    if (node == nullptr || !is_elementwise(*node) || depth == kDeepestSideValue || --budget_ < 0) {
      return term;
    }
    for (Value* operand : node->operands()) {
      term.operands.push_back(trace(*operand_of(term, operand), depth + 1));
    }
    const std::size_t rank = axes_.leaves(term.labels).size();
    term.is_expanded = std::ranges::all_of(term.operands,
                                           [&](const AttentionTerm& operand) {
                                             return axes_.leaves(operand.labels).size() < rank;
                                           }) ||
                       std::ranges::any_of(term.operands, &AttentionTerm::is_expanded);
    if (!is_worth_computing(term)) term = {term.value, term.labels};
    return term;
  }

  // A dense value is better read than computed, unless that would take far more memory.
  [[nodiscard]] bool is_worth_computing(const AttentionTerm& term) const {
    const Node& node = *term.value->producer();
    if (!found_.is_dense(term)) return is_cheap(node);
    if (is_shared_joint_mask(term.value)) return false;
    const bool widens = node.as<Cast>() != nullptr &&
                        size_of(term.value->element()) > size_of(node.operand(0)->element());
    const bool adds_mask = is_pointwise(term.value, PointwiseKind::kAdd) &&
                           std::ranges::any_of(term.operands, [&](const AttentionTerm& operand) {
                             return found_.varies_by_key(operand) && !found_.is_dense(operand);
                           });
    return term.is_expanded || widens || adds_mask;
  }

  AttentionTerm trace_score(AttentionTerm term) {
    const Node& node = *term.value->producer();
    if (&node == &products_) {
      label_products(term.labels);
      term.is_score = true;
      return term;
    }
    if (plain_.contains(term.value) || renames_axes(&node)) return trace_score(score_operand(term));
    if (!is_elementwise(node) || term.value->element() == ElementType::kFloat64 || --budget_ < 0) {
      throw NearMiss{absl::StrCat(node.op().name(), " comes between its first matmul and Softmax")};
    }
    term.is_score = true;
    term.operands.resize(node.operands().size());
    // The products come first, since they say which axis the queries are.
    for (const bool scores : {true, false}) {
      for (int i = 0; i < std::ssize(term.operands); ++i) {
        if (is_score(node.operand(i)) != scores) continue;
        term.operands[i] = trace(*operand_of(term, node.operand(i)), 0);
      }
    }
    return term;
  }

  // Goes on through changes of shape and one gate.
  void follow_result() {
    AttentionTerm& result = found_.result;
    while (result.value->has_one_use() && !result.value->is_output()) {
      const Node& user = *result.value->users().front();
      std::optional<AxisLabels> labels;
      if (user.as<Reshape>() != nullptr) {
        labels = axes_.regroup(result.labels, user.result()->shape());
      } else if (const auto* transpose = user.as<Transpose>()) {
        labels = permuted(result.labels, transpose->permutation);
      } else if (!found_.gate && is_pointwise(user.result(), PointwiseKind::kMul)) {
        Value* gate = user.operand(user.operand(0) == result.value ? 1 : 0);
        if (gate->type() != result.value->type()) return;
        found_.gate = stored({gate, *(labels = result.labels)});
      }
      if (!labels) return;
      result = {user.result(), std::move(*labels)};
    }
  }

  const Node& products_;
  const ScoreRegion& region_;
  AttentionSpelling found_;
  NamedAxes& axes_ = found_.axes;
  absl::flat_hash_set<const Value*> plain_;
  AxisLabels score_axes_;
  AxisLabels product_axes_;
  int budget_ = 256;  // Of terms, since a tree repeats what the graph shares.
};

}  // namespace

std::optional<AttentionSpelling> find_attention(const Node& products, PassContext& context) {
  const ScoreRegion region(products);
  if (!region.has_softmax || region.matmuls.empty()) return std::nullopt;
  if (element_count(products.result()->shape()) == 0) return std::nullopt;
  try {
    return AttentionFinder(products, region).find(context.capabilities.most_attention_width);
  } catch (const NearMiss& miss) {
    context.remark(products, "not fused as attention: " + miss.reason);
    return std::nullopt;
  }
}

}  // namespace fuseline
