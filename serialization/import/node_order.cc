#include <set>

#include "absl/container/flat_hash_map.h"
#include "graph/error.h"
#include "serialization/import/checks.h"

namespace fuseline {
namespace {

constexpr int kDefinedByNoNode = -1;

// The position of the node that defines each name.
absl::flat_hash_map<std::string, int> definitions_in(const OnnxGraph& graph) {
  absl::flat_hash_map<std::string, int> definitions;
  const auto define = [&](const std::string& name, int node) {
    if (!name.empty() && !definitions.emplace(name, node).second) {
      invalid("'", name, "' is defined twice");
    }
  };
  for (const OnnxPort& input : graph.inputs) define(input.name, kDefinedByNoNode);
  for (const auto& [name, tensor] : graph.initializers) define(name, kDefinedByNoNode);
  for (int node = 0; node < std::ssize(graph.nodes); ++node) {
    for (const std::string& name : graph.nodes[node].outputs) define(name, node);
  }
  return definitions;
}

std::set<std::string> order_and_find_outer_names(OnnxGraph& graph);

// Orders the node's subgraphs, and returns what the node and they read.
std::vector<std::string> names_read_by(OnnxNode& node) {
  std::vector<std::string> names = node.inputs;
  for (auto& [name, attribute] : node.attributes) {
    auto* subgraph = std::get_if<std::shared_ptr<const OnnxGraph>>(&attribute);
    if (subgraph == nullptr) continue;
    auto ordered = std::make_shared<OnnxGraph>(**subgraph);
    for (const std::string& outer : order_and_find_outer_names(*ordered)) names.push_back(outer);
    *subgraph = std::move(ordered);
  }
  std::erase(names, "");
  return names;
}

// Depth first from the outputs, and iterative, as graphs can be deep.
std::set<std::string> order_and_find_outer_names(OnnxGraph& graph) {
  enum class Visit : std::uint8_t { kNotYet, kOpen, kDone };
  struct Step {
    int node;
    std::vector<std::string> unvisited;
  };
  const absl::flat_hash_map<std::string, int> definitions = definitions_in(graph);
  std::vector<OnnxNode> nodes = std::exchange(graph.nodes, {});
  std::vector<Visit> visits(nodes.size());
  std::set<std::string> outer_names;

  std::vector<Step> path = {{kDefinedByNoNode, {}}};
  for (const OnnxPort& output : graph.outputs) path[0].unvisited.push_back(output.name);
  while (path.size() > 1 || !path[0].unvisited.empty()) {
    Step& step = path.back();
    if (step.unvisited.empty()) {
      visits[step.node] = Visit::kDone;
      graph.nodes.push_back(std::move(nodes[step.node]));
      path.pop_back();
      continue;
    }
    const std::string name = std::move(step.unvisited.back());
    step.unvisited.pop_back();
    const auto definition = definitions.find(name);
    if (definition == definitions.end()) {
      outer_names.insert(name);
    } else if (const int node = definition->second;
               node != kDefinedByNoNode && visits[node] != Visit::kDone) {
      if (visits[node] == Visit::kOpen) invalid("the graph has a cycle through '", name, "'");
      visits[node] = Visit::kOpen;
      path.push_back({node, names_read_by(nodes[node])});
    }
  }
  return outer_names;
}

}  // namespace

void order_nodes(OnnxGraph& graph) {
  const std::set<std::string> undefined = order_and_find_outer_names(graph);
  if (!undefined.empty()) invalid("'", *undefined.begin(), "' is used but never defined");
}

}  // namespace fuseline
