#include "backends/cuda/execution/graph_cache.h"

#include <gmock/gmock.h>

#include <set>

#include "tests/backends/cuda/support.h"

namespace fuseline::cuda {
namespace {

class GraphPolicy : public testing::Test {
 protected:
  static constexpr int kSteps = 6;
  static constexpr int kRoom = 100;

  // Whether the work is given a graph.
  bool request(std::int64_t work) {
    const std::shared_ptr<LaunchGraph> graph = cache.graph_for(GraphKey({work}, {}), kSteps);
    if (graph != nullptr) built.insert(graph);
    return graph != nullptr;
  }

  int graphs_in_cycle(int first, int count) {
    int graphs = 0;
    for (int work = first; work < first + count; ++work) graphs += request(work) ? 1 : 0;
    return graphs;
  }

  GraphCache cache{kRoom * (GraphCache::kGraphBytes + kSteps * GraphCache::kStepBytes)};
  std::set<std::shared_ptr<LaunchGraph>> built;
};

TEST_F(GraphPolicy, BuildsForWorkThatComesAgain) {
  EXPECT_EQ(graphs_in_cycle(0, kRoom), 0);
  for (int round = 0; round < 3; ++round) EXPECT_EQ(graphs_in_cycle(0, kRoom), kRoom);
  EXPECT_EQ(built.size(), kRoom);
}

TEST_F(GraphPolicy, KeepsItsGraphsThroughALongerCycle) {
  graphs_in_cycle(0, 3 * kRoom);
  for (int round = 0; round < 50; ++round) EXPECT_EQ(graphs_in_cycle(0, 3 * kRoom), kRoom);
  EXPECT_EQ(built.size(), kRoom);
}

TEST_F(GraphPolicy, StopsBuildingForAddressesThatWander) {
  for (int work = 0; work < 20 * kRoom; ++work) {
    for (int repeat = 0; repeat < 4; ++repeat) request(work);
  }
  EXPECT_EQ(built.size(), kRoom);
}

TEST_F(GraphPolicy, GivesWayToLastingWorkAndStaysWithinItsBytes) {
  for (const int first : {0, kRoom}) {
    for (int round = 0; round < LaunchGraph::kWorthABuild; ++round) graphs_in_cycle(first, kRoom);
  }
  EXPECT_EQ(graphs_in_cycle(kRoom, kRoom), kRoom);
  EXPECT_EQ(std::ranges::count_if(built, [](const auto& graph) { return graph.use_count() > 1; }),
            kRoom);
}

// Each round's buffer is a new allocation, and usually has the address of the one before.
TEST(GpuLaunchGraph, DoesNotOutliveTheMemoryThatItCopiesOrFills) {
  REQUIRE_GPU();
  const GpuScope scope;
  const Owned<CUstream> stream = create_stream();
  const Tensor sevens = on_gpu(tensor_of_reals(ElementType::kUInt8, {64}, std::vector(64, 7.0)));
  for (const bool fills : {false, true}) {
    LaunchGraph graph;
    for (int round = 0; round < 3; ++round) {
      const Tensor buffer = allocate_tensor(ElementType::kUInt8, sevens.shape(), Device::kCuda);
      const CUdeviceptr to = address_of(buffer.data());
      enqueue_fill(to, 0, buffer.size(), stream.get());
      int builds = 0;
      int declined = 0;
      for (int call = 0; call < 2 * LaunchGraph::kWorthABuild; ++call) {
        const bool is_launched = graph.launch(stream.get(), [&](CUstream captured) {
          ++builds;
          if (fills) {
            enqueue_fill(to, 7, buffer.size(), captured);
          } else {
            enqueue_copy(address_of(sevens.data()), to, buffer.size(), captured);
          }
        });
        declined += is_launched ? 0 : 1;
      }
      EXPECT_EQ(builds, 1) << "in round " << round;
      EXPECT_EQ(declined, round == 0 ? 0 : LaunchGraph::kWorthABuild);
      EXPECT_THAT(reals_of(copy_of(buffer, Device::kCpu, stream.get())), testing::Each(7));
    }
  }
}

}  // namespace
}  // namespace fuseline::cuda
