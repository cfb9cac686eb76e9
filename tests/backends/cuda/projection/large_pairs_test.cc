// Pair tensors past 2^31 elements. They fill most of an 80 GB card, so they run only when
// FUSELINE_LARGE_TESTS is 1, and should then have the card to themselves.
#include <array>

#include "backends/cuda/backend.h"
#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "runtime/engine.h"
#include "tests/support/conformance.h"
#include "tests/support/pair_blocks.h"
#include "tools/conformance/compare.h"

namespace fuseline {
namespace {

// What `random_tensor` gives, for a tensor too large to pass through the host.
Tensor repeating_on_gpu(ElementType type, const Extents& shape) {
  const Tensor period = random_tensor(type, {kRandomPeriod}, shape.size());
  const Tensor tensor = value_or_throw(Tensor::allocate(type, shape, Device::kCuda));
  auto* data = static_cast<char*>(tensor.data());
  cuda::copy(period.data(), data, period.size_bytes());
  for (std::int64_t filled = period.size_bytes(); filled < tensor.size_bytes(); filled *= 2) {
    cuda::copy(data, data + filled, std::min(filled, tensor.size_bytes() - filled));
  }
  return tensor;
}

// Equal runs of `tensor` that start at these multiples of their length, on the host in `shape`.
Tensor runs_of(const Tensor& tensor, const std::vector<std::int64_t>& runs, Extents shape) {
  const Tensor host = host_tensor(tensor.type(), std::move(shape));
  const std::int64_t bytes = host.size_bytes() / std::ssize(runs);
  for (std::int64_t i = 0; i < std::ssize(runs); ++i) {
    cuda::copy(static_cast<char*>(tensor.data()) + runs[i] * bytes,
               static_cast<char*>(host.data()) + i * bytes, bytes);
  }
  return host;
}

Tensor converted(const Tensor& tensor, ElementType type) {
  return tensor_of_reals(type, tensor.shape(), reals_of(tensor));
}

// Compares with float64 where the first, a middle and the last line cross.
void expect_sampled_pairs_agree(const TriangleForm& form, std::int64_t n,
                                std::int64_t memory_limit) {
  const Graph graph = triangle_graph(form);
  Engine engine(source_of(graph),
                engine_options({.memory_limit = memory_limit}, value_or_throw(cuda::probe())));
  const Tensor x = repeating_on_gpu(form.type, {1, n, n, form.width});
  const Tensor mask = repeating_on_gpu(form.mask.value_or(form.type), {1, n, n});
  const Tensor y = engine.run({{"x", x}, {"mask", mask}}).at("y");

  const std::vector<std::int64_t> lines = {0, n / 2 + 1, n - 1};
  std::vector<std::int64_t> crossings;
  for (const std::int64_t i : lines) {
    for (const std::int64_t j : lines) crossings.push_back(i * n + j);
  }
  const Extents crossed = {1, 3, 3, form.width};
  constexpr ElementType kExact = ElementType::kFloat64;
  PairBlocks sampled(form, kExact, 3);
  Value* pairs = sampled.builder().graph().add_input(
      "pairs", {kExact, {Dim::symbol("batch"), 3, 3, form.width}});
  const std::array inputs = {converted(runs_of(x, lines, {1, 3, n, form.width}), kExact),
                             runs_of(mask, lines, {1, 3, n}),
                             converted(runs_of(x, crossings, crossed), kExact)};
  const Tensor expected = interpret(sampled.finish(sampled.triangle(sampled.x(), pairs)), inputs,
                                    {{"batch", 1}, {"n", n}})
                              .front();

  const Comparison comparison = compare({{"y", runs_of(y, crossings, crossed)}},
                                        {{"y", converted(expected, form.type)}}, {.fast = true});
  EXPECT_EQ(comparison.fault, "");
  testing::Test::RecordProperty("error", absl::StrCat(comparison.error));
}

class LargePairsOnGpu : public testing::Test {
 protected:
  void SetUp() override {
    REQUIRE_LARGE_TESTS();
    REQUIRE_GPU();
  }
};

TEST_F(LargePairsOnGpu, IndexPast32Bits) {
  expect_sampled_pairs_agree({.width = 128, .hidden = 128}, 4099, 0);
}

TEST_F(LargePairsOnGpu, WorkThroughChannelGroupsUnderALimit) {
  constexpr ElementType kType = ElementType::kBFloat16;
  expect_sampled_pairs_agree(
      {.type = kType, .width = 128, .hidden = 128, .mask = kType, .gate_last = true}, 8192,
      26LL << 30);
}

}  // namespace
}  // namespace fuseline
