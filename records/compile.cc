#include <algorithm>

#include "graph/error.h"
#include "records/onnx_writer.h"

namespace fuseline::records::detail {
namespace {

std::vector<Term> trace_arguments(Trace& trace, const Codec& codec) {
  std::vector<Term> arguments;
  for (const Field& field : codec.inputs()) {
    for (const std::string& leaf : field.leaves) {
      arguments.push_back(trace.argument(leaf, field.range));
    }
  }
  return arguments;
}

std::vector<bool> live_terms(const Trace& trace, std::span<const Term> results) {
  std::vector<bool> live(trace.terms().size());
  for (const Term result : results) live[result] = true;
  for (auto term = std::ssize(live) - 1; term >= 0; --term) {
    if (!live[term]) continue;
    for (const Term operand : trace.terms()[term].operands) live[operand] = true;
  }
  return live;
}

void measure(const Trace& trace, const std::vector<bool>& live, Compiled& compiled) {
  std::vector<int> depths(live.size());
  for (std::size_t term = 0; term < live.size(); ++term) {
    const std::vector<Term>& operands = trace.terms()[term].operands;
    if (!live[term] || operands.empty()) continue;
    for (const Term operand : operands) depths[term] = std::max(depths[term], depths[operand] + 1);
    ++compiled.live_operations;
    compiled.depth = std::max(compiled.depth, depths[term]);
  }
}

}  // namespace

absl::StatusOr<Compiled> compile(const Definition& definition, const LeafFunction<Term>& traced) {
  return guarded([&]() -> absl::StatusOr<Compiled> {
    const auto codec = std::make_shared<const Codec>(definition);
    Trace trace;
    const std::vector<Term> arguments = trace_arguments(trace, *codec);
    std::vector<Term> results = traced(arguments);
    const std::vector<LeafLayout>& leaves = definition.result.leaves;
    if (results.size() != leaves.size()) {
      invalid("the function gives ", leaves.size(), " values when it is called, but ",
              results.size(), " when it is traced");
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      results[i] = trace.convert(results[i], leaves[i].type, Overflow::kRefuse);
    }
    if (const std::optional<std::string>& refusal = trace.refusal()) invalid(*refusal);

    const std::vector<bool> live = live_terms(trace, results);
    Compiled compiled = {write_model(trace, live, *codec, arguments, results), codec,
                         definition.plain, 0, 0};
    measure(trace, live, compiled);
    return compiled;
  });
}

}  // namespace fuseline::records::detail
