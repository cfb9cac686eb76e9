#include "tests/random/random_attention.h"

#include <limits>

#include "ops/movement.h"

namespace fuseline {
namespace {

using Link = GraphBuilder::Value;

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// Queries, keys and values are [batch..., tokens, heads, width], and scores [batch..., heads,
// queries, keys].
class AttentionGenerator {
 public:
  AttentionGenerator(ModelDraft& draft, const Term& x)
      : draft_(draft),
        graph_(draft.graph()),
        x_(x),
        key_heads_(draft.pick({1, 2, 3})),
        heads_(key_heads_ * draft.pick({1, 1, 2})),
        key_width_(pick_head_width()),
        value_width_(draft.one_in(4) ? pick_head_width() : key_width_),
        memory_(pick_memory()) {}

  RandomAttention generate() && {
    const Term query = draft_.linear(x_, heads_ * key_width_);
    const Term key = draft_.linear(memory_, key_heads_ * key_width_);
    const Term value = draft_.linear(memory_, key_heads_ * value_width_);
    Term y = x_.rank() == 3 && draft_.one_in(2) ? as_one_op(query, key, value)
                                                : spelled_out(query, key, value);
    if (draft_.one_in(3)) y = draft_.either_way(draft_.near_miss() ? "Add" : "Mul", y, gate());
    if (draft_.one_in(2)) y = draft_.either_way("Add", draft_.linear(y, x_.shape.back()), x_);
    return {y, is_causal_};
  }

 private:
  std::int64_t pick_head_width() {
    return draft_.is_large() ? draft_.pick({16, 20, 32, 32, 40, 64, 128})
                             : draft_.pick({1, 5, 8, 16, 24, 32});
  }

  Term pick_memory() {
    if (!draft_.one_in(4)) return x_;
    const Size tokens = draft_.pick<Size>({"b", "n", 1, draft_.is_large() ? 300 : 7});
    return draft_.input(with_side(with_side(x_.shape, -2, tokens), -1, 8));
  }

  [[nodiscard]] Sides with_batch(const Sides& last) const {
    Sides shape(x_.shape.begin(), x_.shape.end() - 2);
    shape.insert(shape.end(), last.begin(), last.end());
    return shape;
  }
  static Size tokens_of(const Term& x) { return x.shape[x.rank() - 2]; }
  [[nodiscard]] Sides score_shape() const {
    return with_batch({heads_, tokens_of(x_), tokens_of(memory_)});
  }

  // Keeps the axes up to the tokens, and gives the rest these sizes.
  Term reshape(const Term& x, const Extents& last) {
    Extents target(x_.rank() - 1, 0);
    Sides shape(x.shape.begin(), x.shape.begin() + x_.rank() - 1);
    target.insert(target.end(), last.begin(), last.end());
    shape.insert(shape.end(), last.begin(), last.end());
    return draft_.node("Reshape", {x, draft_.integers(target)}, shape);
  }

  // Puts the last three axes in this order.
  Term reorder(const Term& x, const std::array<int, 3>& last) {
    std::vector<int> order = identity_permutation(x.rank());
    std::ranges::transform(last, order.end() - 3, [&](int axis) { return x.rank() - 3 + axis; });
    return draft_.node("Transpose", {x}, permuted(x.shape, order),
                       {{"perm", Extents(order.begin(), order.end())}});
  }

  // Splits the heads of keys or values, and repeats each for the queries' heads that share it.
  Term shared_heads(const Term& x, std::int64_t width) {
    const std::int64_t group = heads_ / key_heads_;
    if (group == 1) return reshape(x, {heads_, width});
    const Term single = reshape(x, {key_heads_, 1, width});
    const Term repeated = draft_.node("Expand", {single, draft_.integers({group, 1})},
                                      with_side(single.shape, -2, group));
    return reshape(repeated, {heads_, width});
  }

  Term gate() { return draft_.unary("Sigmoid", draft_.linear(x_, heads_ * value_width_)); }

  Term as_one_op(const Term& query, const Term& key, const Term& value) {
    is_causal_ = draft_.one_in(2);
    Attributes attributes = {
        {"q_num_heads", heads_}, {"kv_num_heads", key_heads_}, {"is_causal", is_causal_ ? 1 : 0}};
    if (draft_.one_in(4)) attributes.emplace_back("scale", 0.3);
    if (draft_.one_in(4)) attributes.emplace_back("softcap", 2.0);
    std::vector<Term> operands = {query, key, value};
    if (draft_.one_in(2)) {
      const Term mask = draft_.input(with_side(score_shape(), 1, draft_.pick<Size>({1, heads_})));
      operands.push_back(draft_.one_in(2) ? mask : Term{mostly_true(mask), {}});
    }
    return draft_.node("Attention", operands, with_side(x_.shape, -1, heads_ * value_width_),
                       attributes);
  }

  Term spelled_out(const Term& query, const Term& key, const Term& value) {
    Term scores =
        scaled_products(reshape(query, {heads_, key_width_}), shared_heads(key, key_width_));
    using Change = Term (AttentionGenerator::*)(const Term&);
    for (int changes = draft_.below(4); changes > 0; --changes) {
      scores = (this->*draft_.pick<Change>(
                           {&AttentionGenerator::add_bias, &AttentionGenerator::add_pair_bias,
                            &AttentionGenerator::mask, &AttentionGenerator::mask_by_position,
                            &AttentionGenerator::bend}))(scores);
    }
    const Term weights = weights_of(scores);
    const Term values = shared_heads(value, value_width_);
    const Sides shape = with_batch({tokens_of(x_), heads_, value_width_});
    Term y;
    if (draft_.one_in(3)) {
      y = draft_.node("Einsum", {weights, values}, shape, {{"equation", "...hqk,...khd->...qhd"}});
    } else {
      y = draft_.node("MatMul", {weights, reorder(values, {1, 0, 2})},
                      with_side(weights.shape, -1, value_width_));
      y = reorder(y, {1, 0, 2});
    }
    if (draft_.one_in(6)) y = draft_.either_way("Mul", y, reshape(gate(), {heads_, value_width_}));
    return reshape(y, {heads_ * value_width_});
  }

  Term times(const Term& x, double factor) {
    return draft_.one_in(2) ? draft_.binary("Div", x, draft_.scalar(1 / factor))
                            : draft_.either_way("Mul", x, draft_.scalar(factor));
  }

  // The scale stands on the queries, on the keys, on both or on the products.
  Term scaled_products(Term query, Term key) {
    const double scale = 1 / std::sqrt(key_width_);
    const int place = draft_.below(4);
    if (place == 0 || place == 2) query = times(query, place == 2 ? std::sqrt(scale) : scale);
    if (place == 1 || place == 2) key = times(key, place == 2 ? std::sqrt(scale) : scale);
    const Term products =
        draft_.one_in(3)
            ? draft_.node("Einsum", {query, key}, score_shape(),
                          {{"equation", "...qhd,...khd->...hqk"}})
            : draft_.node("MatMul", {reorder(query, {1, 0, 2}), reorder(key, {1, 2, 0})},
                          score_shape());
    return place == 3 ? times(products, scale) : products;
  }

  // An input that broadcasts to the scores. It may lie along the queries.
  Term side_input() {
    Sides shape = score_shape();
    for (Size& size : shape) size = draft_.one_in(3) ? Size(1) : size;
    if (!draft_.one_in(4)) return draft_.input(shape);
    std::swap(shape.back(), shape[shape.size() - 2]);
    return reorder(draft_.input(shape), {0, 2, 1});
  }

  Link mostly_true(const Term& x) {
    return graph_.node("Greater", {x.value, draft_.scalar(-0.7).value});
  }

  Term add_bias(const Term& scores) { return draft_.either_way("Add", scores, side_input()); }

  // As in triangle attention: one projection of the pairs, which all their rows share.
  Term add_pair_bias(const Term& scores) {
    if (x_.rank() != 4 || x_.shape[1] != x_.shape[2] || tokens_of(memory_) != tokens_of(x_)) {
      return add_bias(scores);
    }
    const Term projected = draft_.linear(x_, heads_);
    const Term bias =
        draft_.one_in(2) ? reorder(projected, {2, 0, 1}) : reorder(projected, {2, 1, 0});
    return draft_.either_way(
        "Add", scores,
        draft_.node("Unsqueeze", {bias, draft_.integers({1})}, with_side(scores.shape, 1, 1)));
  }

  // Replaces the scores that are not kept, or adds a bias that swallows them.
  Term keep(const Term& scores, const Link& is_kept) {
    const Term low = draft_.scalar(
        draft_.pick<double>({kHidden, kHidden, -1e9, std::numeric_limits<float>::lowest()}));
    if (draft_.one_in(3)) {
      return draft_.node("Where", {{graph_.node("Not", {is_kept}), {}}, low, scores}, scores.shape);
    }
    if (draft_.one_in(2)) return draft_.node("Where", {{is_kept, {}}, scores, low}, scores.shape);
    const Link bias = graph_.node("Where", {is_kept, draft_.scalar(0).value, low.value});
    return draft_.either_way("Add", scores, {bias, {}});
  }

  Term mask(const Term& scores) { return keep(scores, mostly_true(side_input())); }

  Link integer(std::int64_t value) { return graph_.node("Squeeze", {graph_.integers({value})}); }
  Link token_count(const Term& x) {
    return graph_.node("Gather", {graph_.node("Shape", {x.value}), integer(x.rank() - 2)});
  }
  Link positions(const Term& x, std::int64_t other_axis) {
    const Link range = graph_.node("Range", {integer(0), token_count(x), integer(1)});
    return graph_.node("Unsqueeze", {range, graph_.integers({other_axis})});
  }

  // A causal mask, or as a near miss its opposite.
  Term mask_by_position(const Term& scores) {
    is_causal_ = true;
    const bool is_opposite = draft_.near_miss();
    const Link offset = draft_.one_in(3)
                            ? graph_.node("Sub", {token_count(memory_), token_count(x_)})
                            : integer(draft_.pick({0, 0, 0, 2, -1}));
    if (draft_.one_in(3)) {
      const Link sides = graph_.node("Shape", {scores.value}, {{"start", -2}});
      const Link ones = graph_.node("Expand", {draft_.scalar(1).value, sides});
      const Link triangle = graph_.node("Trilu", {ones, offset}, {{"upper", is_opposite ? 1 : 0}});
      return keep(scores, graph_.node("Greater", {triangle, draft_.scalar(0).value}));
    }
    const Link last = graph_.node("Add", {positions(x_, 1), offset});
    const Link key = positions(memory_, 0);
    if (draft_.one_in(2)) {
      return keep(scores, graph_.node(is_opposite ? "Less" : "GreaterOrEqual", {last, key}));
    }
    return keep(scores,
                graph_.node("Not", {graph_.node(is_opposite ? "Less" : "Greater", {key, last})}));
  }

  // A soft cap, a penalty on distance, or as a near miss something that looks along a whole row.
  Term bend(const Term& scores) {
    if (draft_.near_miss()) {
      return draft_.binary("Mul", scores,
                           draft_.unary("Sigmoid", draft_.reduce("ReduceMax", scores, -1)));
    }
    if (draft_.one_in(2)) return times(draft_.unary("Tanh", times(scores, 0.5)), 2);
    const Link distance =
        graph_.node("Abs", {graph_.node("Sub", {positions(x_, 1), positions(memory_, 0)})});
    const Link real = graph_.node("CastLike", {distance, scores.value});
    const Link slopes = graph_.node("Abs", {draft_.weight({heads_, 1, 1}, 100).value});
    return draft_.binary("Sub", scores, {graph_.node("Mul", {real, slopes}), {}});
  }

  Term weights_of(const Term& scores) {
    const int axis = draft_.one_in(16) ? -2 : -1;
    Term weights = draft_.node("Softmax", {scores}, scores.shape, {{"axis", axis}});
    if (draft_.one_in(3)) {
      const Term is_nan = {graph_.node("IsNaN", {weights.value}), {}};
      const Term instead = draft_.scalar(draft_.near_miss() ? 1 : 0);
      weights = draft_.node("Where", {is_nan, instead, weights}, scores.shape);
    }
    return draft_.one_in(16) ? draft_.either_way("Mul", weights, side_input()) : weights;
  }

  ModelDraft& draft_;
  GraphBuilder& graph_;
  Term x_;
  std::int64_t key_heads_;
  std::int64_t heads_;
  std::int64_t key_width_;
  std::int64_t value_width_;
  Term memory_;  // What the keys and values are projected from.
  bool is_causal_ = false;
};

}  // namespace

RandomAttention random_attention(ModelDraft& draft, const Term& x) {
  return AttentionGenerator(draft, x).generate();
}

}  // namespace fuseline
