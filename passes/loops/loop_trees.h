// The first half of loop fusion: each node joins its users, where all of them are in one tree.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ops/index_map.h"
#include "passes/capabilities.h"

namespace fuseline {

// The most nodes in one fusion. It bounds a kernel's compile time and parameters.
constexpr int kMostLoopNodes = 8192;

// A value that a tree takes from outside.
struct TreeRead {
  const Value* value;
  const IndexMap* map;  // In the tree's space. Null if a Gather reads it.
  // Whether each point of the tree's domain needs only the element at its own offset.
  bool is_aligned;
};

// Nodes that feed only their root. No other member is a reduction or is used outside.
struct LoopTree {
  Node* root;
  IndexSpace space;
  std::optional<std::vector<int>> reduced_axes;
  bool excludes_reductions = false;
  int size = 0;
  std::vector<TreeRead> reads;
};

struct LoopForest {
  std::deque<LoopTree> trees;
  std::deque<IndexMap> maps;                      // Those that the reads point to.
  absl::flat_hash_map<const Node*, int> tree_of;  // Lacks the nodes that stay alone.
};

LoopForest grow_loop_trees(const Graph& graph, const Capabilities& capabilities);

}  // namespace fuseline
