#include "fuseline/session.h"

#include <gtest/gtest.h>

#include <thread>

#include "backends/device.h"
#include "examples/models.h"
#include "fuseline/graph_builder.h"
#include "graph/host_tensor.h"
#include "tests/support/conformance.h"
#include "tools/conformance/compare.h"

namespace fuseline {
namespace {

constexpr ElementType kF32 = ElementType::kFloat32;

// sum = a + b and difference = a - b, over [n, 2].
Model sum_and_difference() {
  GraphBuilder graph;
  const auto a = graph.input("a", kF32, {"n", 2});
  const auto b = graph.input("b", kF32, {"n", 2});
  graph.output("sum", graph.node("Add", {a, b}));
  graph.output("difference", graph.node("Sub", {a, b}));
  return value_or_throw(graph.build());
}

Tensor pair_of(double first, double second) {
  return tensor_of_reals(kF32, {1, 2}, std::vector{first, second});
}

Session session_of(const Model& model, SessionOptions options = {}) {
  options.device = device_of_test();
  return value_or_throw(Session::create(model, options));
}

std::vector<double> host_values(const Tensor& tensor) {
  return reals_of(copy_of(tensor, Device::kCpu));
}

TEST(Session, SaysWhatWasExpectedOfAnInput) {
  const Session session = session_of(sum_and_difference());
  const Tensor good = pair_of(1, 2);
  const auto refusal = [&](const Tensors& inputs) {
    const absl::Status status = session.run(inputs).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
    return std::string(status.message());
  };
  EXPECT_EQ(refusal({{"a", good}}), "input 'b' is missing; the model expects float32[n,2]");
  EXPECT_EQ(refusal({{"a", good}, {"c", good}}),
            "the model has no input 'c'; it takes 'a' float32[n,2], 'b' float32[n,2]");
  EXPECT_EQ(refusal({{"a", good}, {"b", host_tensor(ElementType::kInt32, {1, 2})}}),
            "input 'b' is int32, but the model expects float32[n,2]");
  EXPECT_EQ(refusal({{"a", good}, {"b", host_tensor(kF32, {1, 3})}}),
            "input 'b' has shape [1,3], but the model expects float32[n,2]");
  EXPECT_EQ(refusal({{"a", good}, {"b", host_tensor(kF32, {2})}}),
            "input 'b' has shape [2], but the model expects float32[n,2]");
  EXPECT_EQ(refusal({{"a", good}, {"b", host_tensor(kF32, {4, 2})}}),
            "input 'b' has shape [4,2], but the model expects float32[n,2], and n is 1 elsewhere");
  EXPECT_EQ(refusal({{"a", good}, {"b", Tensor::borrow(kF32, {-1, 2}, good.data())}}),
            "input 'b' has shape [-1,2], but the model expects float32[n,2]");
  EXPECT_EQ(refusal({{"a", good}, {"b", Tensor::borrow(kF32, {1, 2}, nullptr)}}),
            "input 'b' has null data");
  EXPECT_TRUE(session.run({{"a", good}, {"b", good}}).ok());
}

TEST(Session, SaysWhatWasExpectedOfAnOutputBuffer) {
  const Session session = session_of(sum_and_difference());
  const Tensors inputs = {{"a", pair_of(1, 2)}, {"b", pair_of(3, 4)}};
  const Tensor good = pair_of(0, 0);
  const auto refusal = [&](const Tensors& outputs) {
    return std::string(session.run(inputs, outputs).message());
  };
  EXPECT_EQ(refusal({{"sum", good}}), "output 'difference' needs a buffer of float32[1,2]");
  EXPECT_EQ(refusal({{"total", good}}),
            "the session has no output 'total'; it gives 'sum', 'difference'");
  EXPECT_EQ(refusal({{"sum", good}, {"difference", host_tensor(kF32, {2})}}),
            "the buffer of output 'difference' is float32[2], but these inputs give float32[1,2]");
  EXPECT_EQ(refusal({{"sum", good}, {"difference", good}}),
            "the buffers of outputs 'sum' and 'difference' overlap");
  EXPECT_EQ(host_values(good), (std::vector<double>{0, 0}));
}

TEST(Session, RefusesWrongOptions) {
  const auto refusal = [](const SessionOptions& options) {
    return std::string(Session::create(sum_and_difference(), options).status().message());
  };
  EXPECT_EQ(refusal({.outputs = {"total"}}),
            "the model has no output 'total'; it gives 'sum', 'difference'");
  EXPECT_EQ(refusal({.threads = -1}), "the number of threads must be from 0 to 1024, not -1");
  EXPECT_EQ(refusal({.threads = 1 << 20}),
            "the number of threads must be from 0 to 1024, not 1048576");
  EXPECT_EQ(refusal({.memory_limit = -1}), "the memory limit must be 0 or more, not -1");
  EXPECT_EQ(refusal({.device = Device::kCuda}),
            why_no_gpu().empty() ? "" : "no usable GPU: " + why_no_gpu());
}

TEST(TensorMemory, AnImpossibleAllocationIsAStatus) {
  EXPECT_TRUE(absl::IsInvalidArgument(Tensor::allocate(kF32, {-1}).status()));
  EXPECT_FALSE(Tensor::allocate(kF32, {1LL << 40, 1LL << 40}).ok());
  EXPECT_TRUE(absl::IsResourceExhausted(Tensor::allocate(kF32, {1LL << 50}).status()));
}

CONFORMANCE_TEST(Session, ComputesOnlyTheWantedOutputs) {
  const Session session = session_of(sum_and_difference(), {.outputs = {"difference"}});
  const Tensors outputs = value_or_throw(session.run({{"a", pair_of(5, 7)}, {"b", pair_of(1, 2)}}));
  ASSERT_EQ(outputs.size(), 1);
  EXPECT_EQ(reals_of(outputs.at("difference")), (std::vector<double>{4, 5}));
}

CONFORMANCE_TEST(Session, UpdatesInputsInPlace) {
  for (const bool fusion : {false, true}) {
    const Session session = session_of(sum_and_difference(), {.fusion = fusion});
    const Tensor a = copy_of(pair_of(5, 7), session.device());
    const Tensor b = copy_of(pair_of(1, 2), session.device());
    for (int step = 0; step < 4; ++step) {
      ASSERT_TRUE(session.run({{"a", a}, {"b", b}}, {{"sum", a}, {"difference", b}}).ok());
    }
    EXPECT_EQ(host_values(a), (std::vector<double>{20, 28}));
    EXPECT_EQ(host_values(b), (std::vector<double>{4, 8}));
  }
}

TEST(Session, PutsOutputsOnGpuIfAnyInputIs) {
  REQUIRE_GPU();
  for (const Device device : {Device::kCpu, Device::kCuda}) {
    const Session session =
        value_or_throw(Session::create(sum_and_difference(), {.device = device}));
    const Tensor a = value_or_throw(pair_of(5, 7).copy_to(Device::kCuda));
    const Tensor sum = value_or_throw(session.run({{"a", a}, {"b", pair_of(1, 2)}})).at("sum");
    EXPECT_EQ(sum.device(), Device::kCuda);
    EXPECT_EQ(host_values(sum), (std::vector<double>{6, 9}));
  }
}

CONFORMANCE_TEST(Session, SaysHowMuchWorkspaceItNeedsAndWorksAfterwards) {
  const Model model = value_or_throw(examples::triangle_block(64, 64));
  const auto inputs = [&](int n) {
    return make_inputs(source_of(model), {.sizes = {{"batch", 1}, {"n", n}}});
  };
  const Session small = session_of(model, {.memory_limit = 1 << 20});
  const absl::Status status = small.run(inputs(160)).status();
  ASSERT_TRUE(absl::IsResourceExhausted(status)) << status;
  EXPECT_TRUE(small.run(inputs(4)).ok());

  const std::string message(status.message());
  const std::int64_t needed = std::stoll(message.substr(message.find_first_of("123456789")));
  EXPECT_FALSE(session_of(model, {.memory_limit = needed - 1}).run(inputs(160)).ok());
  const Tensors limited =
      value_or_throw(session_of(model, {.memory_limit = needed}).run(inputs(160)));
  const Tensors free = value_or_throw(session_of(model).run(inputs(160)));
  EXPECT_EQ(compare(limited, free, {.fast = device_of_test() == Device::kCuda}).fault, "");
}

// Each thread takes the calls in its own order, on a session that has seen none of their shapes.
void expect_threads_agree(const Model& model) {
  constexpr int kThreads = 8;
  constexpr int kShapes = 7;
  const Session alone = session_of(model);
  std::vector<Tensors> inputs;
  std::vector<Tensors> expected;
  for (int i = 0; i < kShapes; ++i) {
    inputs.push_back(
        make_inputs(source_of(model), {.open_batch = 1 + i % 3, .open_size = 1 + 2 * i}, i));
    expected.push_back(value_or_throw(alone.run(inputs.back())));
  }
  const Session shared = session_of(model);
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      for (int call = 0; call < 2 * kShapes; ++call) {
        const int i = (thread + call * (1 + thread % (kShapes - 1))) % kShapes;
        const absl::StatusOr<Tensors> outputs = shared.run(inputs[i]);
        ASSERT_TRUE(outputs.ok()) << outputs.status();
        EXPECT_EQ(compare(*outputs, expected[i], {}).error, 0) << "shape " << i;
      }
    });
  }
}

CONFORMANCE_TEST(SessionThreads, ShareATriangleBlock) {
  expect_threads_agree(value_or_throw(examples::triangle_block(64, 64)));
}

CONFORMANCE_TEST(SessionThreads, ShareAnLstm) {
  expect_threads_agree(value_or_throw(examples::lstm_classifier(32, 64, 2, 10)));
}

}  // namespace
}  // namespace fuseline
