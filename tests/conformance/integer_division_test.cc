#include <gmock/gmock.h>

#include "backends/device.h"
#include "graph/host_tensor.h"
#include "ops/division.h"
#include "runtime/engine.h"
#include "tests/support/sketch.h"

namespace fuseline {
namespace {

using enum ElementType;
using enum PointwiseKind;

Tensor integer_vector(ElementType type, const Extents& values) {
  return tensor_of_integers(type, {std::ssize(values)}, values);
}

Engine engine_for_test(const Graph& graph, bool fusion = true) {
  return {source_of(graph), engine_options({.fusion = fusion}, find_target(device_of_test()))};
}

auto fails_for_a_zero() {
  return testing::ThrowsMessage<Error>(testing::HasSubstr("an integer is divided by zero"));
}

CONFORMANCE_TEST(IntegerDivision, ByZeroIsAnError) {
  for (const auto& [kind, type] : {std::pair(kDiv, kInt64), {kRem, kUInt8}, {kMod, kInt32}}) {
    Sketch g;
    Value* a = g.input(type, {g.n});
    g.output(g.add(g.pointwise(kind, {a, g.input(type, {g.n})}), a));
    const auto by = [element = type](std::int64_t last) {
      return Tensors{{"x0", integer_vector(element, {7, 8, 9})},
                     {"x1", integer_vector(element, {2, 3, last})}};
    };
    for (const bool fusion : {false, true}) {
      Engine engine = engine_for_test(g.graph(), fusion);
      EXPECT_THAT([&] { engine.run(by(0)); }, fails_for_a_zero());
      EXPECT_EQ(integer_at(engine.run(by(5)).at("y0"), 2), kind == kDiv ? 10 : 13);
    }
    g.check_on({{.values = by(4)}});
  }
}

CONFORMANCE_TEST(IntegerDivision, ByAConstantOrASizeOfZeroFailsOnlyWhenItDivides) {
  for (const bool by_size : {false, true}) {
    Sketch g;
    Value* x = g.input(kInt64, {g.n});
    g.input(kInt64, {g.m});
    g.output(g.div(x, g.size(by_size ? g.m : 0)));
    Engine engine = engine_for_test(g.graph());
    const Tensor none = integer_vector(kInt64, {});
    const Tensor some = integer_vector(kInt64, {1});
    EXPECT_EQ(engine.run({{"x0", none}, {"x1", none}}).at("y0").size(), 0);
    EXPECT_THAT([&] { engine.run({{"x0", some}, {"x1", none}}); }, fails_for_a_zero());
  }
}

TEST(IntegerDivision, ADivisorThatCannotBeZeroIsNotChecked) {
  Sketch g;
  Value* x = g.input(kInt64, {g.n});
  const auto is_checked = [&](Value* divisor) {
    return g.div(x, divisor)->source(1)->defined_by<CheckedDivisor>() != nullptr;
  };
  EXPECT_FALSE(is_checked(g.size(-3)));
  EXPECT_FALSE(is_checked(g.size(g.n + 1)));
  EXPECT_FALSE(is_checked(g.size(max(g.n - 2, 1))));
  EXPECT_FALSE(is_checked(g.pointwise(kMax, {x, g.size(1)})));
  EXPECT_FALSE(is_checked(g.pointwise(kMin, {x, g.size(-1)})));
  EXPECT_TRUE(is_checked(g.size(g.n)));
  EXPECT_TRUE(is_checked(g.pointwise(kMax, {x, g.size(0)})));
  EXPECT_TRUE(is_checked(g.pointwise(kMin, {x, g.size(1)})));
}

}  // namespace
}  // namespace fuseline
