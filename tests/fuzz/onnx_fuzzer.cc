// Loads any bytes as a model and imports it. One that is small is also optimised for an H100, and
// fused and run on the CPU, which finds what import let through and should not have.
#include <algorithm>
#include <cstdint>

#include "backends/device.h"
#include "ops/control_flow.h"
#include "ops/window.h"
#include "runtime/engine.h"
#include "tests/fuzz/fuzz_target.h"
#include "tests/fuzz/model_mutator.h"
#include "tools/conformance/inputs.h"

namespace fuseline {
namespace {

constexpr std::int64_t kMostFuzzedElements = 1 << 12;

bool is_small(const Extents& shape) {
  double span = 1;
  for (const std::int64_t size : shape) span *= std::max(static_cast<double>(size), 1.0);
  return span <= kMostFuzzedElements;
}

// A valid model may run for any time, which is no fault.
bool runs_briefly(const Graph& graph, const Sizes& sizes) {
  return std::ranges::all_of(graph.nodes(), [&](const Node* node) {
    if (const auto* pool = node->as<Pool>()) {
      Extents taps;
      for (const Window& window : pool->windows) taps.push_back(window.size);
      if (!is_small(taps)) return false;
    }
    const auto fits = [&](const Value* value) { return is_small(evaluate(value->shape(), sizes)); };
    const auto is_brief = [&](const Graph* region) { return runs_briefly(*region, sizes); };
    return node->as<Loop>() == nullptr && std::ranges::all_of(node->results(), fits) &&
           std::ranges::all_of(node->op().regions(), is_brief);
  });
}

void import_and_run(std::span<const std::byte> bytes) {
  const GraphSource source = source_of(value_or_throw(Model::from_bytes(bytes)));
  Specializer imported(source, {.backend = {.passes = {.fusion = false}}, .reference = true});

  const InputSpec spec = {.shapes = input_shapes(source, {.open_size = 5})};
  for (const auto& [name, shape] : spec.shapes) {
    if (!is_small(shape)) return;
  }
  const Tensors inputs = make_inputs(source, spec);
  std::vector<Tensor> ordered;
  for (const DeclaredInput& input : source.inputs) ordered.push_back(inputs.at(input.name));
  const std::shared_ptr<const Binding> binding = imported.bind(ordered);
  if (binding->variant->waits_for_sizes()) return;  // Nothing tells how long it would run.
  const Graph& graph = *binding->variant->graph;
  if (!runs_briefly(graph, binding->sizes)) return;

  const GraphSource fixed = source_of(graph);
  Engine(fixed, {.backend = {.passes = {.target = Target::h100()}}, .reference = true})
      .bind(inputs);
  Engine(fixed, engine_options({}, find_target(Device::kCpu, 1))).run(inputs);
}

}  // namespace
}  // namespace fuseline

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names.
extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t capacity);

extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, std::size_t size) {
  fuseline::succeed_or_refuse([&] { fuseline::import_and_run({data, size}); });
  return 0;
}

// Most changes of bytes get no further than the parser, so most changes are to the model instead.
extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t capacity,
                                               unsigned seed) {
  const std::string model = seed % 4 != 0 ? fuseline::mutated_model({data, size}, seed) : "";
  if (model.empty() || model.size() > capacity) return LLVMFuzzerMutate(data, size, capacity);
  return model.copy(data, capacity);
}
// NOLINTEND(readability-identifier-naming)
