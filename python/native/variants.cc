#include "python/native/variants.h"

#include <nanobind/nanobind.h>

#include <utility>

#include "backends/device.h"

namespace fuseline::python {

Variants::Variants(const Graph& graph, PassOptions options)
    : source_(graph.clone()), options_(std::move(options)), whole_(compile({})) {}

const ProgramVariant* Variants::smaller_than(const ProgramVariant& variant, const Sizes& sizes) {
  const auto workspace_of = [&](const ProgramVariant& one) {
    return one.executable->describe(sizes).workspace_bytes;
  };
  const std::int64_t too_much = workspace_of(variant);
  for (auto slicing = variant.slicing.finer(sizes); slicing; slicing = slicing->finer(sizes)) {
    const std::string key = slicing->key();
    if (!sliced_.contains(key)) sliced_.emplace(key, compile(*slicing));
    if (workspace_of(sliced_.at(key)) < too_much) return &sliced_.at(key);
  }
  return nullptr;
}

ProgramVariant Variants::compile(const Slicing& slicing) const {
  const nanobind::gil_scoped_release release;
  // The call after one that had bad data is seldom a call of the same program.
  static const auto& deferred_error = *new auto(std::make_shared<DeferredError>());
  BackendOptions options = {.passes = options_, .deferred_error = deferred_error};
  options.passes.slicing = slicing;
  const auto graph = std::make_shared<Graph>(source_.clone());
  std::vector<Remark> remarks = optimize(*graph, options.passes);
  return {slicing, graph, std::move(remarks), make_executable(graph, options)};
}

}  // namespace fuseline::python
