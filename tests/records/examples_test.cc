#include <unistd.h>

#include <filesystem>

#include "backends/device.h"
#include "examples/find_pattern/find_pattern.h"
#include "examples/kv_store/kv_store.h"
#include "passes/memory_plan.h"
#include "serialization/import/import.h"
#include "tests/records/support.h"

namespace fuseline::records {
namespace {

namespace find_pattern = examples::find_pattern;
namespace kv_store = examples::kv_store;

template <class Function>
Function reloaded(const Function& function) {
  const std::filesystem::path path =
      std::filesystem::path(testing::TempDir()) / absl::StrCat("records", getpid(), ".onnx");
  EXPECT_TRUE(function.model().save(path).ok());
  const Model model = value_or_throw(Model::load(path));
  std::filesystem::remove(path);
  return function.with_model(model);
}

// As built and as reloaded, on none of the records, one, and all.
template <class Function, class Plain>
void expect_agrees(const Function& function, const std::vector<typename Function::Record>& records,
                   Plain plain) {
  std::vector<decltype(std::apply(plain, records[0]))> expected;
  expected.reserve(records.size());
  for (const auto& record : records) expected.push_back(std::apply(plain, record));
  for (const Function& variant : {function, reloaded(function)}) {
    const auto batch = batch_of(variant);
    for (const std::size_t count : {std::size_t{0}, std::size_t{1}, records.size()}) {
      const auto results = value_or_throw(batch.run(std::span(records).first(count)));
      ASSERT_EQ(results.size(), count);
      for (std::size_t i = 0; i < count; ++i) {
        if (results[i] != expected[i]) FAIL() << "record " << i << " differs";
      }
    }
    EXPECT_EQ(message_of(batch.verify(1000)), "OK");
  }
}

std::int64_t launches_on_h100(const Model& model) {
  Graph graph = import_graph(model);
  optimize(graph, {.target = Target::h100()});
  return std::ranges::count_if(graph.nodes(), [](const Node* node) { return !is_free(*node); });
}

CONFORMANCE_TEST(FindPattern, AgreesWithThePlainFunction) {
  const auto function = value_or_throw(find_pattern::compile());
  const auto records = find_pattern::make_records(100'000);
  expect_agrees(function, records, find_pattern::kFindPlainly);
  int matches = 0;
  int positions = 0;
  for (const auto& [found, position] : value_or_throw(batch_of(function).run(records))) {
    matches += found ? 1 : 0;
    positions += position;
  }
  EXPECT_EQ(matches, 89'597);
  EXPECT_EQ(positions, 660'748);
}

CONFORMANCE_TEST(KvStore, AgreesWithThePlainFunction) {
  expect_agrees(value_or_throw(kv_store::compile()), kv_store::make_records(100'000),
                kv_store::kStepPlainly);
}

// Many chunks, the last of them with an odd count.
CONFORMANCE_TEST(RecordExamples, AgreeOnTenMillionRecords) {
  REQUIRE_LARGE_TESTS();
  constexpr std::size_t kCount = 10'000'001;
  expect_agrees(value_or_throw(find_pattern::compile()), find_pattern::make_records(kCount),
                find_pattern::kFindPlainly);
  expect_agrees(value_or_throw(kv_store::compile()), kv_store::make_records(kCount),
                kv_store::kStepPlainly);
}

// The state stays on the device, and each step overwrites it.
CONFORMANCE_TEST(KvStore, CarriesItsStateInPlace) {
  const auto batch = batch_of(value_or_throw(kv_store::compile()));
  const auto resident = [](Tensors tensors) {
    for (auto& [name, tensor] : tensors) tensor = value_or_throw(tensor.copy_to(device_of_test()));
    return tensors;
  };
  std::array script = {kv_store::Record({}, {}, kv_store::kGet, 1, 0)};
  Tensors outputs =
      value_or_throw(batch.session().run(resident(value_or_throw(batch.encode(script)))));
  auto& [keys, values, op, key, value] = script[0];
  for (const kv_store::Record& command : kv_store::make_records(200)) {
    std::tie(std::ignore, std::ignore, op, key, value) = command;
    Tensors inputs = resident(value_or_throw(batch.encode(script)));
    inputs["keys"] = outputs.at("result.0");
    inputs["values"] = outputs.at("result.1");
    ASSERT_TRUE(batch.session().run(inputs, outputs).ok());
    const kv_store::Result expected = std::apply(kv_store::kStepPlainly, script[0]);
    ASSERT_EQ(value_or_throw(batch.decode(outputs)).at(0), expected);
    std::tie(keys, values, std::ignore, std::ignore) = expected;
  }
}

TEST(RecordExamples, FuseIntoOneKernel) {
  EXPECT_EQ(launches_on_h100(value_or_throw(find_pattern::compile()).model()), 1);
  EXPECT_EQ(launches_on_h100(value_or_throw(kv_store::compile()).model()), 1);
}

// A thousand operations and dozens of outputs, some of them constant or unrelated to the rest.
CONFORMANCE_TEST(RecordExamples, ALongFunctionFusesIntoOneKernel) {
  const auto function = value_or_throw(compile(
      [](auto words, auto other) {
        for (int i = 0; i < 360; ++i) {
          words[i % 40] = wrapping_add(words[i % 40], words[(i + 7) % 40] >> 3) ^ 0x55U;
        }
        return std::tuple(words, other + 1, std::array{1, 2}, words[3] < words[9]);
      },
      Argument<std::array<uint32_t, 40>>("words"), Argument<uint8_t>("other")));
  EXPECT_GT(function.live_operations(), 1000);
  EXPECT_EQ(launches_on_h100(function.model()), 1);
  EXPECT_EQ(message_of(batch_of(function).verify(300)), "OK");
}

}  // namespace
}  // namespace fuseline::records
