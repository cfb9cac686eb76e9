#include "backends/cpu/backend.h"

#include <gmock/gmock.h>
#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <list>
#include <thread>

#include "backends/cpu/workspace.h"
#include "backends/device.h"
#include "graph/host_tensor.h"
#include "ops/contract.h"
#include "ops/indexing.h"
#include "ops/recurrent.h"
#include "ops/source.h"
#include "ops/window.h"
#include "tests/backends/cpu/support.h"
#include "tests/support/attention_graphs.h"
#include "tests/support/resources.h"

namespace {
std::atomic<int> allocations = 0;
}  // namespace

#ifndef FUSELINE_SANITIZED
// NOLINTBEGIN(cppcoreguidelines-no-malloc)
void* operator new(std::size_t bytes) {
  ++allocations;
  void* memory = std::malloc(bytes + 1);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
// NOLINTEND(cppcoreguidelines-no-malloc)
#endif

namespace fuseline::cpu {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using enum ElementType;

std::unique_ptr<Executable> executable_of(TestGraph& graph, const BackendOptions& options = {}) {
  graph.graph().tidy();
  return cpu::make_executable(std::make_shared<Graph>(graph.graph().clone()), options);
}

Tensor filled_with(Extents shape, float value) {
  const Tensor tensor = host_tensor(kFloat32, std::move(shape));
  std::ranges::fill(tensor.values<float>(), value);
  return tensor;
}

// x[n] -> (x + x) * x, through the arena.
std::unique_ptr<Executable> twice_the_square(const BackendOptions& options = {}) {
  TestGraph graph;
  Value* x = graph.input({Dim::symbol("n")});
  graph.output({graph.mul(graph.add(x, x), x)});
  return executable_of(graph, options);
}

TEST(CpuBackend, AnOutputMayBeTheBufferOfAnInput) {
  TestGraph graph;
  graph.output({graph.slice(graph.input({200}), 0, 199, 200, -1)});
  const Tensor state = random_tensor(kFloat32, {200}, 1);
  std::vector<double> reversed = reals_of(state);
  std::ranges::reverse(reversed);
  executable_of(graph)->run({{}, {&state, 1}, {&state, 1}});
  EXPECT_EQ(reals_of(state), reversed);
}

TEST(CpuBackend, RefusesAWorkspaceOverTheLimitAndWritesNothing) {
  const auto executable = twice_the_square({.memory_limit = 1 << 20});
  const Sizes sizes = {{"n", 1 << 18}};
  const Tensor x = filled_with({1 << 18}, 3);
  const Tensor y = filled_with({1 << 18}, -1);
  const std::string needed = absl::StrCat(executable->describe(sizes).workspace_bytes, " bytes");
  EXPECT_THAT([&] { executable->run({sizes, {&x, 1}, {&y, 1}}); },
              ThrowsMessage<Error>(HasSubstr(needed)));
  EXPECT_EQ(std::ranges::count(y.values<float>(), -1), y.size());
}

TEST(CpuBackend, TakesItsWorkspaceFromTheCaller) {
  const auto executable = twice_the_square();
  const Sizes sizes = {{"n", 1000}};
  const Tensor x = filled_with({1000}, 3);
  const Tensor y = filled_with({1000}, 0);
  std::vector<Tensor> lent;
  const auto allocate = [&](std::int64_t bytes) {
    return lent.emplace_back(filled_with({bytes / 4}, 0)).data();
  };
  executable->run({.sizes = sizes, .inputs = {&x, 1}, .outputs = {&y, 1}, .allocate = allocate});
  EXPECT_THAT(reals_of(y), Each(18));
  ASSERT_EQ(lent.size(), 1);
  EXPECT_EQ(lent[0].size_bytes(), executable->describe(sizes).workspace_bytes);
  EXPECT_EQ(std::ranges::count(lent[0].values<float>(), 6), 1000);
}

// Each thread has scratch of its own, so the workspace shows how many a call plans for.
TEST(CpuBackend, EachCallChoosesItsThreads) {
  const Sizes sizes = {{"n", 1 << 21}};
  const Tensor x = filled_with({1 << 21}, 3);
  const auto executable = twice_the_square({.passes = {.target = host_target(2)}});
  for (const int threads : {3, 1, 0, 3}) {
    const Tensor y = filled_with({1 << 21}, 0);
    Tensor lent;
    const auto allocate = [&](std::int64_t bytes) {
      return (lent = host_tensor(kUInt8, {bytes})).data();
    };
    executable->run({sizes, {&x, 1}, {&y, 1}, std::nullopt, allocate, threads});
    EXPECT_EQ(std::ranges::count(y.values<float>(), 18), y.size());
    const Target target = host_target(threads > 0 ? threads : 2);
    EXPECT_EQ(lent.size(),
              twice_the_square({.passes = {.target = target}})->describe(sizes).workspace_bytes);
  }
}

TEST(CpuBackend, TellsAnObserverOfEachStepEvenOfOneThatFails) {
  struct Recorder : StepObserver {
    void begin(const Node* node) override { log.emplace_back(node ? node->op().name() : "copy"); }
    void end() override { log.emplace_back("end"); }
    std::vector<std::string> log;
  } recorder;
  TestGraph graph;
  Value* index = graph.input({1}, kInt64);
  graph.output({graph.emit(Gather{0}, {graph.weight({5}), index}), index});
  const auto executable = executable_of(graph);
  const std::array outputs = {filled_with({1}, 0), host_tensor(kInt64, {1})};
  const auto run = [&](std::int64_t value) {
    const Tensor input = tensor_of_integers(kInt64, {1}, Extents{value});
    executable->run(
        {.sizes = {}, .inputs = {&input, 1}, .outputs = outputs, .observer = &recorder});
  };
  run(4);
  EXPECT_THROW(run(5), Error);
  const std::string gather(Op(Gather{0}).name());
  EXPECT_THAT(recorder.log, ElementsAre(gather, "end", "copy", "end", gather, "end"));
}

TEST(CpuBackend, ConcurrentCallsPlanManySizes) {
  const auto executable = twice_the_square({.checked_memory = true});
  std::atomic<int> wrong = 0;
  std::vector<std::jthread> callers;
  for (int caller = 1; caller <= 4; ++caller) {
    callers.emplace_back([&, caller] {
      for (std::int64_t n = 1; n <= 150; ++n) {
        const Tensor x = filled_with({n}, static_cast<float>(caller));
        const Tensor y = filled_with({n}, 0);
        executable->run({{{"n", n}}, {&x, 1}, {&y, 1}});
        if (std::ranges::count(y.values<float>(), 2 * caller * caller) != n) ++wrong;
      }
    });
  }
  callers.clear();
  EXPECT_EQ(wrong, 0);
}

TEST(CpuBackend, ARepeatedCallAllocatesNothing) {
  if (kIsSanitized) GTEST_SKIP() << "the sanitizer has an operator new of its own";
  TestGraph graph;
  Value* x = graph.emit(Normalize{1e-5F}, {graph.input({Dim::symbol("sequence_length"), 2, 8})});
  Value* state = graph.weight({1, 2, 4});
  x = graph.emit(Recurrent{Cell::kGru},
                 {graph.project(x, graph.weight({8, 6})), graph.weight({1, 12, 6}),
                  graph.weight({1, 12, 4}), graph.weight({1, 24}), state});
  x = graph.emit(Contract{"tbi", "tbj", "tij"}, {x, x});
  graph.output(
      {graph.reduce(ReduceKind::kSum, graph.transpose(graph.mul(x, x), {2, 1, 0}), {1, 2})});
  const auto executable = executable_of(graph);
  const Sizes sizes = {{"sequence_length", 9}};
  const Tensor input = random_tensor(kFloat32, {9, 2, 8}, 1);
  const Tensor output = filled_with({4, 1, 1}, 0);
  const Call call = {sizes, {&input, 1}, {&output, 1}};
  const int at_first = allocations;
  executable->run(call);
  const int after_planning = allocations;
  executable->run(call);
  EXPECT_EQ(allocations, after_planning);
  EXPECT_GT(after_planning, at_first);
  // oneDNN's allocations go unseen here.
  for (const auto& step : executable->describe(sizes).steps) {
    EXPECT_THAT(step.action, ::testing::Not(HasSubstr("dnnl")));
  }
}

TEST(CpuBackend, ARepeatedAttentionAllocatesNothing) {
  if (kIsSanitized) GTEST_SKIP() << "the sanitizer has an operator new of its own";
  auto graph = std::make_shared<Graph>(attention_graph({.bias = AttentionForm::Bias::kAlongQueries,
                                                        .mask = AttentionForm::Mask::kAdded,
                                                        .has_gate = true}));
  optimize(*graph, {});
  const InputSpec spec = attention_sizes(1, 4, 30, 9);
  const Tensors named = make_inputs(source_of(*graph), spec);
  std::vector<Tensor> inputs;
  for (const std::string& name : graph->input_names()) inputs.push_back(named.at(name));
  const Tensor output = filled_with(named.at("gate").shape(), 0);
  const Call call = {spec.sizes, inputs, {&output, 1}};
  const auto executable = cpu::make_executable(graph, {});
  executable->run(call);
  const int after_planning = allocations;
  executable->run(call);
  EXPECT_EQ(allocations, after_planning);
}

TEST(CpuBackend, ARecurrenceFlushesDenormalsAndRestoresTheMode) {
  TestGraph graph;
  const auto constant = [&](Extents shape, float value) {
    return graph.constant(filled_with(std::move(shape), value));
  };
  // The state halves at each step, and would end at 2^-135.
  const Recurrent op = {.cell = Cell::kRnn, .functions = {{GateFunction::Kind::kRelu}}};
  graph.output({graph.emit_all(
      op, {constant({135, 1, 1}, 0), constant({1, 1, 1}, 0), constant({1, 1, 1}, 0.5),
           constant({1, 2}, 0), graph.input({1, 1, 1})})[1]});
  const Tensor state = filled_with({1, 1, 1}, 1);
  executable_of(graph)->run({{}, {&state, 1}, {&state, 1}});
  EXPECT_THAT(reals_of(state), Each(0));
  const volatile float tiny = 0x1p-126F;
  EXPECT_GT(tiny / 2, 0);
}

TEST(CpuBackend, NamesAnIndexOutOfRange) {
  TestGraph graph;
  graph.output({graph.emit(Gather{0}, {graph.weight({5}), graph.input({2}, kInt64)})});
  const Tensor indices = tensor_of_integers(kInt64, {2}, Extents{4, -6});
  const Tensor output = filled_with({2}, 0);
  EXPECT_THAT([&] { executable_of(graph)->run({{}, {&indices, 1}, {&output, 1}}); },
              ThrowsMessage<Error>(HasSubstr("index -6 is out of range for an axis of size 5")));
}

TEST(CpuBackend, SaysWhichStepsRunOnTheReference) {
  TestGraph graph;
  graph.output({graph.emit(CumSum{}, {graph.input({3})})});
  const auto executable = executable_of(graph);
  EXPECT_EQ(executable->describe({}).steps.at(0).action, "reference");
  const Tensor x = filled_with({3}, 2);
  executable->run({{}, {&x, 1}, {&x, 1}});
  EXPECT_THAT(reals_of(x), ElementsAre(2, 4, 6));
}

// Runs `largest_double`, and returns how much the process has grown.
std::int64_t run_with_workspace(Executable& executable, std::int64_t bytes) {
  const Tensor x = filled_with({bytes / 4}, 3);
  const std::int64_t before = process_memory().resident_bytes;
  const Tensor y = filled_with({1}, 0);
  executable.run({{{"n", x.size()}}, {&x, 1}, {&y, 1}});
  EXPECT_THAT(reals_of(y), Each(6));
  return process_memory().resident_bytes - before;
}

std::unique_ptr<Executable> largest_double() {
  TestGraph graph;
  Value* x = graph.input({Dim::symbol("n")});
  graph.output({graph.reduce(ReduceKind::kMax, graph.add(x, x), {0})});
  return executable_of(graph);
}

TEST(CpuBackend, ExecutablesShareIdleWorkspacesWhichEndWithTheLast) {
  if (kIsSanitized) GTEST_SKIP() << "the sanitizer adds memory of its own";
  std::array executables = {largest_double(), largest_double()};
  EXPECT_GT(run_with_workspace(*executables[0], 64 << 20), 60 << 20);
  EXPECT_LT(run_with_workspace(*executables[1], 64 << 20), 8 << 20);
  const std::int64_t before = process_memory().resident_bytes;
  executables = {};
  EXPECT_LT(process_memory().resident_bytes, before - (60 << 20));
}

TEST(CpuBackend, IdleWorkspacesAreBoundedInBytes) {
  if (kIsSanitized) GTEST_SKIP() << "the sanitizer adds memory of its own";
  constexpr std::int64_t kBound = WorkspacePool::kIdleBytes;
  const auto executable = largest_double();
  const std::int64_t before = process_memory().resident_bytes;
  EXPECT_LT(run_with_workspace(*executable, kBound + (64 << 20)), kBound + (8 << 20));
  {
    std::list<WorkspacePool::Lease> calls;
    for (int i = 0; i < 3; ++i) {
      std::memset(calls.emplace_back(*WorkspacePool::shared(), kBound / 2).data(), 1, kBound / 2);
    }
  }
  EXPECT_LT(process_memory().resident_bytes, before + kBound + (8 << 20));
}

TEST(CpuBackend, CachedPlansAreBoundedInBytes) {
  if (kIsSanitized) GTEST_SKIP() << "the sanitizer holds on to freed memory";
  const auto growth = [](std::int64_t first, std::int64_t count, const auto& build) {
    TestGraph graph;
    Value* x = graph.input({1, 4, Dim::symbol("n")});
    graph.output({graph.reduce(ReduceKind::kMax, build(graph, x), {0, 1, 2})});
    const auto executable = executable_of(graph);
    const Tensor values = filled_with({4 * (first + count)}, 1);
    const Tensor y = filled_with({1, 1, 1}, 0);
    const auto bytes_in_use = [] {
      malloc_trim(0);
      return process_memory().resident_bytes;
    };
    const std::int64_t before = bytes_in_use();
    for (std::int64_t n = first; n < first + count; ++n) {
      const Tensor input = Tensor::borrow(kFloat32, {1, 4, n}, values.data());
      executable->run({{{"n", n}}, {&input, 1}, {&y, 1}});
    }
    return bytes_in_use() - before;
  };
  const auto table_of_windows = [](TestGraph& graph, Value* x) {
    return graph.emit(Pool{PoolKind::kMax, {{2}}}, {x});
  };
  const auto table_of_positions = [](TestGraph& graph, Value* x) {
    return graph.mul(x, graph.cast(graph.emit(Iota{Dim::symbol("n")}, {}), kFloat32));
  };
  const auto long_batch = [](TestGraph& graph, Value* x) {
    Value* rows = graph.reshape(x, {Dim::symbol("n"), 2, 2});
    return graph.emit(Contract{"bik", "bkj", "bij"}, {rows, rows});
  };
  const auto library_code = [](TestGraph& graph, Value* x) {
    x = graph.reshape(x, {1, 4, Dim::symbol("n"), 1, 1});
    for (std::int64_t taps = 5; taps < 15; ++taps) {
      x = graph.emit(Convolution{{{taps}, {1}, {1}}},
                     {x, graph.weight({16, x->shape()[1].constant(), taps, 1, 1}, 0.1)});
    }
    return x;
  };
  EXPECT_LT(growth(150'000, 40, table_of_windows), 64 << 20);
  EXPECT_LT(growth(300'000, 40, table_of_positions), 64 << 20);
  EXPECT_LT(growth(100'000, 40, long_batch), 64 << 20);
  EXPECT_LT(growth(900, 120, library_code), 64 << 20);
}

}  // namespace
}  // namespace fuseline::cpu
