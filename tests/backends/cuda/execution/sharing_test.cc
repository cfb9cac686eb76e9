// What executables share, and the bounds on what they keep.
#include <malloc.h>

#include "backends/cuda/execution/addresses.h"
#include "backends/cuda/execution/workspace.h"
#include "tests/backends/cuda/support.h"
#include "tests/support/resources.h"

namespace fuseline::cuda {
namespace {

using enum ElementType;

constexpr std::int64_t kManyRows = 1 << 16;  // 16 MiB for each value.

TEST(GpuSharing, SessionsOnOneStreamHaveOneWorkspace) {
  REQUIRE_GPU();
  const Tensors x = {{"x", on_gpu(random_rows(kManyRows))}};
  const Tensors y = {{"y", on_gpu(x.at("x"))}};
  const Owned<CUstream> stream = create_stream();
  Engine small = strict_gpu_engine(two_layer_graph());
  {
    Engine first = strict_gpu_engine(two_layer_graph());
    first.run(x, y, stream.get());
    const std::int64_t of_one = workspace_bytes_in_process();
    EXPECT_GT(of_one, x.at("x").size_bytes());
    Engine second = strict_gpu_engine(two_layer_graph());
    for (Engine* engine : {&second, &first, &second}) engine->run(x, y, stream.get());
    first.wait(stream.get());
    expect_two_layers(random_rows(3), small.run({{"x", random_rows(3)}}).at("y"));
    EXPECT_EQ(workspace_bytes_in_process(), of_one);
  }
  expect_two_layers(random_rows(3), small.run({{"x", random_rows(3)}}).at("y"));
  EXPECT_LE(workspace_bytes_in_process(), 2 << 20);
}

TEST(GpuSharing, ACapturesWorkspaceIsFreeOnceItsGraphIsGone) {
  REQUIRE_GPU();
  constexpr int kCaptures = 20;
  Engine engine = strict_gpu_engine(two_layer_graph());
  const Tensor x = on_gpu(random_rows(300));
  const Tensor y = on_gpu(x);
  const Owned<CUstream> stream = create_stream();
  const auto captured = [&] {
    return capture(stream.get(), [&] { engine.run({{"x", x}}, {{"y", y}}, stream.get()); });
  };
  const Owned<CUgraphExec> kept = captured();
  const std::int64_t of_one = workspace_bytes_in_process();
  for (int round = 0; round < kCaptures; ++round) {
    launch_and_wait(captured(), stream.get());
    expect_two_layers(random_rows(300), y);  // The driver lets go of the graph meanwhile.
  }
  EXPECT_GE(workspace_bytes_in_process(), 2 * of_one);
  EXPECT_LT(workspace_bytes_in_process(), kCaptures / 2 * of_one);
}

TEST(GpuSharing, EqualWeightsAreUploadedOnce) {
  REQUIRE_GPU();
  const GpuScope scope;
  const std::vector<Tensor> first = {random_rows(9, 1), random_rows(9, 2)};
  const std::vector<Tensor> second = {random_rows(9, 2), random_rows(9, 3)};
  DeviceConstants kept(second);
  {
    DeviceConstants dropped(first);
    for (const int index : {0, 1}) {
      dropped.upload(index);
      kept.upload(index);
    }
    EXPECT_EQ(dropped.address(1), kept.address(0));
    EXPECT_NE(dropped.address(0), kept.address(1));
  }
  const Tensor shared =
      Tensor::borrow(kFloat32, second[0].shape(), pointer_to(kept.address(0)), Device::kCuda);
  EXPECT_EQ(reals_of(copy_of(shared, Device::kCpu)), reals_of(second[0]));
}

TEST(GpuMemory, PlansOfALongModelAreBoundedInBytes) {
  REQUIRE_GPU();
  if (kIsSanitized || is_for_sanitizer()) GTEST_SKIP() << "a sanitizer's memory would count";
  Graph graph;
  Builder builder(graph);
  Value* x = graph.add_input("x", {kFloat32, {Dim::symbol("n"), kRowWidth}});
  for (int i = 0; i < 600; ++i) x = builder.pointwise(PointwiseKind::kNeg, {x});
  graph.add_output("y", x);
  Engine engine(source_of(graph), engine_options({.fusion = false}, find_target(Device::kCuda)));
  const auto heap_bytes = [] {
    return static_cast<std::int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd);
  };
  engine.run({{"x", random_rows(1)}});
  const std::int64_t before = heap_bytes();
  for (std::int64_t rows = 2; rows < 130; ++rows) engine.run({{"x", random_rows(rows)}});
  RecordProperty("growth_bytes", std::to_string(heap_bytes() - before));
  EXPECT_LT(heap_bytes() - before, 24 << 20);
}

}  // namespace
}  // namespace fuseline::cuda
