#include "backends/cpu/backend.h"

#include <gmock/gmock.h>
#include <sched.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "backends/cpu/parallel.h"
#include "graph/host_tensor.h"
#include "ops/contract.h"
#include "ops/indexing.h"
#include "ops/recurrent.h"
#include "tests/backends/cpu/support.h"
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
  return make_executable(std::make_shared<Graph>(graph.graph().clone()), options);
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

TEST(CpuBackend, ConcurrentCallsOutnumberTheCachedPlans) {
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

TEST(CpuBackend, TheDefaultThreadsFollowTheAffinity) {
  EXPECT_EQ(host_target(5).processors, 5);
  std::jthread([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(host_target().processors, 1);
  });
}

// More shares than cores, so that threads take over each other's.
TEST(CpuBackend, EveryShareOfAPhaseEndsBeforeTheNextPhase) {
  constexpr int kShares = 7;
  constexpr int kPhases = 500;
  std::array<std::atomic<int>, kShares> done = {};
  std::atomic<int> out_of_turn = 0;
  parallel_phases(kShares, kPhases, [&](std::int64_t phase, int share) {
    const auto is_behind = [&](int count) { return count < phase; };
    if (done[share] != phase || std::ranges::any_of(done, is_behind)) ++out_of_turn;
    ++done[share];
  });
  EXPECT_EQ(out_of_turn, 0);
  for (const int count : done) EXPECT_EQ(count, kPhases);
}

}  // namespace
}  // namespace fuseline::cpu
