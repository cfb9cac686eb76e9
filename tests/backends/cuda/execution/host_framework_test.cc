// Calls as a host framework makes them: straight on an executable, with its memory and profiler.
#include "backends/cuda/backend.h"
#include "backends/cuda/execution/workspace.h"
#include "backends/device.h"
#include "ops/indexing.h"
#include "tests/backends/cuda/support.h"
#include "tests/support/pair_blocks.h"

namespace fuseline::cuda {
namespace {

using enum ElementType;

// Hands out pieces in turn, full of rubbish, so that a call's addresses wander.
class FrameworkMemory {
 public:
  static constexpr std::int64_t kPieceBytes = 32 << 20;

  FrameworkMemory(int pieces, CUstream stream) : stream_(stream) {
    std::generate_n(std::back_inserter(pieces_), pieces, [] { return allocate(kPieceBytes); });
  }

  Allocate allocator() {
    return [this](std::int64_t bytes) {
      EXPECT_LE(bytes, kPieceBytes);
      void* piece = pieces_[requests++ % pieces_.size()].get();
      enqueue_fill(address_of(piece), 0xFF, bytes, stream_);
      return piece;
    };
  }

  int requests = 0;

 private:
  CUstream stream_;
  std::vector<std::shared_ptr<void>> pieces_;
};

class GpuHostFramework : public testing::Test {
 protected:
  void SetUp() override {
    REQUIRE_GPU();
    const GpuScope scope;
    stream = create_stream();
    options.passes.target = gpu().target;
  }

  std::unique_ptr<Executable> compiled(const Graph& graph) const {
    const auto optimised = std::make_shared<Graph>(graph.clone());
    optimize(*optimised, options.passes);
    return cuda::make_executable(optimised, options);
  }

  BackendOptions options;
  Owned<CUstream> stream;
};

// Products that are too small for a library, so that the plan is one graph.
TEST_F(GpuHostFramework, LayersTakeTurnsInTheCallersMemory) {
  constexpr int kLayers = 7;
  Graph graph;
  Builder builder(graph);
  Value* hidden = graph.add_input("x", {kFloat32, {3, kRowWidth}});
  for (const char* name : {"first", "second"}) {
    Value* weight = graph.add_weight(name, {kFloat32, {kRowWidth, kRowWidth}});
    hidden = builder.pointwise(PointwiseKind::kSin, {builder.project(hidden, weight)});
  }
  graph.add_output("y", hidden);
  const auto executable = compiled(graph);
  Engine reference(source_of(graph), {.reference = true});

  std::vector<std::vector<Tensor>> layers;
  for (int layer = 0; layer < kLayers; ++layer) {
    layers.push_back({on_gpu(random_rows(3)), on_gpu(random_rows(kRowWidth, 1 + layer)),
                      on_gpu(random_rows(kRowWidth, 100 + layer))});
  }
  const Tensor y = on_gpu(random_rows(3));
  FrameworkMemory memory(2, stream.get());
  for (int call = 0; call < 8 * kLayers; ++call) {
    const std::vector<Tensor>& inputs = layers[call % kLayers];
    executable->run({Sizes(), inputs, {&y, 1}, stream.get(), memory.allocator()});
    const Tensors expected =
        reference.run({{"x", inputs[0]}, {"first", inputs[1]}, {"second", inputs[2]}});
    EXPECT_EQ(compare({{"y", copy_of(y, Device::kCpu, stream.get())}},
                      {{"y", copy_of(expected.at("y"), Device::kCpu)}}, {})
                  .fault,
              "");
    EXPECT_EQ(memory.requests, call + 1);
  }
}

// On an H100 the block's kernels take tickets, and the lookup has an alarm. Both need zeroed
// memory.
TEST_F(GpuHostFramework, NoWorkspaceIsHeldForACallOrACapture) {
  PairBlocks blocks({.mask = std::nullopt});
  Value* order = blocks.builder().constant(random_tensor(kInt64, {1, 1, 1, 32}, 0));
  const Graph graph =
      blocks.finish(blocks.builder().emit(Gather{3}, {blocks.triangle(blocks.x()), order}));
  const Sizes sizes = {{"batch", 1}, {"n", 128}};
  const Tensor x = on_gpu(random_tensor(kFloat32, {1, 128, 128, 32}, 1));
  const Tensor y = on_gpu(x);
  const auto result = [&] { return reals_of(copy_of(y, Device::kCpu, stream.get())); };
  compiled(graph)->run({sizes, {&x, 1}, {&y, 1}});
  const std::vector<double> expected = result();

  const auto executable = compiled(graph);
  ASSERT_GT(executable->describe(sizes).workspace_bytes, 2 << 20);
  FrameworkMemory memory(1, stream.get());
  const Call call = {sizes, {&x, 1}, {&y, 1}, stream.get(), memory.allocator()};
  const Owned<CUgraphExec> replay = capture(stream.get(), [&] { executable->run(call); });
  EXPECT_EQ(workspace_bytes_in_process(), 0);
  for (int round = 0; round < 3; ++round) {
    copy_tensor(x, y, stream.get());
    launch_and_wait(replay, stream.get());
    EXPECT_TRUE(result() == expected);
    copy_tensor(x, y, stream.get());
    executable->run(call);
    EXPECT_TRUE(result() == expected);
  }
  EXPECT_LE(workspace_bytes_in_process(), 2 << 20);
}

TEST_F(GpuHostFramework, AnObserverIsToldOfEveryStepOfEveryCall) {
  struct Log final : StepObserver {
    void begin(const Node* node) override { events.push_back(node); }
    void end() override { events.push_back(nullptr); }
    std::vector<const Node*> events;
  };
  const auto executable = compiled(two_layer_graph());
  const Sizes sizes = {{"n", 3}};
  std::vector<const Node*> expected;
  for (const PlanSummary::Step& step : executable->describe(sizes).steps) {
    expected.insert(expected.end(), {step.node, nullptr});
  }
  const Tensor x = on_gpu(random_rows(3));
  const Tensor y = on_gpu(x);
  for (int round = 0; round < 4; ++round) {
    executable->run({sizes, {&x, 1}, {&y, 1}, stream.get()});
    Log log;
    executable->run({.sizes = sizes,
                     .inputs = {&x, 1},
                     .outputs = {&y, 1},
                     .stream = stream.get(),
                     .observer = &log});
    EXPECT_EQ(log.events, expected);
  }
}

}  // namespace
}  // namespace fuseline::cuda
