#include "passes/loops/loop_trees.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "ops/fused/loop_body.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "passes/memory_plan.h"

namespace fuseline {
namespace {

// A node is computed once for each route to it, and a Concat tests every part at every place.
constexpr std::size_t kMostRoutes = 4;
constexpr std::size_t kMostConcatParts = 16;

// How a place of the domain leads to the element of a value that it needs. Equal routes have one
// number, and route 0 leads to the element at the same offset.
struct Route {
  bool repeats = false;  // Whether many places need the same element.
  std::optional<std::pair<Shape, Shape>> broadcast;
};

// Whether computing `node` at every place that it is broadcast to costs less than a launch.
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

bool is_fusible(const Node& node) {
  if (node.as<Concat>() == nullptr) return is_loop_op(node);
  return !is_free(node) && (is_stack(node) || node.operands().size() <= kMostConcatParts);
}

// A Reshape is free, and is a root only to pass on a computed value.
bool may_be_root(const Node& node) {
  if (node.as<Reshape>() == nullptr) return !is_free(node);
  const Node* producer = node.operand(0)->producer();
  return producer != nullptr && is_fusible(*producer);
}

class TreeGrower {
 public:
  LoopForest grow(const Graph& graph, const Capabilities& capabilities) {
    for (Node* node : std::views::reverse(graph.nodes())) {
      if (!is_fusible(*node) || (capabilities.packs_live_weights && is_computed_ahead(*node)))
        continue;
      if (const std::optional<int> tree = tree_of_users(*node); tree && may_join(*node, *tree)) {
        add(*node, *tree, std::set(routes_to_[{*tree, node->result()}]));
      } else if (may_be_root(*node)) {
        add(*node, plant(node), {0});
      }
    }
    list_reads(graph);
    return std::move(forest_);
  }

 private:
  [[nodiscard]] std::optional<int> tree_of_users(const Node& node) const {
    if (node.result()->is_output()) return std::nullopt;
    std::optional<int> tree;
    for (const Node* user : node.result()->users()) {
      const auto found = forest_.tree_of.find(user);
      if (found == forest_.tree_of.end() || (tree && *tree != found->second)) return std::nullopt;
      tree = found->second;
    }
    return tree;
  }

  bool may_join(const Node& node, int tree) {
    const std::set<int>& routes = routes_to_[{tree, node.result()}];
    const LoopTree& joined = forest_.trees[tree];
    if (reduced_axes(node) || joined.size >= kMostLoopNodes || routes.size() > kMostRoutes ||
        node.operands().size() > kMostConcatParts || (joined.reduced_axes && needs_tiles(node))) {
      return false;
    }
    return is_cheap_to_repeat(node) ||
           std::ranges::none_of(routes, [&](int route) { return routes_[route].repeats; });
  }

  int plant(Node* root) {
    const bool is_over_operand = is_stack(*root) || reduced_axes(*root);
    forest_.trees.push_back(
        {.root = root,
         .domain = (is_over_operand ? root->operand(0) : root->result())->shape(),
         .reduced_axes = reduced_axes(*root),
         .excludes_reductions = is_stack(*root)});
    return static_cast<int>(forest_.trees.size()) - 1;
  }

  void add(const Node& node, int tree, const std::set<int>& routes) {
    LoopTree& joined = forest_.trees[tree];
    forest_.tree_of[&node] = tree;
    ++joined.size;
    joined.excludes_reductions |= needs_tiles(node);
    const bool is_over_operands = &node == joined.root && (is_stack(node) || joined.reduced_axes);
    for (int i = 0; i < std::ssize(node.operands()); ++i) {
      for (const int route : routes) {
        routes_to_[{tree, node.operand(i)}].insert(is_over_operands ? 0 : extend(route, node, i));
      }
    }
  }

  // The route to an operand of a node that `route` leads to.
  int extend(int route, const Node& node, int operand) {
    const Shape& from = node.operand(operand)->shape();
    const Shape& to = node.result()->shape();
    const bool is_broadcast = is_elementwise(node) || node.as<Broadcast>() != nullptr;
    if (node.as<Reshape>() != nullptr || (is_broadcast && from == to)) return route;
    const std::string move =
        is_broadcast ? "" : absl::StrCat(node.op().name(), node.op().attributes(), "#", operand);
    const auto [entry, is_new] = route_numbers_.try_emplace(
        absl::StrCat(route, to_string(from), to_string(to), move), routes_.size());
    if (is_new) {
      Route extended = {.repeats = is_broadcast || routes_[route].repeats};
      if (is_broadcast && route == 0) extended.broadcast = {from, to};
      routes_.push_back(std::move(extended));
    }
    return entry->second;
  }

  // In the graph's order, so that fusion does not depend on addresses.
  void list_reads(const Graph& graph) {
    for (const Node* node : graph.nodes()) {
      const auto tree = forest_.tree_of.find(node);
      if (tree == forest_.tree_of.end()) continue;
      for (const Value* operand : node->operands()) {
        const auto source = forest_.tree_of.find(operand->producer());
        if (source != forest_.tree_of.end() && source->second == tree->second) continue;
        for (const int route : std::exchange(routes_to_[{tree->second, operand}], {})) {
          forest_.trees[tree->second].reads.push_back(
              {operand, route == 0, routes_[route].broadcast});
        }
      }
    }
  }

  LoopForest forest_;
  std::vector<Route> routes_ = {Route{}};
  std::unordered_map<std::string, int> route_numbers_;
  std::map<std::pair<int, const Value*>, std::set<int>> routes_to_;  // From a tree, to a value.
};

}  // namespace

LoopForest grow_loop_trees(const Graph& graph, const Capabilities& capabilities) {
  return TreeGrower().grow(graph, capabilities);
}

}  // namespace fuseline
