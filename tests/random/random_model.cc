#include "tests/random/random_model.h"

#include <cmath>

#include "ops/movement.h"
#include "tests/random/model_draft.h"
#include "tests/random/random_attention.h"

namespace fuseline {
namespace {

class ModelGenerator : public ModelDraft {
 public:
  using ModelDraft::ModelDraft;

  Model generate() && {
    Term x = first_input();
    for (int steps = 1 + below(5); steps > 0; --steps) x = any_motif(x);
    return finish(x);
  }

  AttentionModel generate_attention() && {
    Term x = first_input();
    if (one_in(2)) x = normalization(x);
    const RandomAttention attention = random_attention(*this, x);
    return {finish(one_in(4) ? any_motif(attention.result) : attention.result),
            attention.is_causal};
  }

 private:
  Term first_input() {
    const Size width = pick_width();
    return input(pick<Sides>({{"b", "n", "n", width},
                              {"b", "n", "n", width},
                              {"n", "b", width},
                              {"n", width},
                              {"b", 4, "n", width}}));
  }

  Term any_motif(const Term& x) {
    using Motif = Term (ModelGenerator::*)(const Term&);
    return (this->*pick<Motif>({&ModelGenerator::activation, &ModelGenerator::combination,
                                &ModelGenerator::normalization, &ModelGenerator::dense_layer,
                                &ModelGenerator::transition, &ModelGenerator::triangle,
                                &ModelGenerator::reduction, &ModelGenerator::movement,
                                &ModelGenerator::recurrence, &ModelGenerator::channel_layer}))(x);
  }

  Term activation(const Term& x) {
    if (one_in(4)) {  // SiLU, spelled out.
      const Term gate = unary("Sigmoid", same_or_near_miss(x));
      return either_way("Mul", x, gate);
    }
    if (one_in(4)) {  // GELU, spelled out.
      const Term erf = unary("Erf", binary("Div", x, scalar(near_miss() ? 1.5 : std::sqrt(2.0))));
      const Term gate = either_way("Add", erf, scalar(near_miss() ? 2 : 1));
      const Term product = either_way("Mul", same_or_near_miss(x), gate);
      return either_way("Mul", product, scalar(near_miss() ? 0.6 : 0.5));
    }
    return unary(pick({"Relu", "Sigmoid", "Tanh", "Gelu", "Neg", "Abs", "Softplus"}), x);
  }

  Term combination(const Term& x) {
    const char* op = pick({"Add", "Add", "Sub", "Mul", "Mul", "Max"});
    if (one_in(2)) return either_way(op, x, earlier_like(x));
    Sides shape(x.shape.begin() + pick_axis(x), x.shape.end());
    for (Size& size : shape) size = one_in(2) ? Size(1) : size;
    return either_way(op, x, weight(shape));
  }

  Term normalization(const Term& x) {
    // Over a short axis, or an open one that may be, it would only magnify rounding errors.
    const bool is_long = is_fixed(x.shape.back()) && fixed(x.shape.back()) > 4;
    const int axis = last_axis_or_near_miss(x);
    const double epsilon = is_long && axis == x.rank() - 1 ? pick({1e-3, 1e-2}) : 0.5;
    const Sides row = {x.shape.back()};
    if (one_in(2) && axis == x.rank() - 1) {
      return node("LayerNormalization", {x, weight(row), weight(row)}, x.shape,
                  {{"epsilon", epsilon}});
    }
    const Term centered =
        one_in(4) ? x : binary("Sub", x, reduce("ReduceMean", same_or_near_miss(x), axis));
    const Term square = one_in(2) ? binary("Pow", centered, scalar(near_miss() ? 4 : 2))
                                  : binary("Mul", centered, centered);
    const Term variance = reduce(near_miss() ? "ReduceSum" : "ReduceMean", square, axis);
    const Term deviation = unary("Sqrt", either_way("Add", variance, scalar(epsilon)));
    const Term scaled = binary("Div", same_or_near_miss(centered), deviation);
    return one_in(3) ? scaled : either_way("Mul", scaled, weight(row));
  }

  Term dense_layer(const Term& x) {
    const Term y = linear(x, pick_width());
    return one_in(2) ? y : activation(y);
  }

  Term slice(const Term& x, int axis, std::int64_t start, std::int64_t step, std::int64_t size) {
    return node(
        "Slice",
        {x, integers({start}), integers({start + size * step}), integers({axis}), integers({step})},
        with_side(x.shape, axis, size));
  }

  // A value times its gate: from two products, or from the halves or alternate channels of one.
  Term gated(const Term& x, std::int64_t width, bool sigmoid) {
    std::vector<Term> parts;
    if (one_in(3)) {
      const Term packed = linear(x, 2 * width);
      const std::int64_t step = pick({1, 2});
      parts = {slice(packed, -1, 0, step, width),
               slice(packed, -1, step == 1 ? width : 1, step, width)};
    } else {
      parts = {linear(x, width), linear(same_or_near_miss(x), width)};
    }
    const Term gate = sigmoid && !near_miss() ? unary("Sigmoid", parts[1]) : activation(parts[1]);
    return either_way(near_miss() ? "Add" : "Mul", parts[0], gate);
  }

  Term transition(const Term& x) {
    const Term z = normalization(x);
    const Term y = linear(gated(z, pick_width(), false), x.shape.back());
    return one_in(2) ? y : either_way("Add", y, x);
  }

  Term triangle(const Term& x) {
    if (x.rank() != 4 || x.shape[1] != x.shape[2]) return transition(x);
    const std::int64_t hidden = pick_width();
    const Term z = normalization(x);
    const int mask_axis = last_axis_or_near_miss(x);
    const Term mask = input(with_side(with_side(x.shape, -1, 1), mask_axis, 1));
    const auto side = [&] {
      const Term value = gated(z, hidden, true);
      return near_miss() ? value : either_way("Mul", value, mask);
    };
    const Term a = side();
    const Term b = near_miss() ? a : side();
    const char* equation = near_miss() ? pick({"bikh,bkjh->bijh", "bikh,bjkh->bjih"})
                                       : pick({"bikh,bjkh->bijh", "bkih,bkjh->bijh"});
    const Term t = normalization(node("Einsum", {a, b}, a.shape, {{"equation", equation}}));
    if (one_in(2)) {
      const Term gate = unary("Sigmoid", linear(z, hidden));
      return linear(either_way("Mul", t, gate), x.shape.back());
    }
    const Term gate = unary("Sigmoid", linear(z, x.shape.back()));
    return either_way("Add", either_way("Mul", linear(t, x.shape.back()), gate), x);
  }

  Term reduction(const Term& x) {
    const int axis = pick_axis(x);
    if (one_in(3)) return node(pick({"Softmax", "LogSoftmax"}), {x}, x.shape, {{"axis", axis}});
    const Term reduced =
        reduce(pick({"ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"}), x, axis);
    return one_in(3) ? reduced : either_way(pick({"Add", "Mul"}), earlier_like(x), reduced);
  }

  Term movement(const Term& x) {
    const int axis = pick_axis(x);
    if (is_fixed(x.shape[axis]) && one_in(2)) {
      const std::int64_t size = fixed(x.shape[axis]);
      if (size > 3 && one_in(2)) return slice(x, axis, 1, pick({1, 2}), size / 2 - 1);
      return node("Concat", {x, earlier_like(x)}, with_side(x.shape, axis, 2 * size),
                  {{"axis", axis}});
    }
    std::vector<int> order = identity_permutation(x.rank());
    std::swap(order[axis], order[pick_axis(x)]);
    return node("Transpose", {x}, permuted(x.shape, order),
                {{"perm", Extents(order.begin(), order.end())}});
  }

  Term recurrence(const Term& x) {
    if (x.rank() != 3 || !is_fixed(x.shape.back())) return triangle(x);
    Term sequence = x;
    std::int64_t hidden = is_large() ? pick({20, 100, 128, 256, 300}) : pick({8, 32, 64});
    bool is_lstm = one_in(2);
    for (int layers = 1 + below(3); layers > 0; --layers) {
      if (near_miss()) is_lstm = !is_lstm;
      if (near_miss()) hidden += 3;
      const std::int64_t rows = (is_lstm ? 4 : 3) * hidden;
      const Size from = sequence.shape.back();
      Attributes attributes = {{"hidden_size", hidden},
                               {"direction", near_miss() ? "reverse" : "forward"}};
      if (!is_lstm) attributes.emplace_back("linear_before_reset", near_miss() ? 0 : 1);
      const Term states = node(is_lstm ? "LSTM" : "GRU",
                               {sequence, weight({1, rows, from}, fixed(from)),
                                weight({1, rows, hidden}, hidden), weight({1, 2 * rows}, 4)},
                               {x.shape[0], 1, x.shape[1], hidden}, attributes);
      sequence = node("Squeeze", {states, integers({1})}, with_side(x.shape, -1, hidden));
      if (near_miss()) sequence = activation(sequence);
    }
    return sequence;
  }

  // A convolution or a BatchNorm over axis 1.
  Term channel_layer(const Term& x) {
    if (x.rank() != 4 || !is_fixed(x.shape[1])) return dense_layer(x);
    const Size channels = x.shape[1];
    Term y = x;
    if (one_in(2)) {
      y = node("Conv", {x, weight({channels, channels, 3, 3}, 9 * fixed(channels))}, x.shape,
               {{"pads", {1, 1, 1, 1}}});
    }
    const Sides row = {channels};
    const Term variance = {graph().node("Exp", {weight(row).value}), row};
    y = node("BatchNormalization", {y, weight(row), weight(row), weight(row), variance}, x.shape);
    return one_in(2) ? y : activation(y);
  }
};

}  // namespace

Model random_model(std::uint64_t seed, ModelScale scale) {
  return ModelGenerator(seed, scale).generate();
}

AttentionModel random_attention_model(std::uint64_t seed, ModelScale scale) {
  return ModelGenerator(seed, scale).generate_attention();
}

}  // namespace fuseline
