// Fuseline beside other threads' use of CUDA, and in a forked child.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "ops/indexing.h"
#include "ops/window.h"
#include "tests/backends/cuda/support.h"

namespace fuseline::cuda {
namespace {

using enum ElementType;

// A session's whole life: every library, graphs, transfers, an alarm's memory, and their release.
void live_a_session(int shapes) {
  Graph graph;
  Builder builder(graph);
  const Window window = {.size = 3, .pad_before = 1, .pad_after = 1};
  Value* x = graph.add_input("x", {kFloat32, {Dim::symbol("n"), 16, 16, kRowWidth}});
  x = builder.emit(Convolution{{window, window}},
                   {x, builder.constant(random_tensor(kFloat32, {16, 16, 3, 3}, 1))});
  x = builder.project(x, builder.constant(random_rows(kRowWidth)));
  for (int i = 0; i < 4; ++i) {
    x = builder.emit(Gather{1}, {x, builder.constant(random_tensor(kInt64, {1, 2, 1, 1}, i))});
  }
  graph.add_output("y", x);
  Engine engine = strict_gpu_engine(graph);
  const Owned<CUstream> stream = [] {
    const GpuScope scope;
    return create_stream();
  }();
  for (int n = 1; n <= shapes; ++n) {
    const Tensor input = random_tensor(kFloat32, {n, 16, 16, kRowWidth}, n);
    const Tensors on_device = {{"x", on_gpu(input)}};
    const Tensors outputs = engine.run(on_device);
    for (int call = 0; call < 3; ++call) engine.run(on_device, outputs, stream.get());
    for (int call = 0; call < 3; ++call) engine.run({{"x", input}});
    engine.wait(stream.get());
    EXPECT_EQ(reals_of(copy_of(outputs.at("y"), Device::kCpu)),
              reals_of(engine.run({{"x", input}}).at("y")));
  }
}

TEST(GpuNeighbours, MayWaitForTheWholeDeviceAtAnyTime) {
  REQUIRE_GPU();
  std::atomic<bool> is_done = false;
  std::future<int> failures = std::async(std::launch::async, [&] {
    const GpuScope scope;
    const CallersDriver api;
    int count = 0;
    while (!is_done) count += api.cuCtxSynchronize() == CUDA_SUCCESS ? 0 : 1;
    return count;
  });
  {
    const absl::Cleanup stop = [&] { is_done = true; };
    live_a_session(as_time_allows(12, 2));
  }
  EXPECT_EQ(failures.get(), 0);
}

TEST(GpuNeighbours, KeepTheirCaptures) {
  REQUIRE_GPU();
  Engine engine = strict_gpu_engine(two_layer_graph());
  const Tensor x = on_gpu(random_rows(300));
  const Tensor y = on_gpu(x);
  for (const CUstream_flags flags : {CU_STREAM_NON_BLOCKING, CU_STREAM_DEFAULT}) {
    CUstream handle = nullptr;
    check(driver().cuStreamCreate(&handle, flags), "testing");
    const Owned<CUstream> stream(handle);
    engine.run({{"x", x}}, {{"y", y}}, handle);  // Leaves an event on the stream, for the pool.
    const Owned<CUgraphExec> replay = capture(handle, [&] {
      enqueue_fill(address_of(y.data()), 0, y.size_bytes(), handle);
      std::async(std::launch::async, live_a_session, 5).get();
    });
    launch_and_wait(replay, handle);
    EXPECT_THAT(reals_of(copy_of(y, Device::kCpu)), testing::Each(0));
  }
}

// In a process of its own, that call makes all that Fuseline keeps for the GPU.
TEST(GpuNeighbours, KeepACaptureThatSpansTheFirstCall) {
  REQUIRE_GPU();
  const GpuScope scope;
  const Tensor y = on_gpu(random_rows(300));
  const Owned<CUstream> stream = create_stream();
  const Owned<CUgraphExec> replay = capture(stream.get(), [&] {
    enqueue_fill(address_of(y.data()), 0, y.size_bytes(), stream.get());
    std::async(std::launch::async, live_a_session, 1).get();
  });
  launch_and_wait(replay, stream.get());
  EXPECT_THAT(reals_of(copy_of(y, Device::kCpu)), testing::Each(0));
}

TEST(GpuFork, TheChildGetsAnErrorAndMayDropItsSession) {
  REQUIRE_GPU();
  const Tensor x = random_rows(300);
  pid_t child = 0;
  bool is_told_why = false;
  {
    Engine engine = strict_gpu_engine(two_layer_graph());
    const Tensors on_device = {{"x", on_gpu(x)}};
    for (int call = 0; call < 3; ++call) engine.run({{"x", random_rows(3)}});
    const Tensors outputs = engine.run(on_device);
    child = fork();
    if (child == 0) {
      const absl::Status status = guarded([&] {
        engine.run({{"x", x}});
        return absl::OkStatus();
      });
      is_told_why = absl::IsUnavailable(status) &&
                    status.message().find("fork") != std::string::npos &&
                    why_no_gpu() == status.message();
    } else {
      expect_two_layers(x, engine.run(on_device).at("y"));
    }
  }
  if (child == 0) _exit(is_told_why ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace fuseline::cuda
