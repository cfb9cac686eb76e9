// Seeded random graphs of the ops that loop and reduction fusions hold.
#include <algorithm>
#include <random>

#include "graph/print.h"
#include "ops/builder.h"
#include "ops/movement.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

class RandomLoops {
 public:
  explicit RandomLoops(int seed) : random_(seed) {}

  Graph make() {
    const std::vector<Dim> sizes = {Dim::symbol("n"), Dim::symbol("m"), 4, 6, 1};
    fresh({Dim::symbol("n"), sizes[below(5)], sizes[1 + below(3)]});
    constexpr int kSteps = 14;
    for (int step = 0; step < kSteps; ++step) values_.push_back(grow(recent()));
    for (Value* value : values_) {
      if (value->producer() != nullptr && (!value->is_used() || below(10) == 0)) {
        graph_.add_output(absl::StrCat("y", graph_.outputs().size()), value);
      }
    }
    graph_.tidy();
    return std::move(graph_);
  }

 private:
  int below(std::size_t bound) { return static_cast<int>(random_() % bound); }
  Value* recent() {
    return values_[values_.size() - 1 - below(std::min<std::size_t>(values_.size(), 2))];
  }

  Value* fresh(Shape shape) {
    return values_.emplace_back(graph_.add_input(absl::StrCat("x", values_.size()),
                                                 {ElementType::kFloat32, std::move(shape)}));
  }

  // A value that broadcasts against `x`: an earlier one if any does.
  Value* partner(const Value* x) {
    Values fitting;
    std::ranges::copy_if(values_, std::back_inserter(fitting), [&](const Value* other) {
      return other != x &&
             std::ranges::equal(other->shape(), x->shape(), [](const Dim& a, const Dim& b) {
               return a == b || a == 1 || b == 1;
             });
    });
    if (!fitting.empty()) return fitting[below(fitting.size())];
    Shape shape = x->shape();
    for (Dim& size : shape) {
      if (below(3) == 0 || !(size.is_constant() || size.as_symbol())) size = 1;
    }
    return fresh(std::move(shape));
  }

  Value* regroup(Value* x, int axis) {
    Shape shape = x->shape();
    const int next = (axis + 1) % x->rank();
    if (shape[axis].is_multiple_of(2)) {
      shape[axis] = floor_div(shape[axis], 2);
      shape[next] = shape[next] * 2;
    } else {
      std::swap(shape[axis], shape[next]);
    }
    return builder_.reshape(x, std::move(shape));
  }

  Value* grow(Value* x) {
    const int axis = below(x->rank());
    const Dim& extent = x->shape()[axis];
    std::vector<int> order = identity_permutation(x->rank());
    switch (below(12)) {
      case 0:
        std::swap(order[axis], order[(axis + 1) % x->rank()]);
        return builder_.transpose(x, order);
      case 1:
        return regroup(x, axis);
      case 2:
        if (extent.is_multiple_of(2)) {
          return builder_.slice(x, axis, floor_div(extent, 2), floor_div(extent, 2));
        }
        return builder_.slice(x, axis, extent - 1, extent, -1);
      case 3:
        return builder_.concat({x, builder_.pointwise(PointwiseKind::kSin, {x})}, axis);
      case 4:
        return builder_.reduce(below(2) == 0 ? ReduceKind::kMax : ReduceKind::kMean, x, {axis});
      case 5:
        return builder_.add(x, builder_.reduce(ReduceKind::kMin, x, {x->rank() - 1}));
      case 6:
        return builder_.emit(Softmax{}, {x});
      case 7:
        return builder_.pointwise(PointwiseKind::kSigmoid, {x});
      default:
        return builder_.pointwise(below(2) == 0 ? PointwiseKind::kAdd : PointwiseKind::kMax,
                                  {x, partner(x)});
    }
  }

  std::mt19937 random_;
  Graph graph_;
  Builder builder_{graph_};
  Values values_;
};

class RandomLoopGraph : public testing::TestWithParam<int> {
 protected:
  // --gtest_random_seed chooses other graphs.
  static void check() {
    const Graph graph = RandomLoops(GetParam() + 1000 * GTEST_FLAG_GET(random_seed)).make();
    SCOPED_TRACE(to_string(graph));
    expect_conforms(graph, {{.sizes = {{"n", 3}, {"m", 5}}}, {.sizes = {{"n", 4}, {"m", 8}}}});
  }
};

TEST_P(RandomLoopGraph, Conforms) { check(); }

TEST_P(RandomLoopGraph, ConformsOnGpu) {
  REQUIRE_GPU();
  check();
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomLoopGraph, testing::Range(0, 32));

}  // namespace
}  // namespace fuseline
