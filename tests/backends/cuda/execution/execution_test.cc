#include <gmock/gmock.h>

#include <cmath>
#include <future>

#include "backends/cuda/driver/driver.h"
#include "backends/cuda/execution/invocation.h"
#include "backends/cuda/execution/staging.h"
#include "backends/cuda/plan/program.h"
#include "backends/device.h"
#include "graph/host_tensor.h"
#include "ops/builder.h"
#include "runtime/engine.h"
#include "tests/backends/cuda/plans.h"
#include "tests/backends/cuda/support.h"
#include "tests/support/conformance.h"

namespace fuseline::cuda {
namespace {

using enum ElementType;
using testing::HasSubstr;
using testing::ThrowsMessage;

Tensor tensor_at(std::uintptr_t address, std::int64_t bytes, Device device = Device::kCuda) {
  return Tensor::borrow(kUInt8, {bytes}, pointer_to(address), device);
}

Route route_of_input(const Tensor& input, const Tensor& output, bool may_share = false) {
  const Sizes sizes;
  return plan_staging({sizes, {&input, 1}, {&output, 1}}, [&](int, int) { return may_share; })
      .inputs[0]
      .route;
}

TEST(Staging, CopiesOnlyWhatThePlanCannotUse) {
  const Tensor output = tensor_at(4096, 64);
  EXPECT_EQ(route_of_input(tensor_at(4160, 64), output), Route::kDirect);
  EXPECT_EQ(route_of_input(tensor_at(4164, 64), output), Route::kCopied);
  EXPECT_EQ(route_of_input(output, output), Route::kCopied);
  EXPECT_EQ(route_of_input(output, output, true), Route::kDirect);
  EXPECT_EQ(route_of_input(tensor_at(4112, 64), output, true), Route::kCopied);
  EXPECT_EQ(route_of_input(tensor_at(16, 64, Device::kCpu), output), Route::kPinned);
  EXPECT_EQ(route_of_input(tensor_at(16, kPinnedBytes, Device::kCpu), output), Route::kCopied);
}

TEST(Staging, AnOutputMayTakeTheBufferOfAnInputThatIsDoneWith) {
  Graph graph;
  Builder builder(graph);
  Value* early = graph.add_input("early", {kFloat32, {8, 8}});
  Value* late = graph.add_input("late", {kFloat32, {8, 8}});
  graph.add_output("y", builder.project(builder.project(early, early), late));
  const PassOptions options = {.target = Target::h100()};
  std::vector<Tensor> constants;
  const Program program(graph, {options, constants});
  EXPECT_TRUE(program.may_share_buffer(program.plan({}), {}, 0, 0));
  EXPECT_FALSE(program.may_share_buffer(program.plan({}), {}, 1, 0));
}

TEST(Staging, AStateMayBeUpdatedPartByPart) {
  Graph graph;
  Builder builder(graph);
  Value* state = graph.add_input("state", {kFloat32, {2, 8}});
  const auto half = [&](int at) {
    Value* negated = builder.pointwise(PointwiseKind::kNeg, {builder.slice(state, 0, at, 1)});
    return builder.pointwise(PointwiseKind::kExp, {negated});
  };
  graph.add_output("first", builder.concat({half(0), half(1)}, 0));
  graph.add_output("last", builder.concat({half(0), half(1)}, 0));
  graph.tidy();
  const PassOptions options = {.target = Target::h100()};
  std::vector<Tensor> constants;
  const Program program(graph, {options, constants});
  EXPECT_FALSE(program.may_share_buffer(program.plan({}), {}, 0, 0));  // Later nodes read it.
  EXPECT_TRUE(program.may_share_buffer(program.plan({}), {}, 0, 1));
}

// Each case runs often enough to be launched directly, made a graph, and replayed.
TEST(GpuRuntime, ReplaysAreRightForNewValuesPointersAndShapes) {
  REQUIRE_GPU();
  Engine engine = strict_gpu_engine(two_layer_graph());
  for (const std::int64_t rows : {3, 300, 3000, 3}) {
    const Tensor shared = allocate_tensor(kFloat32, {rows, kRowWidth}, Device::kCuda);
    for (int call = 0; call < 4; ++call) {
      const Tensor x = random_rows(rows, call);
      expect_two_layers(x, engine.run({{"x", x}}).at("y"));
      expect_two_layers(x, engine.run({{"x", copy_of(x, Device::kCuda)}}).at("y"));
      copy_tensor(x, shared);
      engine.run({{"x", shared}}, {{"y", shared}});
      expect_two_layers(x, shared);
    }
  }
}

TEST(GpuRuntime, ThreadsAndStreamsGiveTheResultsOfOne) {
  REQUIRE_GPU();
  Engine engine = strict_gpu_engine(two_layer_graph());
  const auto work = [&](int thread) {
    const GpuScope scope;
    const std::array streams = {create_stream(), create_stream()};
    std::vector<std::pair<Tensor, Tensor>> calls;
    for (const std::int64_t rows : {1 + thread, 200 + thread, 900, 17}) {
      calls.emplace_back(copy_of(random_rows(rows, thread), Device::kCuda),
                         allocate_tensor(kFloat32, {rows, kRowWidth}, Device::kCuda));
    }
    // The first round has fresh workspaces and direct launches, and the later ones replay graphs.
    for (const std::int64_t rounds : {std::int64_t{1}, as_time_allows(50, 2)}) {
      for (const auto& [x, y] : calls) copy_tensor(x, y);
      for (std::size_t i = 0; i < rounds * calls.size(); ++i) {
        const auto& [x, y] = calls[i % calls.size()];
        engine.run({{"x", x}}, {{"y", y}}, streams[i % 2].get());
      }
      for (const auto& stream : streams) wait_for(stream.get());
      for (const auto& [x, y] : calls) expect_two_layers(copy_of(x, Device::kCpu), y);
    }
    for (const auto& [x, y] : calls) {
      expect_two_layers(copy_of(x, Device::kCpu), engine.run({{"x", x}}).at("y"));
    }
  };
  // With eight, racecheck says that it has lost track of a launch.
  std::vector<std::future<void>> threads(as_time_allows(8, 3));
  for (int i = 0; i < std::ssize(threads); ++i) {
    threads[i] = std::async(std::launch::async, work, i);
  }
  for (std::future<void>& thread : threads) thread.get();
}

TEST(GpuRuntime, ACallersCaptureOutlivesLaterCalls) {
  REQUIRE_GPU();
  Engine engine = strict_gpu_engine(two_layer_graph());
  const Tensor x = allocate_tensor(kFloat32, {300, kRowWidth}, Device::kCuda);
  const Tensor y = allocate_tensor(kFloat32, {300, kRowWidth}, Device::kCuda);
  const Owned<CUstream> stream = create_stream();
  const Owned<CUgraphExec> replay = capture(stream.get(), [&] {
    engine.run({{"x", x}}, {{"y", y}}, stream.get());
    EXPECT_THAT([&] { engine.run({{"x", random_rows(300)}}, {{"y", y}}, stream.get()); },
                ThrowsMessage<Error>(HasSubstr("needs every tensor on the GPU")));
  });

  for (std::int64_t rows = 1; rows < 300; ++rows) engine.run({{"x", random_rows(rows)}});
  const Tensor values = random_rows(300, 7);
  copy_tensor(values, x);
  launch_and_wait(replay, stream.get());
  expect_two_layers(values, y);
}

TEST(GpuRuntime, ACallersGraphOutlivesItsSession) {
  REQUIRE_GPU();
  const Tensor x = on_gpu(random_rows(300));
  const Tensor y = on_gpu(x);
  const Owned<CUstream> stream = create_stream();
  Owned<CUgraphExec> replay;
  {
    Engine engine = strict_gpu_engine(two_layer_graph());
    replay = capture(stream.get(), [&] { engine.run({{"x", x}}, {{"y", y}}, stream.get()); });
  }
  launch_and_wait(replay, stream.get());
  expect_two_layers(random_rows(300), y);
}

TEST(GpuRuntime, WorksAfterRunningOutOfMemory) {
  REQUIRE_GPU();
  Graph graph;  // y = (x x') x, whose workspace is quadratic in n.
  Builder builder(graph);
  Value* x = graph.add_input("x", {kFloat32, {Dim::symbol("n"), 1}});
  graph.add_output("y", builder.project(builder.project(x, builder.transpose(x, {1, 0})), x));
  const auto ones = [](std::int64_t n) {
    return Tensors{{"x", tensor_of_reals(kFloat32, {n, 1}, std::vector(n, 1.0))}};
  };
  Engine unlimited = strict_gpu_engine(graph);
  Engine limited = strict_gpu_engine(graph, 1 << 20);
  EXPECT_THAT([&] { unlimited.run(ones(1 << 21)); },
              ThrowsMessage<Error>(HasSubstr("bytes of workspace, and the GPU has")));
  // That takes the whole card, so it runs in slices.
  const auto too_many = static_cast<std::int64_t>(std::sqrt(gpu().memory_bytes / 4)) - 10;
  EXPECT_EQ(real_at(unlimited.run(ones(too_many)).at("y"), too_many - 1), too_many);
  EXPECT_THAT([&] { limited.run(ones(1 << 13)); }, ThrowsMessage<Error>(HasSubstr("limit")));
  EXPECT_EQ(real_at(unlimited.run(ones(5000)).at("y"), 4999), 5000);
  EXPECT_EQ(real_at(limited.run(ones(9)).at("y"), 0), 9);
}

TEST(GpuRuntime, RefusesHostMemoryMarkedAsOnTheGpu) {
  REQUIRE_GPU();
  Engine engine = strict_gpu_engine(two_layer_graph());
  const Tensor x = random_rows(2);
  const Tensor mislabelled = Tensor::borrow(kFloat32, x.shape(), x.data(), Device::kCuda);
  EXPECT_THAT([&] { engine.run({{"x", mislabelled}}); },
              ThrowsMessage<Error>(HasSubstr("tensor 'x' is marked as on the GPU")));
  expect_two_layers(x, engine.run({{"x", x}}).at("y"));
}

// With one GPU, Fuseline's is made out to be the next.
TEST(GpuRuntime, RefusesATensorOnAnotherGpu) {
  REQUIRE_GPU();
  const GpuScope scope;
  const Graph graph = two_layer_graph();
  const Sizes sizes;
  const Tensor on_device = copy_of(random_rows(2), Device::kCuda);
  const std::shared_ptr<void> memory = allocate_page_locked(on_device.size_bytes());
  const Tensor mapped = Tensor::borrow(kFloat32, on_device.shape(), memory.get(), Device::kCuda);
  const auto check_on = [&](CUdevice device, const Tensor& y, const Tensor& x) {
    require_tensors_on(device, graph, {sizes, {&x, 1}, {&y, 1}});
  };
  check_on(gpu().device, on_device, mapped);
  check_on(gpu().device + 1, mapped, mapped);
  EXPECT_THAT([&] { check_on(gpu().device + 1, on_device, mapped); },
              ThrowsMessage<Error>(HasSubstr(absl::StrCat("'y' is on GPU ", gpu().device))));
}

}  // namespace
}  // namespace fuseline::cuda
