// What the CPU's pipeline keeps out of memory, by chaining one projection into the next.
#include "backends/cpu/backend.h"
#include "backends/device.h"
#include "tests/support/conformance.h"
#include "tests/support/pair_blocks.h"

namespace fuseline::cpu {
namespace {

constexpr std::int64_t kSide = 512;

// The workspace, in whole tensors of `channels` floats for each pair.
std::int64_t stored_tensors(const Graph& graph, std::int64_t channels) {
  auto optimized = std::make_shared<Graph>(graph.clone());
  optimize(*optimized, {});
  return cpu::make_executable(optimized, {})
             ->describe({{"batch", 1}, {"n", kSide}})
             .workspace_bytes /
         (kSide * kSide * channels * 4);
}

TEST(CpuChain, ATransitionStoresNothing) {
  PairBlocks blocks({});
  const Graph graph = blocks.finish(blocks.transition(blocks.x(), PointwiseKind::kSilu, 128));
  EXPECT_EQ(stored_tensors(graph, 1), 0);
  expect_conforms(graph);
}

TEST(CpuChain, ATriangleBlockStoresItsGateOnlyIfThatIsNarrowerThanTheInput) {
  EXPECT_EQ(stored_tensors(triangle_graph({}), 32), 3);
  EXPECT_EQ(stored_tensors(triangle_graph({.width = 96}), 32), 4);
}

TEST(CpuChain, AValueThatOthersWantIsStillWritten) {
  PairBlocks blocks({});
  Builder& builder = blocks.builder();
  Value* z = blocks.layer_norm(blocks.x());
  const auto layer = [&](Value* x) {
    return builder.pointwise(PointwiseKind::kTanh, {blocks.linear(x, 32)});
  };
  Value* wanted = layer(z);
  builder.graph().add_output("wanted", wanted);
  expect_conforms(blocks.finish(builder.add(layer(layer(wanted)), layer(layer(z)))));
}

}  // namespace
}  // namespace fuseline::cpu
