// kv_store [RECORDS [MODEL.onnx]]
#include "kv_store.h"

namespace {

using examples::require;
namespace example = examples::kv_store;

struct Command {
  std::uint8_t op;
  std::uint8_t key;
  std::uint16_t value;
};

// One store, carried from each step to the next.
template <class Batch>
void run_script(const Batch& batch) {
  using example::kDelete, example::kGet, example::kPut;
  constexpr std::array kNames = {"get", "put", "delete"};
  example::Keys keys = {};
  example::Values values = {};
  for (const auto [op, key, value] : {Command{kPut, 3, 100},
                                      {kPut, 7, 200},
                                      {kGet, 3, 0},
                                      {kPut, 3, 150},
                                      {kDelete, 3, 0},
                                      {kGet, 3, 0},
                                      {kPut, 9, 300},
                                      {kGet, 7, 0}}) {
    const std::array records = {example::Record(keys, values, op, key, value)};
    bool found = false;
    std::uint16_t previous = 0;
    std::tie(keys, values, found, previous) = require(batch.run(records)).front();
    std::printf("%-6s key %d: %s, previous value %d\n", kNames[op], key,
                found ? "found" : "not found", previous);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const auto function = require(example::compile());
  const auto records =
      example::make_records(examples::read_command_line(argc, argv, function.model()));
  const auto batch = require(function.batch());
  run_script(batch);

  std::size_t hits = 0;
  for (const auto& [keys, values, found, previous] : require(batch.run(records))) {
    hits += found ? 1 : 0;
  }
  std::printf("%zu of %zu independent stores hold their key\n", hits, records.size());
  examples::report(function, records, example::kStepPlainly);
}
