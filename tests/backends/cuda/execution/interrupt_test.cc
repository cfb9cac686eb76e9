#include "graph/interrupt.h"

#include <future>

#include "ops/control_flow.h"
#include "tests/backends/cuda/support.h"

namespace fuseline::cuda {
namespace {

using enum ElementType;

struct CtrlC {};

template <class Work>
void expect_interrupted(const Work& work) {
  const InterruptScope scope([] { throw CtrlC(); });
  EXPECT_THROW(work(), CtrlC);
}

TEST(GpuInterrupt, EndsAnEndlessLoop) {
  REQUIRE_GPU();
  const Type number = {kInt64, {}};
  auto body = std::make_shared<Graph>();
  Builder inner(*body);
  Value* trip = body->add_input("trip", number);
  Value* sum = body->add_input("sum", number);
  body->add_output("go", inner.scalar(kBool, 1));
  body->add_output("next", inner.add(sum, trip));
  Graph graph;
  Builder outer(graph);
  graph.add_output("y", outer.emit(Loop{body, 1, 0}, {graph.add_input("trips", number),
                                                      outer.scalar(kBool, 1), outer.size(0)}));
  Engine engine = strict_gpu_engine(graph);
  const auto sum_below = [&](double trips) {
    return real_at(engine.run({{"trips", tensor_of_reals(kInt64, {}, {&trips, 1})}}).at("y"), 0);
  };
  EXPECT_EQ(sum_below(5), 10);
  expect_interrupted([&] { sum_below(1e18); });
  EXPECT_EQ(sum_below(1000), 499500);
}

// The stream stands still until the test lets it go, so only an interrupt can end the waits.
TEST(GpuInterrupt, EndsAWaitAndLeavesTheCallersMemoryAlone) {
  REQUIRE_GPU();
  const GpuScope scope;
  Engine engine = strict_gpu_engine(two_layer_graph());
  const Owned<CUstream> stream = create_stream();
  for (const std::int64_t rows : {3, 3000}) {  // Through the page-locked buffer, and past it.
    const Tensor x = random_rows(rows);
    const Tensors input = {{"x", on_gpu(x)}};
    const Tensor y = random_rows(rows, 1);
    engine.run(input, {{"y", random_rows(rows)}}, stream.get());

    std::promise<void> go;
    std::future<void> gate = go.get_future();
    const auto stand_still = [](void* until) { static_cast<std::future<void>*>(until)->wait(); };
    check(CallersDriver().cuLaunchHostFunc(stream.get(), stand_still, &gate), "testing");
    expect_interrupted([&] { engine.run(input, {{"y", y}}, stream.get()); });
    expect_interrupted([&] { engine.wait(stream.get()); });
    go.set_value();

    const InterruptScope harmless([] {});
    const Tensor other = random_rows(rows, 2);
    const Tensor result = random_rows(rows);
    engine.run({{"x", other}}, {{"y", result}}, stream.get());
    expect_two_layers(other, result);
    EXPECT_EQ(reals_of(y), reals_of(random_rows(rows, 1)));
  }
}

}  // namespace
}  // namespace fuseline::cuda
