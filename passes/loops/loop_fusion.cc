// The second half of loop fusion: in the order of execution, each tree merges with the clusters
// that it reads, and with those that read what it does.
//
// Every cluster has a depth, which is greater than that of all it depends on. No path joins two of
// one depth, so merging them makes no cycle, and no search for one is needed.
#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ops/fused/loop_body.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "passes/loops/loop_trees.h"
#include "passes/memory_plan.h"
#include "passes/outline.h"
#include "passes/passes.h"

namespace fuseline {
namespace {

// Each has totals in registers.
constexpr int kMostFusedReductions = 8;

struct LoopCluster {
  Shape domain;
  std::optional<std::vector<int>> reduced_axes;
  bool excludes_reductions;
  int size;
  int reductions;
  int depth = 0;

  // The domain, with the reduced axes at size 1.
  [[nodiscard]] Shape rows() const {
    Shape shape = domain;
    for (const int axis : reduced_axes.value_or(std::vector<int>())) shape[axis] = 1;
    return shape;
  }

  // Whether `read` only spreads a value for each of the cluster's rows back over that row.
  [[nodiscard]] bool can_spread(const TreeRead& read, IndexSpace& reader) const {
    return read.map != nullptr && reduced_axes && !reduced_axes->empty() &&
           reduced_axes->front() + reduced_axes->size() == domain.size() &&
           element_count(reader.domain()) == element_count(domain) &&
           element_count(read.value->shape()) == element_count(rows()) &&
           *read.map == IndexMap::at(reader.in_order(domain).coordinates, rows());
  }
};

// The cluster that holds both, if one kernel can run it.
std::optional<LoopCluster> combined(LoopCluster a, LoopCluster b) {
  if (b.reduced_axes) std::swap(a, b);
  const Dim points = element_count(b.domain);
  const bool agree = b.reduced_axes
                         ? a.domain == b.domain && a.reduced_axes == b.reduced_axes
                         : points == element_count(a.domain) || points == element_count(a.rows());
  a.excludes_reductions |= b.excludes_reductions;
  a.size += b.size;
  a.reductions += b.reductions;
  if (!agree || (a.reduced_axes && a.excludes_reductions) || a.size > kMostLoopNodes ||
      a.reductions > kMostFusedReductions) {
    return std::nullopt;
  }
  return a;
}

class ClusterMerger {
 public:
  explicit ClusterMerger(LoopForest forest)
      : forest_(std::move(forest)), parents_(forest_.trees.size()) {
    std::iota(parents_.begin(), parents_.end(), 0);
    for (const LoopTree& tree : forest_.trees) {
      clusters_.push_back({tree.space.domain(), tree.reduced_axes, tree.excludes_reductions,
                           tree.size, tree.reduced_axes ? 1 : 0});
    }
  }

  void visit(const Node& node) {
    const auto tree = forest_.tree_of.find(&node);
    if (tree == forest_.tree_of.end()) {
      place_opaque(node);
    } else if (forest_.trees[tree->second].root == &node) {
      merge_with_producers(tree->second);
      merge_with_siblings(tree->second);
    }
  }

  std::optional<int> cluster_of(const Node* node) {
    const auto tree = forest_.tree_of.find(node);
    return tree != forest_.tree_of.end() ? std::optional(find(tree->second)) : std::nullopt;
  }

  [[nodiscard]] FusionKind kind_of(int cluster) const {
    return clusters_[cluster].reduced_axes ? kReductionFusion : kLoopFusion;
  }

 private:
  int find(int tree) {
    while (parents_[tree] != tree) tree = parents_[tree] = parents_[parents_[tree]];
    return tree;
  }

  int depth_of(const Value* value) {
    const std::optional<int> cluster = cluster_of(value->producer());
    return cluster ? clusters_[*cluster].depth : opaque_depths_[value->producer()];
  }

  // Constants, and views of opaque values, add no depth.
  void place_opaque(const Node& node) {
    const bool runs = !is_free(node);
    int depth = runs ? 1 : 0;
    for (const Value* operand : node.operands()) {
      depth =
          std::max(depth, depth_of(operand) + (runs || cluster_of(operand->producer()) ? 1 : 0));
    }
    opaque_depths_[&node] = depth;
  }

  // Merges all of `members`, which are distinct, or none.
  bool merge(std::vector<int> members, int depth) {
    // A reduction comes first, because it admits loops of two sizes.
    std::ranges::partition(members, [&](int member) { return clusters_[member].reductions > 0; });
    std::optional<LoopCluster> whole = clusters_[members[0]];
    for (std::size_t i = 1; whole && i < members.size(); ++i) {
      whole = combined(*whole, clusters_[members[i]]);
    }
    if (!whole) return false;
    whole->depth = depth;
    clusters_[members[0]] = *std::move(whole);
    for (const int member : members) parents_[member] = members[0];
    return true;
  }

  // The tree joins all of its deepest producers, or else comes after them.
  void merge_with_producers(int tree) {
    IndexSpace& space = forest_.trees[tree].space;
    const std::vector<TreeRead>& reads = forest_.trees[tree].reads;
    int depth = 0;
    for (const TreeRead& read : reads) depth = std::max(depth, depth_of(read.value));
    clusters_[tree].depth = depth + 1;
    std::vector<int> members = {tree};
    for (const TreeRead& read : reads) {
      if (depth_of(read.value) < depth) continue;
      const std::optional<int> producer = cluster_of(read.value->producer());
      if (!producer || !(read.is_aligned || clusters_[*producer].can_spread(read, space))) return;
      members.push_back(*producer);
    }
    std::ranges::sort(members);
    members.erase(std::unique(members.begin(), members.end()), members.end());
    if (depth > 0) merge(std::move(members), depth);
  }

  // Siblings read the same value, and so save a pass over it; or they end in outputs of the graph
  // or in operands of one fusion, and save a launch without lengthening any value's life.
  void merge_with_siblings(int tree) {
    const int depth = clusters_[find(tree)].depth;
    const auto merge_with = [&](int sibling) {
      if (find(sibling) != find(tree)) merge({find(sibling), find(tree)}, depth);
    };
    const LoopTree& joining = forest_.trees[tree];
    for (const TreeRead& read : joining.reads) {
      if (read.is_aligned) {
        merge_with(readers_.try_emplace({read.value, depth}, tree).first->second);
      }
    }
    const auto merge_with_writer_for = [&](const Node* user) {
      const std::tuple key = {user, to_string(joining.space.domain()), depth};
      merge_with(writers_.try_emplace(key, tree).first->second);
    };
    if (joining.root->result()->is_output()) merge_with_writer_for(nullptr);
    for (const Node* user : joining.root->result()->users()) {
      if (user->as<Fusion>() != nullptr && !joining.excludes_reductions)
        merge_with_writer_for(user);
    }
  }

  LoopForest forest_;
  std::vector<int> parents_;           // By tree: a union-find.
  std::vector<LoopCluster> clusters_;  // Valid at the trees that are their own parents.
  absl::flat_hash_map<const Node*, int> opaque_depths_;
  std::map<std::pair<const Value*, int>, int> readers_;
  std::map<std::tuple<const Node*, std::string, int>, int> writers_;
};

// What a fusion of `members` must give. A Reshape on the way out stays outside, where it is free,
// unless only an assumption says that its operand is as large as the domain.
Values fusion_results(const std::vector<Node*>& members) {
  const absl::flat_hash_set<const Node*> inside(members.begin(), members.end());
  const auto stays_outside = [&](const Value* value) {
    return value->defined_by<Reshape>() != nullptr &&
           (element_count(value->source()->shape()) == element_count(value->shape()) ||
            !inside.contains(value->source()->producer()));
  };
  absl::flat_hash_set<const Value*> seen;
  Values results;
  for (Value* value : escaping_values(members)) {
    while (inside.contains(value->producer()) && stays_outside(value)) value = value->source();
    if (inside.contains(value->producer()) && seen.insert(value).second) results.push_back(value);
  }
  return results;
}

using ClusterMembers = std::map<int, std::vector<Node*>>;

// Gives each cluster that reads a widening Cast a copy of its own, so that only the narrow value
// goes through memory.
void repeat_widening_cast(Graph& graph, const Node& cast, ClusterMerger& merger,
                          ClusterMembers& clusters) {
  Value* wide = cast.result();
  if (wide->is_output() || size_of(wide->element()) <= size_of(cast.operand(0)->element())) return;
  const Users users = wide->users();
  if (!std::ranges::all_of(users, [&](const Node* user) {
        return merger.cluster_of(user) && !gathers_from(*user, wide);
      }))
    return;
  std::map<int, Value*> copies;
  for (Node* user : users) {
    const int cluster = *merger.cluster_of(user);
    if (cluster == merger.cluster_of(&cast)) continue;
    if (!copies.contains(cluster)) {
      copies[cluster] = clusters[cluster]
                            .emplace_back(graph.add(cast.op(), cast.operands(), cast.name()))
                            ->result();
    }
    const auto position = std::ranges::find(user->operands(), wide) - user->operands().begin();
    graph.set_operand(user, static_cast<int>(position), copies[cluster]);
  }
}

}  // namespace

void fuse_loops(Graph& graph, PassContext& context) {
  ClusterMerger merger(grow_loop_trees(graph, context.capabilities));
  for (const Node* node : graph.nodes()) merger.visit(*node);

  ClusterMembers clusters;
  for (Node* node : std::vector(graph.nodes())) {
    const std::optional<int> cluster = merger.cluster_of(node);
    if (!cluster) continue;
    if (node->as<Cast>() != nullptr) repeat_widening_cast(graph, *node, merger, clusters);
    if (node->is_used()) clusters[*cluster].push_back(node);
  }
  std::erase_if(clusters, [](const auto& cluster) {
    return std::ranges::count_if(cluster.second, [](const Node* node) { return !is_free(*node); }) <
           2;
  });
  for (const auto& [cluster, members] : clusters) {
    outline(graph, merger.kind_of(cluster), members, fusion_results(members),
            Captures::kScalarConstants);
  }
}

}  // namespace fuseline
