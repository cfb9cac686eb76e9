#include "fuseline/batch_norm.h"

#include <algorithm>
#include <cstring>

#include "backends/device.h"
#include "fuseline/session.h"
#include "graph/host_tensor.h"
#include "passes/memory_plan.h"
#include "serialization/import/import.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

using enum ElementType;

constexpr std::int64_t kChannels = 12;

Model training_model(ElementType type, const std::vector<GraphBuilder::Size>& shape,
                     const BatchNormOptions& options = {}) {
  GraphBuilder graph;
  const BatchNormOutputs step =
      add_training_batch_norm(graph,
                              {.x = graph.input("x", type, shape),
                               .scale = graph.constant(random_tensor(type, {kChannels}, 1)),
                               .bias = graph.constant(random_tensor(type, {kChannels}, 2)),
                               .running_mean = graph.input("mean", kFloat32, {kChannels}),
                               .running_variance = graph.input("variance", kFloat32, {kChannels})},
                              options);
  graph.output("y", graph.node("Relu", {step.y}));
  graph.output("new_mean", step.running_mean);
  graph.output("new_variance", step.running_variance);
  return value_or_throw(graph.build());
}

Tensor on(Device device, const Tensor& tensor) { return value_or_throw(tensor.copy_to(device)); }

CONFORMANCE_TEST(BatchNorm, TrainsOnRowsAndImagesOfEachType) {
  for (const ElementType type : {kFloat32, kFloat16, kBFloat16}) {
    expect_conforms(training_model(type, {"n", kChannels}),
                    {{.sizes = {{"n", 2}}}, {.sizes = {{"n", 301}}}});
    expect_conforms(
        training_model(type, {"n", kChannels, 3, "w"}, {.unbiased_running_variance = true}),
        {{.sizes = {{"n", 1}, {"w", 5}}}, {.sizes = {{"n", 4}, {"w", 8}}}});
  }
}

CONFORMANCE_TEST(BatchNorm, InfersWithGivenStatistics) {
  GraphBuilder graph;
  const auto parameter = [&](const char* name) { return graph.input(name, kFloat32, {kChannels}); };
  graph.output("y", graph.node("BatchNormalization",
                               {graph.input("x", kFloat16, {"n", kChannels, "w"}),
                                parameter("scale"), parameter("bias"), parameter("mean"),
                                graph.node("Exp", {parameter("log")})}));
  expect_conforms(value_or_throw(graph.build()));
}

TEST(BatchNorm, TakesAFollowingReluIntoItsLastKernel) {
  for (const bool unbiased : {false, true}) {
    Graph graph = import_graph(
        training_model(kFloat16, {"n", kChannels, "w"}, {.unbiased_running_variance = unbiased}));
    optimize(graph, {.target = Target::h100()});
    // The statistics with their update, and then the output.
    EXPECT_EQ(std::ranges::count_if(graph.nodes(), [](Node* node) { return !is_free(*node); }), 2);
  }
}

TEST(BatchNorm, RefusesParametersOfAnotherSize) {
  GraphBuilder graph;
  const GraphBuilder::Value parameter = graph.input("p", kFloat32, {3});
  graph.output("y", graph.node("BatchNormalization", {graph.input("x", kFloat32, {2, 4}), parameter,
                                                      parameter, parameter, parameter}));
  const absl::StatusOr<Model> model = graph.build();
  const absl::Status status = model.ok() ? Session::create(*model).status() : model.status();
  EXPECT_NE(status.message().find("channel axis differ: 3 and 4"), std::string::npos) << status;
}

// PyTorch's rule, in float64: running = 0.9 * running + 0.1 * the batch's unbiased statistic.
void update_like_pytorch(const Tensor& x, std::vector<double>& means,
                         std::vector<double>& variances) {
  const auto rows = static_cast<double>(x.shape()[0]);
  for (std::int64_t c = 0; c < kChannels; ++c) {
    double mean = 0;
    double squares = 0;
    for (std::int64_t i = c; i < x.size(); i += kChannels) mean += real_at(x, i) / rows;
    for (std::int64_t i = c; i < x.size(); i += kChannels) {
      squares += std::pow(real_at(x, i) - mean, 2);
    }
    means[c] = 0.9 * means[c] + 0.1 * mean;
    variances[c] = 0.9 * variances[c] + 0.1 * squares / (rows - 1);
  }
}

CONFORMANCE_TEST(BatchNorm, UpdatesItsStatisticsInPlaceOnceAStep) {
  const Device device = device_of_test();
  const Session session = value_or_throw(Session::create(
      training_model(kFloat32, {"n", kChannels}, {.unbiased_running_variance = true}),
      {.device = device}));
  std::vector<double> means(kChannels, 0);
  std::vector<double> variances(kChannels, 1);
  const Tensor mean = on(device, tensor_of_reals(kFloat32, {kChannels}, means));
  const Tensor variance = on(device, tensor_of_reals(kFloat32, {kChannels}, variances));
  for (int step = 0; step < 100; ++step) {
    const Tensor x =
        random_tensor(kFloat32, {step == 98 ? 20000 : 2 + step % 7, kChannels}, step, 3);
    update_like_pytorch(x, means, variances);
    const absl::Status status =
        session.run({{"x", on(device, x)}, {"mean", mean}, {"variance", variance}},
                    {{"y", on(device, x)}, {"new_mean", mean}, {"new_variance", variance}});
    ASSERT_TRUE(status.ok()) << status;
  }
  for (std::int64_t c = 0; c < kChannels; ++c) {
    EXPECT_NEAR(real_at(on(Device::kCpu, mean), c), means[c], 1e-5);
    EXPECT_NEAR(real_at(on(Device::kCpu, variance), c), variances[c], 1e-5 * variances[c]);
  }
}

CONFORMANCE_TEST(BatchNorm, GivesTheSameBitsOnEveryRun) {
  const Session session = value_or_throw(
      Session::create(training_model(kFloat32, {"n", kChannels}), {.device = device_of_test()}));
  const Tensors inputs = {{"x", random_tensor(kFloat32, {40000, kChannels}, 1)},
                          {"mean", random_tensor(kFloat32, {kChannels}, 2)},
                          {"variance", random_tensor(kFloat32, {kChannels}, 3)}};
  const Tensors first = value_or_throw(session.run(inputs));
  for (int run = 0; run < 5; ++run) {
    for (const auto& [name, tensor] : value_or_throw(session.run(inputs))) {
      EXPECT_EQ(std::memcmp(tensor.data(), first.at(name).data(), tensor.size_bytes()), 0) << name;
    }
  }
}

}  // namespace
}  // namespace fuseline
