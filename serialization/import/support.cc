#include "serialization/import/checks.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "serialization/converters/converters.h"
#include "serialization/import/import_limits.h"

namespace fuseline {
namespace {

void check_against_support(const OnnxNode& node, const OpSupport& support, Refusals& refusals) {
  if (std::ssize(node.inputs) > support.most_inputs) {
    refusals.insert(absl::StrCat("unsupported op ", node.op, " with ", node.inputs.size(),
                                 " inputs (at most ", support.most_inputs, ")"));
  }
  const std::vector<std::string> known = absl::StrSplit(support.attributes, ' ', absl::SkipEmpty());
  for (const auto& [name, attribute] : node.attributes) {
    if (std::ranges::find(known, name) == known.end()) {
      refusals.insert(absl::StrCat("unsupported attribute '", name, "' of ", node.op));
    }
    const auto* code = std::get_if<std::int64_t>(&attribute);
    if (code == nullptr || (name != "to" && name != "dtype")) continue;
    try {
      element_type_from_onnx(*code);
    } catch (const Error& error) {
      refusals.insert(absl::StrCat(error.what(), " (", node.op, ")"));
    }
  }
}

void check_nodes(const OnnxGraph& graph, const OnnxModel& model, Refusals& refusals) {
  for (const OnnxNode& node : graph.nodes) {
    const bool is_call = model.function_called_by(node) != nullptr;
    for (const auto& [name, attribute] : node.attributes) {
      const auto* subgraph = std::get_if<std::shared_ptr<const OnnxGraph>>(&attribute);
      if (subgraph == nullptr) continue;
      if (is_call) refusals.insert("unsupported graph attribute of function " + node.op);
      check_nodes(**subgraph, model, refusals);
    }
    if (is_call) continue;
    if (const OpSupport* support = find_support(node)) {
      check_against_support(node, *support, refusals);
    } else {
      refusals.insert(
          absl::StrCat("unsupported op ", node.domain, node.domain.empty() ? "" : ".", node.op));
    }
  }
}

void check_opset(const Opsets& opsets, Refusals& refusals) {
  const auto standard = opsets.find("");
  if (standard != opsets.end() && (standard->second < 1 || standard->second > kNewestOpset)) {
    refusals.insert(absl::StrCat("unsupported opset ", standard->second, " (the newest known is ",
                                 kNewestOpset, ")"));
  }
}

}  // namespace

void find_unsupported(const OnnxModel& model, Refusals& refusals) {
  check_opset(model.opsets, refusals);
  check_nodes(model.graph, model, refusals);
  for (const auto& [key, function] : model.functions) {
    check_opset(function.opsets, refusals);
    check_nodes(function.body, model, refusals);
  }
}

}  // namespace fuseline
