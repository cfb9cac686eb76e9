#include "passes/loops/loop_trees.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "ops/fused/loop_body.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "passes/memory_plan.h"

namespace fuseline {
namespace {

// A node is computed once for each route to it, and a Concat tests every part at every point.
constexpr std::size_t kMostRoutes = 4;
constexpr std::size_t kMostConcatParts = 16;

// One way in which a tree needs a value.
struct Route {
  const IndexMap* map;
  bool repeats = false;  // Whether many points of the domain need the same element.
};

using Routes = absl::InlinedVector<Route, 1>;

// Whether computing `node` at every point that it is broadcast to costs less than a launch.
bool is_cheap_to_repeat(const Node& node) {
  using enum PointwiseKind;
  constexpr std::array kCheap = {kAdd,   kSub,  kMul,         kMin, kMax, kNeg, kAbs, kRelu,
                                 kEqual, kLess, kLessOrEqual, kNot, kAnd, kOr,  kXor, kSelect};
  const auto* pointwise = node.as<Pointwise>();
  return pointwise == nullptr || std::ranges::count(kCheap, pointwise->kind) > 0 ||
         element_count(node.result()->shape()) == 1;
}

// Whether reading through `node` is slow without the loop kernel's tiles.
bool needs_tiles(const Node& node) {
  constexpr std::int64_t kCachedElements = 1 << 16;
  const auto* transpose = node.as<Transpose>();
  if (transpose == nullptr || transpose->permutation.empty()) return false;
  const Dim count = element_count(node.result()->shape());
  return transpose->permutation.back() != node.result()->rank() - 1 &&
         !(count.is_constant() && count.constant() <= kCachedElements);
}

class TreeGrower {
 public:
  explicit TreeGrower(const Capabilities& capabilities) : capabilities_(capabilities) {}

  LoopForest grow(const Graph& graph) {
    for (Node* node : std::views::reverse(graph.nodes())) {
      if (!is_fusible(*node) || (capabilities_.packs_live_weights && is_computed_ahead(*node)))
        continue;
      if (const std::optional<int> tree = tree_of_users(*node); tree && may_join(*node, *tree)) {
        add(*node, *tree, routes_to_[{*tree, node->result()}]);
      } else if (may_be_root(*node)) {
        plant(node);
      }
    }
    list_reads(graph);
    return std::move(forest_);
  }

 private:
  [[nodiscard]] bool is_fusible(const Node& node) const {
    if (const auto* gather = node.as<Gather>()) {
      return capabilities_.loops_gather && gather->is_in_range &&
             node.operand(0) != node.operand(1);
    }
    if (node.as<Concat>() == nullptr) return is_loop_op(node);
    return !is_free(node) && (is_stack(node) || node.operands().size() <= kMostConcatParts);
  }

  // A Reshape is free, and is a root only to pass on a computed value.
  [[nodiscard]] bool may_be_root(const Node& node) const {
    if (node.as<Reshape>() == nullptr) return !is_free(node);
    const Node* producer = node.operand(0)->producer();
    return producer != nullptr && is_fusible(*producer);
  }

  [[nodiscard]] std::optional<int> tree_of_users(const Node& node) const {
    if (node.result()->is_output()) return std::nullopt;
    std::optional<int> tree;
    for (const Node* user : node.result()->users()) {
      if (gathers_from(*user, node.result())) return std::nullopt;
      const auto found = forest_.tree_of.find(user);
      if (found == forest_.tree_of.end() || (tree && *tree != found->second)) return std::nullopt;
      tree = found->second;
    }
    return tree;
  }

  bool may_join(const Node& node, int tree) {
    const Routes& routes = routes_to_[{tree, node.result()}];
    const LoopTree& joined = forest_.trees[tree];
    if (reduced_axes(node) || joined.size >= kMostLoopNodes || routes.size() > kMostRoutes ||
        node.operands().size() > kMostConcatParts || (joined.reduced_axes && needs_tiles(node))) {
      return false;
    }
    return is_cheap_to_repeat(node) || std::ranges::none_of(routes, &Route::repeats);
  }

  // The domain of a stack or a reduction is that of its operands.
  static bool is_over_operands(const Node& root) { return is_stack(root) || reduced_axes(root); }

  void plant(Node* root) {
    const Value* whole = is_over_operands(*root) ? root->operand(0) : root->result();
    forest_.trees.push_back({.root = root,
                             .space = IndexSpace(whole->shape()),
                             .reduced_axes = reduced_axes(*root),
                             .excludes_reductions = is_stack(*root)});
    add(*root, static_cast<int>(forest_.trees.size()) - 1,
        {{&forest_.maps.emplace_back(forest_.trees.back().space.identity())}});
  }

  void add(const Node& node, int tree, const Routes& routes) {
    LoopTree& joined = forest_.trees[tree];
    forest_.tree_of[&node] = tree;
    ++joined.size;
    joined.excludes_reductions |= needs_tiles(node);
    const bool keeps_routes = &node == joined.root && is_over_operands(node);
    for (int i = 0; i < std::ssize(node.operands()); ++i) {
      if (gathers_from(node, node.operand(i))) continue;
      Routes& known = routes_to_[{tree, node.operand(i)}];
      for (Route route : routes) {
        if (!keeps_routes) route = extend(route, node, i, joined.space);
        const auto is_same = [&](const Route& other) { return *other.map == *route.map; };
        if (std::ranges::none_of(known, is_same)) known.push_back(route);
      }
    }
  }

  // The route to an operand of a node that `route` leads to.
  Route extend(const Route& route, const Node& node, int operand, IndexSpace& space) {
    const bool broadcasts =
        is_elementwise(node) || node.as<Broadcast>() != nullptr || node.as<Gather>() != nullptr;
    if (broadcasts && node.operand(operand)->shape() == node.result()->shape()) return route;
    return {&forest_.maps.emplace_back(space.of_operand(node, operand, *route.map)),
            broadcasts || route.repeats};
  }

  // In the graph's order, so that fusion does not depend on addresses.
  void list_reads(const Graph& graph) {
    for (const Node* node : graph.nodes()) {
      const auto tree = forest_.tree_of.find(node);
      if (tree == forest_.tree_of.end()) continue;
      for (const Value* operand : node->operands()) {
        const auto source = forest_.tree_of.find(operand->producer());
        if (source != forest_.tree_of.end() && source->second == tree->second) continue;
        LoopTree& reader = forest_.trees[tree->second];
        if (gathers_from(*node, operand)) reader.reads.push_back({operand, nullptr, false});
        Routes& routes = routes_to_[{tree->second, operand}];
        for (const Route& route : routes) {
          const bool is_aligned =
              *route.map == reader.space.identity() &&
              element_count(operand->shape()) == element_count(reader.space.domain());
          reader.reads.push_back({operand, route.map, is_aligned});
        }
        routes.clear();  // Another node of the tree may read it too.
      }
    }
  }

  const Capabilities& capabilities_;
  LoopForest forest_;
  std::map<std::pair<int, const Value*>, Routes> routes_to_;  // From a tree, to a value.
};

}  // namespace

LoopForest grow_loop_trees(const Graph& graph, const Capabilities& capabilities) {
  return TreeGrower(capabilities).grow(graph);
}

}  // namespace fuseline
