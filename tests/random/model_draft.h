// A random model under construction, whose values know their shapes.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "fuseline/graph_builder.h"
#include "graph/host_tensor.h"
#include "tests/random/random_model.h"
#include "tools/conformance/inputs.h"

namespace fuseline {

using Size = GraphBuilder::Size;
using Sides = std::vector<Size>;
using Attributes = std::vector<GraphBuilder::Attribute>;

struct Term {
  GraphBuilder::Value value;
  Sides shape;

  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }
};

inline bool is_fixed(const Size& size) { return std::holds_alternative<std::int64_t>(size); }
inline std::int64_t fixed(const Size& size) { return std::get<std::int64_t>(size); }

inline Sides with_side(Sides shape, int axis, const Size& size) {
  shape[axis < 0 ? shape.size() + axis : axis] = size;
  return shape;
}

// Each draw is a statement of its own or an item of a braced list, so that their order is defined.
class ModelDraft {
 public:
  ModelDraft(std::uint64_t seed, ModelScale scale)
      : random_(seed), is_large_(scale == ModelScale::kLarge) {}

  [[nodiscard]] bool is_large() const { return is_large_; }
  // For values that are not float32. Nothing draws them again.
  GraphBuilder& graph() { return graph_; }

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

  Term linear(const Term& x, const Size& width) {
    const Size depth = x.shape.back();
    const Term matrix = weight({depth, width}, is_fixed(depth) ? fixed(depth) : 8);
    const Term y = node("MatMul", {x, matrix}, with_side(x.shape, -1, width));
    return one_in(2) ? y : either_way(near_miss() ? "Sub" : "Add", y, weight({width}));
  }

  // The model whose outputs are `y` and, at times, values from the inside.
  Model finish(const Term& y) {
    graph_.output("y", y.value);
    for (int extra = pick({0, 0, 0, 1, 2}); extra > 0; --extra) {
      graph_.output(absl::StrCat("inner", extra), terms_[below(std::ssize(terms_))].value);
    }
    return value_or_throw(graph_.build());
  }

 private:
  std::mt19937_64 random_;
  bool is_large_;
  GraphBuilder graph_;
  std::vector<Term> terms_;
  int inputs_ = 0;
};

}  // namespace fuseline
