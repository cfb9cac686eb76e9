// Bad data, in calls that wait, that only enqueue, and that a caller has captured.
#include "backends/cuda/driver/compiler.h"
#include "backends/cuda/plan/poison.h"
#include "ops/control_flow.h"
#include "ops/indexing.h"
#include "tests/backends/cuda/support.h"

namespace fuseline::cuda {
namespace {

using enum ElementType;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Alarm, ThePoisonKernelCompiles) {
  for (const Target& target : {Target::a100(), Target::h100()}) {
    EXPECT_EQ(compile(*poison_kernel(), target).spilled_bytes(), 0);
  }
}

// A lookup, and enough outputs after it for two launches of poison. No NaN would pass their casts.
class GpuAlarm : public testing::Test {
 protected:
  static constexpr int kCasts = 17;

  void SetUp() override {
    REQUIRE_GPU();
    Graph graph;
    Builder builder(graph, "lookup");
    Value* row = builder.emit(
        Gather{0}, {builder.constant(random_rows(5)), graph.add_input("id", {kInt64, {1, 1}})});
    graph.add_output("y", row);
    outputs["y"] = on_gpu(random_rows(1));
    for (int i = 0; i < kCasts; ++i) {
      const std::string name = absl::StrCat("cast", i);
      graph.add_output(name, builder.cast(builder.slice(row, 1, i, 5), kInt16));
      outputs[name] = allocate_tensor(kInt16, {1, 5}, Device::kCuda);
    }
    engine.reset(new Engine(strict_gpu_engine(graph)));  // NOLINT(modernize-make-unique)
    id = allocate_tensor(kInt64, {1, 1}, Device::kCuda);
    stream = create_stream();
  }

  void set_id(std::int64_t value) const {
    copy_tensor(tensor_of_integers(kInt64, {1, 1}, {&value, 1}), id, stream.get());
  }
  void enqueue() const { engine->run({{"id", id}}, outputs, stream.get()); }
  [[nodiscard]] std::vector<double> read(const std::string& name) const {
    return reals_of(copy_of(outputs.at(name), Device::kCpu, stream.get()));
  }

  void expect_poison() const {
    EXPECT_THAT(read("y"), Each(testing::IsNan()));
    for (int i = 0; i < kCasts; ++i) EXPECT_THAT(read(absl::StrCat("cast", i)), Each(-32768));
  }

  void expect_one_report_and_recovery() const {
    set_id(0);
    EXPECT_THAT([&] { enqueue(); },
                ThrowsMessage<Error>(AllOf(HasSubstr("an earlier call"),
                                           HasSubstr("'lookup': an index is out of range"))));
    enqueue();
    EXPECT_EQ(read("y")[0], real_at(random_rows(5), 0));
  }

  std::unique_ptr<Engine> engine;
  Tensor id;
  Tensors outputs;
  Owned<CUstream> stream;
};

TEST_F(GpuAlarm, FailsACallThatWaits) {
  for (const std::int64_t bad : {5, -6, 1 << 30}) {
    set_id(bad);
    EXPECT_THAT([&] { engine->run({{"id", id}}); },
                ThrowsMessage<Error>(testing::StartsWith("node 'lookup': an index is out")));
    set_id(-5);
    EXPECT_EQ(real_at(copy_of(engine->run({{"id", id}}).at("y"), Device::kCpu), 0),
              real_at(random_rows(5), 0));
  }
}

TEST_F(GpuAlarm, PoisonsAnEnqueuedCallAndFailsTheNext) {
  for (int round = 0; round < 3; ++round) {
    set_id(5);
    enqueue();
    expect_poison();
    expect_one_report_and_recovery();
  }
}

TEST_F(GpuAlarm, IsReportedByAWaitOrByACallThatWaits) {
  const Tensors good = {{"id", random_tensor(kInt64, {1, 1}, 0)}};
  set_id(5);
  enqueue();
  EXPECT_THAT([&] { engine->wait(stream.get()); }, ThrowsMessage<Error>(HasSubstr("'lookup'")));
  engine->wait(stream.get());
  enqueue();
  EXPECT_THAT([&] { engine->run(good, outputs, stream.get()); },
              ThrowsMessage<Error>(HasSubstr("an earlier call")));
  engine->run(good, outputs, stream.get());
}

TEST_F(GpuAlarm, IsRaisedByEachReplayOfACallersGraph) {
  const Owned<CUgraphExec> replay = capture(stream.get(), [&] { enqueue(); });
  for (int round = 0; round < 2; ++round) {
    set_id(0);
    launch_and_wait(replay, stream.get());
    EXPECT_EQ(read("y")[0], real_at(random_rows(5), 0));
    set_id(5);
    launch_and_wait(replay, stream.get());
    expect_poison();
    expect_one_report_and_recovery();
  }
}

// The loop goes on for as long as 1 / x is zero, which is what the kernel makes of x = 0.
TEST(GpuAlarmInALoop, EndsIt) {
  REQUIRE_GPU();
  const Type number = {kInt64, {}};
  auto body = std::make_shared<Graph>();
  Builder inner(*body);
  body->add_input("trip", number);
  Value* x = body->add_input("x", number);
  Value* quotient = inner.div(inner.scalar(kInt64, 1), x);
  body->add_output("go", inner.pointwise(PointwiseKind::kEqual, {quotient, x}));
  body->add_output("next", quotient);
  Graph graph;
  Builder outer(graph);
  graph.add_output("y",
                   outer.emit(Loop{body, 1, 0}, {outer.scalar(kInt64, 1e18), outer.scalar(kBool, 1),
                                                 graph.add_input("x", number)}));
  const Tensor zero = tensor_of_reals(kInt64, {}, std::vector{0.0});
  EXPECT_THAT([&] { strict_gpu_engine(graph).run({{"x", zero}}); },
              ThrowsMessage<Error>(HasSubstr("divided by zero")));
}

}  // namespace
}  // namespace fuseline::cuda
