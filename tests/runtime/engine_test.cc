// When Engine imports a model again, with sources that count their imports.
#include "runtime/engine.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "backends/device.h"
#include "graph/host_tensor.h"
#include "ops/builder.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

class EngineTest : public testing::Test {
 protected:
  using Body = std::function<Value*(Builder&, Value* x, const InputFacts&)>;

  // A model from x [n] and the int64 scalar k to y.
  Engine engine_for(const Body& body) {
    const std::vector<DeclaredInput> inputs = {{"x", ElementType::kFloat32, Shape{n}},
                                               {"k", ElementType::kInt64, Shape{}}};
    const auto import = [this, body](const InputFacts& facts) {
      ++imports;
      Graph graph;
      const Shape shape = facts.shapes.empty() ? Shape{n} : shape_of(facts.shapes.at("x"));
      Value* x = graph.add_input("x", {ElementType::kFloat32, shape});
      graph.add_input("k", {ElementType::kInt64, {}});
      Builder builder(graph);
      graph.add_output("y", body(builder, x, facts));
      return graph;
    };
    return {{inputs, import}, {.reference = true}};
  }

  // The result for x = 0, 1, ..., size - 1.
  static std::vector<double> call(Engine& engine, std::int64_t size, std::int64_t k = 0,
                                  Device home_of_k = Device::kCpu) {
    const Tensor x = host_tensor(ElementType::kFloat32, {size});
    for (std::int64_t i = 0; i < size; ++i) set_integer(x, i, i);
    const Tensors outputs =
        engine.run({{"x", x}, {"k", copy_of(Tensor::borrow(&k, {}), home_of_k)}});
    return reals_of(copy_of(outputs.at("y"), Device::kCpu));
  }

  static Value* times(Builder& builder, Value* x, std::int64_t factor) {
    return builder.mul(x, builder.scalar(ElementType::kFloat32, static_cast<double>(factor)));
  }

  static std::int64_t value_of_k(const InputFacts& facts) {
    if (!facts.values.contains("k")) throw UnknownValues("needs k", {"k"});
    return integer_at(facts.values.at("k"), 0);
  }

  const Dim n = Dim::symbol("n");
  int imports = 0;
};

TEST_F(EngineTest, ImportsOnceForAllSizesAndValues) {
  Engine engine =
      engine_for([](Builder& b, Value* x, const InputFacts&) { return times(b, x, 2); });
  for (int size = 1; size < 50; ++size) EXPECT_EQ(call(engine, size, size).back(), 2 * (size - 1));
  EXPECT_EQ(imports, 1);
}

TEST_F(EngineTest, ImportsOnceForEachShapeWhereTheModelNeedsIt) {
  Engine engine = engine_for([](Builder& b, Value* x, const InputFacts&) {
    return times(b, x, x->shape()[0].constant());
  });
  for (const int size : {2, 3, 2, 3}) EXPECT_EQ(call(engine, size)[1], size);
  EXPECT_EQ(imports, 3);
}

TEST_F(EngineTest, ImportsOnceForEachDecisiveValueAndKeepsSizesFree) {
  Engine engine = engine_for(
      [](Builder& b, Value* x, const InputFacts& facts) { return times(b, x, value_of_k(facts)); });
  for (const int size : {2, 3}) {
    for (const int k : {5, 7}) EXPECT_EQ(call(engine, size, k)[1], k);
  }
  EXPECT_EQ(imports, 3);
}

TEST_F(EngineTest, AValueMayTurnOutDecisiveAfterCallsHaveBeenCached) {
  Engine engine = engine_for([](Builder& b, Value* x, const InputFacts& facts) {
    return times(b, x, x->shape()[0].constant() == 2 ? 9 : value_of_k(facts));
  });
  EXPECT_EQ(call(engine, 2, 5)[1], 9);
  EXPECT_EQ(call(engine, 3, 5)[1], 5);
  EXPECT_EQ(call(engine, 3, 7)[1], 7);
  EXPECT_EQ(call(engine, 2, 7)[1], 9);
}

TEST_F(EngineTest, ReadsAValueThatTurnsOutDecisiveOnGpu) {
  REQUIRE_GPU();
  Engine engine = engine_for([](Builder& b, Value* x, const InputFacts& facts) {
    return times(b, x, x->shape()[0].constant() == 2 ? 9 : value_of_k(facts));
  });
  EXPECT_EQ(call(engine, 2, 5, Device::kCuda)[1], 9);
  for (const int k : {5, 7, 5}) EXPECT_EQ(call(engine, 3, k, Device::kCuda)[1], k);
}

TEST_F(EngineTest, ImportsAgainForACallThatBreaksAnAssumption) {
  Engine engine = engine_for([](Builder& b, Value* x, const InputFacts&) {
    const Dim& size = x->shape()[0];
    return b.slice(x, 0, 0, size.is_constant() ? min(size, 3) : Dim(3));
  });
  EXPECT_EQ(call(engine, 5), (std::vector<double>{0, 1, 2}));
  EXPECT_EQ(imports, 1);
  EXPECT_EQ(call(engine, 2), (std::vector<double>{0, 1}));
  EXPECT_EQ(imports, 2);
}

TEST_F(EngineTest, ForgetsOldVariants) {
  Engine engine = engine_for(
      [](Builder& b, Value* x, const InputFacts& facts) { return times(b, x, value_of_k(facts)); });
  std::int64_t first = 0;
  const std::weak_ptr<const Variant> variant =
      engine
          .bind({{"x", host_tensor(ElementType::kFloat32, {2})}, {"k", Tensor::borrow(&first, {})}})
          ->variant;
  EXPECT_FALSE(variant.expired());
  for (int k = 1; k < 100; ++k) EXPECT_EQ(call(engine, 2, k)[1], k);
  EXPECT_TRUE(variant.expired());
}

TEST_F(EngineTest, KeepsFewVariantsThatHaveLargeConstantsOfTheirOwn) {
  Engine engine = engine_for([](Builder& b, Value* x, const InputFacts& facts) {
    const Tensor table = host_tensor(ElementType::kFloat32, {16 << 20});
    return b.slice(b.concat({x, b.constant(table)}, 0), 0, value_of_k(facts), 1);
  });
  std::vector<std::weak_ptr<const Variant>> variants;
  for (std::int64_t k = 0; k < 12; ++k) {
    const Tensors inputs = {{"x", host_tensor(ElementType::kFloat32, {20})},
                            {"k", Tensor::borrow(&k, {})}};
    variants.emplace_back(engine.bind(inputs)->variant);
  }
  EXPECT_EQ(std::ranges::count_if(variants, [](const auto& one) { return !one.expired(); }), 4);
}

}  // namespace
}  // namespace fuseline
