#include "tests/support/attention_graphs.h"

#include <limits>

#include "ops/builder.h"
#include "ops/contract.h"
#include "ops/movement.h"
#include "ops/source.h"

namespace fuseline {
namespace {

class AttentionSketch : Builder {
 public:
  AttentionSketch(Graph& graph, const AttentionForm& form) : Builder(graph), form_(form) {}

  Value* result() {
    Value* query = split_heads("q", n_, form_.group, form_.width);
    Value* key = repeated(split_heads("k", m_, 1, form_.width));
    Value* value = repeated(split_heads("v", m_, 1, form_.value_width));
    const auto scaled = [&](Value* x, AttentionForm::Scale where) {
      if (form_.scale != where) return x;
      const double scale = form_.spread / std::sqrt(form_.width);
      return cast(mul(cast(x, kFloat32), scalar(kFloat32, scale)), x->element());
    };
    using enum AttentionForm::Scale;
    Value* scores = scaled(emit(Contract{"brhqd", "brhkd", "brhqk", kFloat32},
                                {scaled(query, kOnQueries), scaled(key, kOnKeys)}),
                           kOnScores);
    if (form_.caps_scores) scores = mul(pointwise(kTanh, {div(scores, number(2))}), number(2));
    scores = with_causal_mask(with_key_mask(with_bias(scores)));
    Value* weights = emit(Softmax{}, {scores});
    if (form_.zeroes_blind_queries) {
      Value* is_blind = pointwise(kEqual, {reduce(ReduceKind::kMax, scores, {4}), hidden()});
      weights = pointwise(kSelect, {is_blind, number(0), weights});
    }
    Value* mixed = emit(Contract{"brhqk", "brhkd", "brhqd"}, {cast(weights, form_.type), value});
    mixed = reshape(transpose(mixed, {0, 1, 3, 2, 4}),
                    {batch_, rows_, n_, all_heads_ * form_.value_width});
    return form_.has_gate ? mul(mixed, input("gate", mixed->shape())) : mixed;
  }

 private:
  using enum ElementType;
  using enum PointwiseKind;

  Value* input(const char* name, Shape shape) {
    return graph().add_input(name, {form_.type, std::move(shape)});
  }
  Value* number(double value) { return scalar(kFloat32, value); }
  Value* hidden() { return number(-std::numeric_limits<double>::infinity()); }

  Value* split_heads(const char* name, const Dim& length, std::int64_t group, std::int64_t width) {
    Value* x = input(name, {batch_, rows_, length, form_.heads * group * width});
    return transpose(reshape(x, {batch_, rows_, length, form_.heads * group, width}),
                     {0, 1, 3, 2, 4});
  }

  Value* repeated(Value* x) {
    const Dim width = x->shape().back();
    return reshape(broadcast(reshape(x, {batch_, rows_, form_.heads, 1, m_, width}),
                             {batch_, rows_, form_.heads, form_.group, m_, width}),
                   {batch_, rows_, all_heads_, m_, width});
  }

  Value* with_bias(Value* scores) {
    using enum AttentionForm::Bias;
    if (form_.bias == kNone) return scores;
    const std::vector<int> order = form_.bias == kAlongKeys      ? std::vector{0, 1, 2, 3}
                                   : form_.bias == kAlongQueries ? std::vector{0, 1, 3, 2}
                                                                 : std::vector{0, 2, 3, 1};
    Value* bias = input("bias", permuted(Shape{batch_, all_heads_, n_, m_}, order));
    bias = transpose(mul(bias, scalar(form_.type, form_.spread)), inverse_permutation(order));
    return add(scores, cast(reshape(bias, {batch_, 1, all_heads_, n_, m_}), kFloat32));
  }

  Value* with_key_mask(Value* scores) {
    using enum AttentionForm::Mask;
    if (form_.mask == kNone) return scores;
    Value* mask =
        reshape(graph().add_input("mask", {kBool, {batch_, rows_, m_}}), {batch_, rows_, 1, 1, m_});
    if (form_.mask == kAdded) {
      return add(scores, mul(sub(cast(mask, kFloat32), number(1)), number(1e9)));
    }
    return pointwise(kSelect, {mask, scores, form_.mask == kSelected ? hidden() : number(-3)});
  }

  Value* with_causal_mask(Value* scores) {
    using enum AttentionForm::Causal;
    if (form_.causal == kNone) return scores;
    Value* lead = sub(emit(Iota{m_}, {}), reshape(emit(Iota{n_}, {}), {n_, 1}));
    Value* is_future = pointwise(kLess, {size(m_ - n_), lead});
    if (form_.causal == kSelected) return pointwise(kSelect, {is_future, hidden(), scores});
    return add(scores, pointwise(kSelect, {is_future, number(std::numeric_limits<float>::lowest()),
                                           number(0)}));
  }

  const AttentionForm& form_;
  std::int64_t all_heads_ = form_.heads * form_.group;
  Dim batch_ = Dim::symbol("batch");
  Dim rows_ = Dim::symbol("rows");
  Dim n_ = Dim::symbol("n");
  Dim m_ = form_.causal == AttentionForm::Causal::kAddedLowest ? n_ : Dim::symbol("m");
};

}  // namespace

Graph attention_graph(const AttentionForm& form) {
  Graph graph;
  graph.add_output("y", AttentionSketch(graph, form).result());
  graph.tidy();
  return graph;
}

}  // namespace fuseline
