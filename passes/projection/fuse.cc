#include <algorithm>
#include <set>
#include <unordered_set>

#include "absl/container/flat_hash_map.h"
#include "ops/fused/planes.h"
#include "ops/fused/scaled.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/source.h"
#include "ops/weights.h"
#include "passes/outline.h"
#include "passes/passes.h"
#include "passes/projection/body.h"
#include "passes/projection/groups.h"

namespace fuseline {
namespace {

// Finds the ops before a group that its kernel computes for itself, each for the rows in hand.
// Others may use them too: repeating a LayerNorm costs less than reading its result.
class PrologueFinder {
 public:
  PrologueFinder(const ProjectionGroup& group, const Stages& stages, const ProjectionLimits& limits)
      : group_(group), stages_(stages), limits_(limits) {}

  // A value refused on one path must be an input on all, so each refusal starts the search again.
  std::unordered_set<Node*> find() && {
    for (std::size_t refusals = -1; refusals != refused_.size();) {
      refusals = refused_.size();
      members_.clear();
      plane_channels_ = 0;
      visited_.clear();
      for (const Node* node : group_.epilogue) {
        for (Value* operand : node->operands()) take_side_input(operand, node->result()->shape());
      }
      for (Value* operand : group_.operands()) {
        normalize_ = nullptr;
        visited_.clear();
        take(operand, operand->shape(), false, 0);
      }
    }
    return std::move(members_);
  }

 private:
  static constexpr int kDeepest = 16;

  void take_side_input(Value* value, const Shape& shape) {
    if (is_per_row(value) ||
        (limits_.reads_planes_in_epilogue && value->defined_by<FromPlanes>() != nullptr)) {
      take(value, shape, false, 0);
    } else {
      refused_.insert(value);
    }
  }

  void take_per_row(Value* value, int depth) {
    Node* node = value->producer();
    if (node == nullptr || depth == kDeepest || is_weight(value)) return;
    if (limits_.computes_sizes && node->as<Reshape>() != nullptr &&
        value->source()->defined_by<SizeValue>() != nullptr) {
      members_.insert({node, value->source()->producer()});
    } else if (is_elementwise(*node) && members_.insert(node).second) {
      for (Value* operand : node->operands()) take_per_row(operand, depth + 1);
    }
  }

  void take(Value* value, const Shape& shape, bool is_normalized_later, int depth) {
    if (is_per_row(value)) {
      take_per_row(value, 0);
      return;
    }
    if (refused_.contains(value) || !visited_.emplace(value, is_normalized_later).second) return;
    if (depth == kDeepest || value->shape() != shape || !accept(value, is_normalized_later)) {
      refused_.insert(value);
      return;
    }
    Node* node = value->producer();
    members_.insert(node);
    if (node->as<FromPlanes>() != nullptr || node->as<Unscale>() != nullptr) return;
    for (Value* operand : node->operands()) {
      take(operand, shape, is_normalized_later || node == normalize_, depth + 1);
    }
  }

  bool accept(const Value* value, bool is_normalized_later) {
    const Node* node = value->producer();
    if (node == nullptr || stages_.is_open(value) || is_weight(value)) return false;
    if (node->as<FromPlanes>() != nullptr) {
      plane_channels_ += value->shape().back().constant();
      return (!limits_.needs_half_operands || is_half(value->element())) &&
             plane_channels_ <= limits_.most_plane_channels;
    }
    if (node->as<Unscale>() != nullptr) return !is_normalized_later;
    if (node->as<Normalize>() != nullptr) {
      if (normalize_ != nullptr || !has_fusable_types(*node)) return false;
      normalize_ = node;
      return true;
    }
    // What a LayerNorm reads is often a sum that is stored anyway, and cheaper to read than its
    // terms.
    return is_elementwise(*node) && has_fusable_types(*node) &&
           (!is_normalized_later || value->has_one_use() || node->as<Cast>() != nullptr);
  }

  const ProjectionGroup& group_;
  const Stages& stages_;
  const ProjectionLimits& limits_;
  std::unordered_set<const Value*> refused_;
  std::unordered_set<Node*> members_;
  std::int64_t plane_channels_ = 0;
  // Of the branch in hand:
  const Node* normalize_ = nullptr;
  std::set<std::pair<const Value*, bool>> visited_;
};

// The nodes of live weights that a fusion of `members` reads through.
std::vector<Node*> weight_nodes_of(const std::vector<Node*>& members, bool are_packed) {
  Values weights;
  for (const Node* member : members) {
    if (are_packed) {
      weights.insert(weights.end(), member->operands().begin(), member->operands().end());
    } else if (member->as<Contract>() != nullptr) {
      weights.push_back(member->operand(1));
    }
  }
  std::vector<Node*> nodes = live_weight_nodes(weights);
  if (!are_packed) {
    std::erase_if(nodes, [&](const Node* node) {
      return node->as<Transpose>() == nullptr || std::ranges::count(weights, node->result()) == 0;
    });
  }
  return nodes;
}

// A matmul alone is left to the library, unless it can join the kernel that makes its operand.
bool may_be_chained(const Node& matmul, const Stages& stages, const PassContext& context) {
  const auto& limits = context.capabilities.projection.value().hidden_chain;
  const Value* hidden = matmul.operand(0);
  return limits && stages.is_open(hidden) && hidden->has_one_use() && !hidden->is_output() &&
         matmul.result()->shape().back().constant() <= limits->most_result_width;
}

// A matmul that follows a LayerNorm is one that its author would expect to see fused.
void remark_on_near_misses(const Graph& graph, const Stages& stages, PassContext& context) {
  const auto follows_normalize = [](const Value* value) {
    for (int depth = 0; depth < 2 && value->defined_by<Pointwise>() != nullptr; ++depth) {
      value = value->source();
    }
    return value->defined_by<Normalize>() != nullptr;
  };
  for (const Node* node : graph.nodes()) {
    if (!is_row_matmul(*node) || !follows_normalize(node->operand(0))) continue;
    if (const auto obstacle = projection_obstacle(*node, context.capabilities)) {
      context.remark(*node, "not fused: " + *obstacle);
    } else if (context.precision == Precision::kStrict && !stages.is_open(node->result())) {
      context.remark(*node, "not fused: strict precision keeps its operands in float32");
    }
  }
}

}  // namespace

void fuse_projections(Graph& graph, PassContext& context) {
  const Stages stages(graph, context);
  const bool packs_weights = context.capabilities.packs_live_weights;
  remark_on_near_misses(graph, stages, context);
  absl::flat_hash_map<const Node*, std::size_t> positions;
  for (const Node* node : graph.nodes()) positions.emplace(node, positions.size());
  const auto in_order = [&](std::vector<Node*> nodes) {
    std::ranges::sort(nodes, {}, [&](const Node* node) { return positions.at(node); });
    return nodes;
  };

  // Outlining adds values that `stages` does not know, so it comes last.
  std::vector<std::pair<std::vector<Node*>, Values>> fusions;
  for (const ProjectionGroup& group : group_projections(graph, stages, context)) {
    std::vector<Node*> members = in_order(group.nodes());
    Values results = escaping_values(members);
    for (Node* node :
         PrologueFinder(group, stages, context.capabilities.projection.value()).find()) {
      members.push_back(node);
    }
    if (members.size() == 1 && packs_weights && !may_be_chained(*members[0], stages, context)) {
      continue;
    }
    std::ranges::copy(weight_nodes_of(members, packs_weights), std::back_inserter(members));
    if (members.size() > 1 || packs_weights) {
      fusions.emplace_back(in_order(std::move(members)), std::move(results));
    }
  }
  for (const auto& [members, results] : fusions) {
    outline(graph, kProjectionFusion, members, results, Captures::kAllConstants);
  }
}

}  // namespace fuseline
