#include <set>

#include "serialization/model_source.h"
#include "tests/backends/cuda/support.h"

namespace fuseline::cuda {
namespace {

TEST(GpuRandomKeys, AreFreshInEachLaunchOfACallersGraph) {
  REQUIRE_GPU();
  const Model model = ModelAccess::create(
      {.graph = {.outputs = {{"y"}},
                 .nodes = {{"RandomUniform", {}, {"y"}, {{"shape", Extents{64}}}}}},
       .opsets = {{"", 21}}});
  const auto seeded = [&] {
    EngineOptions options = engine_options({}, find_target(Device::kCuda));
    options.backend.random_keys = std::make_shared<RandomKeys>(5);
    return Engine(source_of(model), options);
  };
  Engine captured = seeded();
  Engine direct = seeded();
  const GpuScope scope;
  const Owned<CUstream> stream = create_stream();
  const Tensors into = {{"y", allocate_tensor(ElementType::kFloat32, {64}, Device::kCuda)}};
  const auto graph = capture(stream.get(), [&] { captured.run({}, into, stream.get()); });
  std::set<std::vector<double>> seen;
  for (int launch = 0; launch < 3; ++launch) {
    launch_and_wait(graph, stream.get());
    const std::vector<double> draws = reals_of(copy_of(into.at("y"), Device::kCpu));
    EXPECT_EQ(draws, reals_of(direct.run({}).at("y")));
    EXPECT_TRUE(seen.insert(draws).second);
    // A call between two launches repeats none of them, earlier or later.
    EXPECT_TRUE(seen.insert(reals_of(captured.run({}).at("y"))).second);
  }
}

}  // namespace
}  // namespace fuseline::cuda
