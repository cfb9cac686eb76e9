// A stretch is the nodes that give one value, as far back as a slice of it along some axis needs
// only slices of theirs, and nothing else needs those. Run once for each slice, it holds only a
// slice of each value inside it.
#include <algorithm>
#include <map>
#include <optional>
#include <ranges>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ops/contract.h"
#include "ops/fused/fusion.h"
#include "ops/movement.h"
#include "passes/passes.h"
#include "passes/slicing/node_part.h"

namespace fuseline {
namespace {

struct Stretch {
  struct Member {
    Node* node;
    std::vector<Portion> results;
  };

  Value* root;
  int axis;
  std::vector<Member> members;  // From the last to run.
  // Of the values inside it that a kernel must store: in all, and the most from one kernel.
  std::int64_t stored_bytes = 0;
  std::int64_t peak_bytes = 0;
};

class StretchFinder {
 public:
  StretchFinder(const Graph& graph, const Slicing& slicing) : graph_(graph), slicing_(slicing) {
    for (const Node* node : graph.nodes()) positions_.emplace(node, positions_.size());
  }

  // They share no node, and later ones come first.
  std::vector<Stretch> find() && {
    std::vector<Stretch> found;
    for (const Node* node : graph_.nodes() | std::views::reverse) {
      if (node->results().size() != 1 || taken_.contains(node)) continue;
      Stretch best = {};
      for (int axis = 0; axis < node->result()->rank(); ++axis) {
        if (typical(node->result()->shape()[axis]) < 2 * slicing_.count) continue;
        Stretch stretch = grow(node->result(), axis);
        if (stretch.stored_bytes > best.stored_bytes) best = std::move(stretch);
      }
      for (const Stretch::Member& member : best.members) taken_.insert(member.node);
      if (best.stored_bytes > 0) found.push_back(std::move(best));
    }
    return found;
  }

 private:
  // The axis along which members read a value, with the operands that do so.
  struct Demand {
    int axis;
    absl::flat_hash_set<std::pair<const Node*, int>> uses;
  };

  [[nodiscard]] std::int64_t typical(const Dim& size) const {
    try {
      return size.evaluate(slicing_.typical_sizes);
    } catch (const Error&) {
      return 0;  // It is not known before the graph runs, or has no meaning at these sizes.
    }
  }

  [[nodiscard]] Stretch grow(Value* root, int axis) const {
    Stretch stretch = {root, axis};
    absl::flat_hash_map<const Value*, Demand> demands;
    std::map<std::size_t, Node*, std::greater<>> pending = {
        {positions_.at(root->producer()), root->producer()}};
    for (; !pending.empty(); pending.erase(pending.begin())) {
      Node* node = pending.begin()->second;
      std::vector<Portion> results;
      std::int64_t bytes = 0;
      for (const Value* result : node->results()) {
        const auto demand = demands.find(result);
        if (result == root) {
          results.push_back({0, axis});
        } else if (demand != demands.end() && demand->second.axis != kWhole &&
                   demand->second.uses.size() == result->users().size() && !result->is_output()) {
          results.push_back({result->index(), demand->second.axis});
          bytes += typical(result->type().bytes());
        }
      }
      if (results.empty() || taken_.contains(node)) continue;
      const std::optional<NodePart> part = part_of(*node, results, root->shape()[axis]);
      if (!part) continue;
      stretch.members.push_back({node, results});
      if (node->as<Contract>() != nullptr || node->as<Fusion>() != nullptr) {
        stretch.stored_bytes += bytes;
        stretch.peak_bytes = std::max(stretch.peak_bytes, bytes);
      }
      // What is left of a fusion still needs its operands whole, though its part takes slices.
      const bool stays = results.size() < node->results().size();
      for (const auto& [index, along] : part->operands) {
        const Value* operand = node->operand(index);
        Demand& demand = demands.try_emplace(operand, Demand{along}).first->second;
        if (stays || demand.axis != along) demand.axis = kWhole;
        demand.uses.emplace(node, index);
        if (Node* producer = operand->producer())
          pending.emplace(positions_.at(producer), producer);
      }
    }
    return stretch;
  }

  const Graph& graph_;
  const Slicing& slicing_;
  absl::flat_hash_map<const Node*, std::size_t> positions_;
  absl::flat_hash_set<const Node*> taken_;
};

Value* add_slice_of(const Stretch& stretch, const Dim& start, const Dim& size, Graph& graph) {
  std::map<std::pair<const Value*, int>, Value*> slices;
  for (const auto& [node, results] : stretch.members | std::views::reverse) {
    const NodePart part = part_of(*node, results, size).value();
    Values operands;
    for (const auto& [index, axis] : part.operands) {
      Value* whole = node->operand(index);
      Value*& slice = slices[{whole, axis}];
      if (slice == nullptr) {
        slice = axis == kWhole
                    ? whole
                    : graph.add(Slice{axis, start, size}, {whole}, node->name())->result();
      }
      operands.push_back(slice);
    }
    for (Value* result : graph.add(part.op, operands, node->name())->results()) {
      const auto& [index, axis] = results[result->index()];
      slices[{node->result(index), axis}] = result;
    }
  }
  return slices.at({stretch.root, stretch.axis});
}

// A kernel stores all of a fusion's results, so those that now come in slices must go.
void drop_unused_results(const Node& node, Graph& graph) {
  std::vector<Portion> used;
  for (const Value* result : node.results()) {
    if (result->is_used()) used.push_back({result->index()});
  }
  if (used.empty() || used.size() == node.results().size()) return;
  const std::optional<NodePart> part = part_of(node, used, 0);
  if (!part) return;
  Values operands;
  for (const Portion& operand : part->operands) operands.push_back(node.operand(operand.index));
  for (Value* result : graph.add(part->op, operands, node.name())->results()) {
    graph.replace_uses(node.result(used[result->index()].index), result);
  }
}

void run_in_slices(const Stretch& stretch, int count, Graph& graph) {
  const Dim& extent = stretch.root->shape()[stretch.axis];
  Values slices;
  Dim start = 0;
  for (int slice = 0; slice < count; ++slice) {
    // Unlike a difference of bounds, this is provably not negative, as some kernels ask.
    const Dim size = floor_div(extent + slice, count);
    slices.push_back(add_slice_of(stretch, start, size, graph));
    start = start + size;
  }
  // The sizes add up to the extent, though not provably.
  Node* last = stretch.root->producer();
  Value* joined = graph.add(Concat{stretch.axis}, slices, last->name())->result();
  graph.replace_uses(stretch.root,
                     graph.add(Reshape{stretch.root->shape()}, {joined}, last->name())->result());
  graph.release_if_unused(last);
  for (const Stretch::Member& member : stretch.members) {
    drop_unused_results(*member.node, graph);
    graph.release_if_unused(member.node);
  }
}

}  // namespace

void slice_rows(Graph& graph, PassContext& context) {
  const int count = context.slicing.count;
  if (count == 1) return;
  const std::vector<Stretch> stretches = StretchFinder(graph, context.slicing).find();
  std::int64_t peak_bytes = 0;
  for (const Stretch& stretch : stretches) peak_bytes = std::max(peak_bytes, stretch.peak_bytes);
  // One that is no larger than a slice of the largest would only run slower.
  for (const Stretch& stretch : stretches) {
    if (stretch.peak_bytes > peak_bytes / count) run_in_slices(stretch, count, graph);
  }
}

}  // namespace fuseline
