#include "passes/memory_plan.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ops/contract.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "ops/weights.h"

namespace fuseline {
namespace {

// Suits every vector load, TMA and the CUDA libraries.
constexpr std::int64_t kSliceAlignment = 256;

bool is_outermost(const Type& type, int axis) {
  return element_count(std::span(type.shape).first(axis)) == 1;
}

Dim slice_offset(const Slice& slice, const Type& operand) {
  return slice.start * dense_strides(operand.shape)[slice.axis] * size_of(operand.element);
}

bool is_view(const Node& node) {
  if (node.as<Reshape>() != nullptr) return true;
  const auto* slice = node.as<Slice>();
  if (slice == nullptr || slice->step != 1) return false;
  const Type& operand = node.operand(0)->type();
  return is_outermost(operand, slice->axis) &&
         slice_offset(*slice, operand).is_multiple_of(kValueAlignment);
}

bool is_joined_in_place(const Node& node) {
  const auto* concat = node.as<Concat>();
  return concat != nullptr && is_outermost(node.result()->type(), concat->axis) &&
         std::ranges::all_of(node.operands(), [](const Value* part) {
           const Node* producer = part->producer();
           return part->has_one_use() && producer != nullptr && producer->as<Concat>() == nullptr &&
                  !is_free(*producer) && part->type().bytes().is_multiple_of(kValueAlignment);
         });
}

bool may_lie_in_output(const Value* value) {
  return value->is_output() || std::ranges::any_of(value->users(), [](const Node* user) {
           return is_free(*user) && may_lie_in_output(user->result());
         });
}

// The value that owns the memory of another, and where in it that one starts.
struct Alias {
  const Value* owner;
  std::int64_t offset;
};

absl::flat_hash_map<const Value*, Alias> find_aliases(const Graph& graph, const Sizes& sizes) {
  absl::flat_hash_map<const Value*, Alias> aliases;
  for (const Value* input : graph.inputs()) aliases[input] = {input, 0};
  for (const Node* node : graph.nodes()) {
    for (const Value* result : node->results()) aliases[result] = {result, 0};
    if (is_view(*node)) {
      Alias alias = aliases.at(node->operand(0));
      if (const auto* slice = node->as<Slice>()) {
        alias.offset += slice_offset(*slice, node->operand(0)->type()).evaluate(sizes);
      }
      aliases[node->result()] = alias;
    } else if (is_joined_in_place(*node)) {
      std::int64_t offset = 0;
      for (const Value* part : node->operands()) {
        aliases[part] = {node->result(), offset};
        offset += part->type().bytes().evaluate(sizes);
      }
    }
  }
  return aliases;
}

// Largest first, each at the lowest offset that is free for its whole life. Returns the total.
std::int64_t assign_offsets(std::vector<ArenaSlice>& slices, int steps) {
  std::vector<ArenaSlice*> order;
  for (ArenaSlice& slice : slices) order.push_back(&slice);
  std::ranges::sort(order, {},
                    [](const ArenaSlice* slice) { return std::pair(-slice->bytes, slice); });

  std::vector<std::vector<const ArenaSlice*>> placed_at(steps + 1);
  std::int64_t total = 0;
  for (ArenaSlice* slice : order) {
    std::vector<const ArenaSlice*> neighbours = placed_at[slice->first];
    for (int step = slice->first; step <= slice->last; ++step) {
      std::ranges::copy_if(placed_at[step], std::back_inserter(neighbours),
                           [&](const ArenaSlice* other) { return other->first == step; });
      placed_at[step].push_back(slice);
    }
    std::ranges::sort(neighbours, {}, &ArenaSlice::offset);
    for (const ArenaSlice* other : neighbours) {
      if (slice->offset + slice->bytes <= other->offset) break;
      slice->offset =
          std::max(slice->offset, round_up(other->offset + other->bytes, kSliceAlignment));
    }
    total = std::max(total, (Dim(slice->offset) + slice->bytes).constant());
  }
  return total;
}

}  // namespace

bool is_free(const Node& node) {
  return node.as<Constant>() != nullptr || is_view(node) || is_joined_in_place(node);
}

bool is_computed_ahead(const Node& node) {
  constexpr std::int64_t kMostElements = 1 << 16;
  const auto is_small = [](const Node* step) {
    const bool sums = step->as<Reduce>() != nullptr || step->as<Contract>() != nullptr;
    return is_free(*step) ||
           (!sums && element_count(step->result()->shape()).constant() <= kMostElements);
  };
  return !is_free(node) && is_live_weight(node.result()) && !may_lie_in_output(node.result()) &&
         std::ranges::all_of(live_weight_nodes({node.result()}), is_small);
}

MemoryPlan plan_memory(const Graph& graph, const Sizes& sizes, const ConstantLocator& locate,
                       const ScratchSizer& scratch_bytes,
                       std::span<const Value* const> written_first) {
  const auto aliases = find_aliases(graph, sizes);
  const auto bytes_of = [&](const Value* value) { return value->type().bytes().evaluate(sizes); };
  const int steps = static_cast<int>(graph.nodes().size());

  absl::flat_hash_map<const Value*, Location> homes;  // Of the values that own their memory.
  for (const Value* input : graph.inputs()) homes[input] = {Space::kInput, input->index()};
  for (const Node* node : graph.nodes()) {
    if (node->as<Constant>() != nullptr) homes[node->result()] = locate(*node->result());
  }
  for (int index = 0; const Value* output : graph.outputs()) {
    const Value* owner = aliases.at(output).owner;
    if (bytes_of(owner) == bytes_of(output)) {
      homes.try_emplace(owner, Location{Space::kOutput, index});
    }
    ++index;
  }

  MemoryPlan plan;
  absl::flat_hash_map<const Value*, std::size_t> slice_of;
  const auto touch = [&](const Value* value, int step) {
    const Value* owner = aliases.at(value).owner;
    if (homes.contains(owner)) return;
    const auto [entry, is_new] = slice_of.try_emplace(owner, plan.slices.size());
    if (is_new) plan.slices.push_back({owner->producer(), false, 0, bytes_of(owner), step, step});
    plan.slices[entry->second].last = step;
  };
  for (const Value* value : written_first) touch(value, 0);
  for (int step = 0; step < steps; ++step) {
    const Node* node = graph.nodes()[step];
    for (const Value* operand : node->operands()) touch(operand, step);
    for (const Value* result : node->results()) touch(result, step);
    if (const std::int64_t bytes = is_free(*node) ? 0 : scratch_bytes(*node); bytes > 0) {
      plan.slices.push_back({node, true, 0, bytes, step, step});
    }
  }
  for (const Value* output : graph.outputs()) touch(output, steps);
  plan.arena_bytes = assign_offsets(plan.slices, steps);

  for (const auto& [owner, index] : slice_of) homes[owner] = {.offset = plan.slices[index].offset};
  for (const ArenaSlice& slice : plan.slices) {
    if (slice.is_scratch) plan.scratch[slice.owner] = {.offset = slice.offset};
  }
  for (const auto& [value, alias] : aliases) {
    plan.values[value] = homes.at(alias.owner) + alias.offset;
  }
  for (int index = 0; const Value* output : graph.outputs()) {
    const MemoryCopy copy = {plan.values.at(output), {Space::kOutput, index++}, bytes_of(output)};
    if (copy.from != copy.to && copy.bytes > 0) plan.final_copies.push_back(copy);
  }
  return plan;
}

}  // namespace fuseline
