#include <gmock/gmock.h>

#include "fuseline/graph_builder.h"
#include "graph/host_tensor.h"
#include "tests/support/conformance.h"
#include "tests/support/endurance.h"

namespace fuseline {
namespace {

TEST(SessionMemory, StaysFlatOverManyCallsAndShapes) {
  if (kIsSanitized) GTEST_SKIP() << "a sanitizer holds on to freed memory";
  Endurance endurance(Device::kCpu);
  const std::int64_t before = process_memory().resident_bytes;
  endurance.run_many();
  const std::int64_t growth = process_memory().resident_bytes - before;
  RecordProperty("host_growth_bytes", std::to_string(growth));
  EXPECT_LT(growth, 2 << 20);
}

// Each is far more than any machine has, so no limit needs setting.
CONFORMANCE_TEST(SessionMemory, RunningOutSaysHowMuchWasNeeded) {
  constexpr std::int64_t kSide = 1 << 23;
  constexpr std::int64_t kSquareBytes = kSide * kSide * sizeof(float);
  const auto ones = [](std::int64_t n) {
    return Tensors{{"x", tensor_of_reals(ElementType::kFloat32, {n, 1}, std::vector(n, 1.0))}};
  };
  GraphBuilder graph;
  const auto x = graph.input("x", ElementType::kFloat32, {"n", 1});
  const auto square = graph.node("MatMul", {x, graph.node("Transpose", {x})});
  graph.output("square", square);
  graph.output("sums", graph.node("MatMul", {square, x}));
  const Model model = value_or_throw(graph.build());

  const Tensors too_many = ones(kSide);
  for (const auto& [output, value] : {std::pair("square", 1), std::pair("sums", 9)}) {
    const Session session =
        value_or_throw(Session::create(model, {.device = device_of_test(), .outputs = {output}}));
    const absl::Status status = session.run(too_many).status();
    EXPECT_TRUE(absl::IsResourceExhausted(status)) << status;
    // A GPU tries slices of a value that is no output, and tells what the finest would need.
    const bool is_sliced = device_of_test() == Device::kCuda && std::string_view(output) == "sums";
    const std::int64_t needed = kSquareBytes / (is_sliced ? 32 : 1);
    EXPECT_THAT(status.ToString(), testing::ContainsRegex(absl::StrCat(
                                       "needs ", needed / 10'000'000'000, "[0-9]{10} bytes")));
    EXPECT_EQ(real_at(value_or_throw(session.run(ones(9))).at(output), 8), value);
  }
}

}  // namespace
}  // namespace fuseline
