// Sums of very many like terms, each of which a single float32 total would round the same way.
#include <algorithm>

#include "graph/host_tensor.h"
#include "ops/builder.h"
#include "ops/contract.h"
#include "ops/indexing.h"
#include "ops/window.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

class LongSums : public Builder {
 public:
  LongSums() : Builder(graph_) {}

  Value* tenths(const Extents& shape) {
    const std::string name = absl::StrCat("in", spec_.values.size());
    spec_.values[name] = repeated(shape, 0.1F);
    return graph_.add_input(name, {ElementType::kFloat32, shape_of(shape)});
  }
  Value* ones(const Extents& shape) { return constant(repeated(shape, 1)); }

  void expect_right(const Values& sums) {
    for (Value* sum : sums) graph_.add_output(absl::StrCat("out", graph_.outputs().size()), sum);
    expect_conforms(graph_, {spec_});
  }

 private:
  static Tensor repeated(const Extents& shape, float value) {
    const Tensor tensor = host_tensor(ElementType::kFloat32, shape);
    std::ranges::fill(tensor.values<float>(), value);
    return tensor;
  }

  Graph graph_;
  InputSpec spec_;
};

CONFORMANCE_TEST(LongSum, DotProduct) {
  LongSums graph;
  Value* x = graph.tenths({4'000'000});
  graph.expect_right({graph.emit(Contract{"k", "k", ""}, {x, x})});
}

CONFORMANCE_TEST(LongSum, MatmulWithWeights) {
  LongSums graph;
  graph.expect_right({graph.project(graph.tenths({2, 500'000}), graph.ones({500'000, 2}))});
}

CONFORMANCE_TEST(LongSum, Convolution) {
  LongSums graph;
  graph.expect_right(
      {graph.emit(Convolution{{{1}}}, {graph.tenths({1, 500'000, 2}), graph.ones({1, 500'000, 1})}),
       graph.emit(Convolution{{{500'000}}},
                  {graph.tenths({1, 1, 500'001}), graph.ones({1, 1, 500'000})})});
}

CONFORMANCE_TEST(LongSum, Pool) {
  LongSums graph;
  graph.expect_right(
      {graph.emit(Pool{PoolKind::kMean, {{100'000}, {1}}}, {graph.tenths({1, 1, 100'001, 2})})});
}

CONFORMANCE_TEST(LongSum, ReductionsAndRunningSums) {
  LongSums graph;
  Value* x = graph.tenths({2'000'000});
  graph.expect_right({graph.reduce(ReduceKind::kSum, x, {0}), graph.emit(CumSum{}, {x}),
                      graph.reduce(ReduceKind::kMean, graph.reshape(x, {500'000, 4}), {0})});
}

}  // namespace
}  // namespace fuseline
