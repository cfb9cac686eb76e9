#include "tests/random/random_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "fuseline/graph_builder.h"
#include "graph/host_tensor.h"
#include "ops/movement.h"
#include "tools/conformance/inputs.h"

namespace fuseline {
namespace {

using Size = GraphBuilder::Size;
using Sides = std::vector<Size>;
using Attributes = std::vector<GraphBuilder::Attribute>;

struct Term {
  GraphBuilder::Value value;
  Sides shape;

  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }
};

bool is_fixed(const Size& size) { return std::holds_alternative<std::int64_t>(size); }
std::int64_t fixed(const Size& size) { return std::get<std::int64_t>(size); }

Sides with_side(Sides shape, int axis, const Size& size) {
  shape[axis < 0 ? shape.size() + axis : axis] = size;
  return shape;
}

// Each draw is a statement of its own or an item of a braced list, so that their order is defined.
class ModelGenerator {
 public:
  ModelGenerator(std::uint64_t seed, ModelScale scale)
      : random_(seed), is_large_(scale == ModelScale::kLarge) {}

  Model generate() && {
    const Size width = pick_width();
    Term x = input(pick<Sides>({{"b", "n", "n", width},
                                {"b", "n", "n", width},
                                {"n", "b", width},
                                {"n", width},
                                {"b", 4, "n", width}}));
    using Motif = Term (ModelGenerator::*)(const Term&);
    for (int steps = 1 + below(5); steps > 0; --steps) {
      x = (this->*pick<Motif>({&ModelGenerator::activation, &ModelGenerator::combination,
                               &ModelGenerator::normalization, &ModelGenerator::dense_layer,
                               &ModelGenerator::transition, &ModelGenerator::triangle,
                               &ModelGenerator::reduction, &ModelGenerator::movement,
                               &ModelGenerator::recurrence, &ModelGenerator::channel_layer}))(x);
    }
    graph_.output("y", x.value);
    for (int extra = pick({0, 0, 0, 1, 2}); extra > 0; --extra) {
      graph_.output(absl::StrCat("inner", extra), terms_[below(std::ssize(terms_))].value);
    }
    return value_or_throw(graph_.build());
  }

 private:
  int below(std::int64_t limit) { return static_cast<int>(random_() % limit); }
  bool one_in(int odds) { return below(odds) == 0; }
  bool near_miss() { return one_in(8); }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }
  std::int64_t pick_width() {
    return is_large_ ? pick({7, 33, 64, 96, 100, 128, 128, 192, 256, 257, 384})
                     : pick({5, 8, 24, 32, 64, 64, 128});
  }
  int pick_axis(const Term& x) { return below(x.rank()); }
  int last_axis_or_near_miss(const Term& x) { return near_miss() ? pick_axis(x) : x.rank() - 1; }

  Term node(const char* op, const std::vector<Term>& operands, const Sides& shape,
            const Attributes& attributes = {}) {
    std::vector<GraphBuilder::Value> values;
    for (const Term& operand : operands) values.push_back(operand.value);
    return terms_.emplace_back(Term{graph_.node(op, values, attributes), shape});
  }
  Term unary(const char* op, const Term& x) { return node(op, {x}, x.shape); }
  // `b` broadcasts to `a`.
  Term binary(const char* op, const Term& a, const Term& b) { return node(op, {a, b}, a.shape); }
  Term either_way(const char* op, const Term& a, const Term& b) {
    return one_in(2) ? binary(op, a, b) : node(op, {b, a}, a.shape);
  }

  Term input(const Sides& shape) {
    return terms_.emplace_back(
        Term{graph_.input(absl::StrCat("x", inputs_++), ElementType::kFloat32, shape), shape});
  }
  Term integers(const Extents& values) { return {graph_.integers(values), {}}; }
  Term scalar(double value) {
    return {graph_.constant(tensor_of_reals(ElementType::kFloat32, {}, {&value, 1})), {}};
  }
  Term weight(const Sides& shape, double fan_in = 1) {
    if (!std::ranges::all_of(shape, is_fixed) || one_in(30)) {
      return binary("Mul", input(shape), scalar(1 / std::sqrt(fan_in)));
    }
    Extents extents;
    for (const Size& size : shape) extents.push_back(fixed(size));
    return {graph_.constant(
                random_tensor(ElementType::kFloat32, extents, random_(), 1 / std::sqrt(fan_in))),
            shape};
  }
  // `x`, or as a near miss another value of its shape.
  Term same_or_near_miss(const Term& x) { return near_miss() ? earlier_like(x) : x; }
  Term earlier_like(const Term& x) {
    std::vector<Term> alike = {x};
    std::ranges::copy_if(terms_, std::back_inserter(alike),
                         [&](const Term& t) { return t.shape == x.shape; });
    return alike[below(std::ssize(alike))];
  }
  Term reduce(const char* op, const Term& x, int axis) {
    return node(op, {x, integers({axis})}, with_side(x.shape, axis, 1));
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

  Term linear(const Term& x, const Size& width) {
    const Size depth = x.shape.back();
    const Term matrix = weight({depth, width}, is_fixed(depth) ? fixed(depth) : 8);
    const Term y = node("MatMul", {x, matrix}, with_side(x.shape, -1, width));
    return one_in(2) ? y : either_way(near_miss() ? "Sub" : "Add", y, weight({width}));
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
    std::int64_t hidden = is_large_ ? pick({20, 100, 128, 256, 300}) : pick({8, 32, 64});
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
    const Term variance = {graph_.node("Exp", {weight(row).value}), row};
    y = node("BatchNormalization", {y, weight(row), weight(row), weight(row), variance}, x.shape);
    return one_in(2) ? y : activation(y);
  }

  std::mt19937_64 random_;
  bool is_large_;
  GraphBuilder graph_;
  std::vector<Term> terms_;
  int inputs_ = 0;
};

}  // namespace

Model random_model(std::uint64_t seed, ModelScale scale) {
  return ModelGenerator(seed, scale).generate();
}

}  // namespace fuseline
