#include "tools/dump/modules.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "ops/fused/fusion.h"

namespace fuseline {
namespace {

using ModulePath = std::vector<std::string>;

// The last entry of a list such as "['', 'block', 'block.norm', 'layer_norm']" is the op.
std::string module_in_scopes(const std::string& scopes) {
  const std::vector<std::string> parts = absl::StrSplit(scopes, '\'');
  return parts.size() >= 5 ? parts[parts.size() - 4] : "";
}

// The last part of "/layers/layers.0/norm/Add" is the op, and a numbered one repeats its list.
std::string module_in_name(const std::string& name) {
  ModulePath parts = absl::StrSplit(name, '/', absl::SkipEmpty());
  ModulePath path;
  for (std::size_t i = 0; i + 1 < parts.size(); ++i) {
    if (!path.empty() && parts[i].starts_with(path.back() + ".")) path.pop_back();
    path.push_back(parts[i]);
  }
  return absl::StrJoin(path, ".");
}

// What all share, and then the next part of each.
std::string joined_modules(const std::vector<ModulePath>& paths) {
  if (paths.empty()) return "";
  ModulePath shared = paths.front();
  for (const ModulePath& path : paths) {
    shared.erase(std::ranges::mismatch(shared, path).in1, shared.end());
  }
  ModulePath branches;
  for (const ModulePath& path : paths) {
    if (path.size() > shared.size() && std::ranges::count(branches, path[shared.size()]) == 0) {
      branches.push_back(path[shared.size()]);
    }
  }
  if (!branches.empty()) shared.push_back("{" + absl::StrJoin(branches, ", ") + "}");
  return absl::StrJoin(shared, ".");
}

}  // namespace

std::string ModuleNames::of(const Node& node) const {
  std::vector<ModulePath> paths;
  const auto add = [&](const Node& member) {
    const auto found = by_label_.find(member.name());
    if (found != by_label_.end()) paths.push_back(absl::StrSplit(found->second, '.'));
  };
  if (const auto* fusion = node.as<Fusion>()) {
    for (const Node* member : fusion->body->nodes()) add(*member);
  } else {
    add(node);
  }
  return joined_modules(paths);
}

void ModuleNames::add_nodes(const OnnxGraph& graph) {
  for (const OnnxNode& node : graph.nodes) {
    std::string module =
        node.scopes.empty() ? module_in_name(node.label()) : module_in_scopes(node.scopes);
    if (!module.empty()) by_label_.emplace(node.label(), std::move(module));
    for (const auto& [name, attribute] : node.attributes) {
      if (const auto* body = std::get_if<std::shared_ptr<const OnnxGraph>>(&attribute)) {
        add_nodes(**body);
      }
    }
  }
}

}  // namespace fuseline
