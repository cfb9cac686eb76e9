#include <string>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "ops/source.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

// Small constants are equal if their bytes are. Large ones only if they share their memory, as
// comparing every weight would cost more than it finds.
std::string constant_identity(const Tensor& tensor) {
  constexpr std::int64_t kMostCompared = 256;
  const std::string type = type_of(tensor).to_string();
  if (tensor.size_bytes() > kMostCompared) {
    return absl::StrCat(type, "@", reinterpret_cast<std::uintptr_t>(tensor.data()));
  }
  const char* bytes = static_cast<const char*>(tensor.data());
  return type + "=" + std::string(bytes, bytes + tensor.size_bytes());
}

}  // namespace

bool merge_duplicates(Graph& graph) {
  absl::flat_hash_map<std::tuple<Values, std::string, std::string>, const Node*> first_of;
  first_of.reserve(graph.nodes().size());
  bool changed = false;
  for (const Node* node : graph.nodes()) {
    if (!node->op().regions().empty()) continue;
    const auto* constant = node->as<Constant>();
    const auto [first, is_new] = first_of.try_emplace(
        {node->operands(), node->op().name(),
         constant != nullptr ? constant_identity(constant->value) : node->op().attributes()},
        node);
    if (is_new) continue;
    for (Value* result : node->results()) {
      graph.replace_uses(result, first->second->result(result->index()));
    }
    changed = true;
  }
  graph.tidy();
  return changed;
}

}  // namespace fuseline
