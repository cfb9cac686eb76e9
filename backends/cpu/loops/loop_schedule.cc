#include "backends/cpu/loops/loop_schedule.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <variant>

#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "ops/index_map.h"
#include "ops/movement.h"
#include "ops/source.h"

namespace fuseline::cpu {
namespace {

using ValueSet = std::unordered_set<const Value*>;
// The buffer that holds each value that is in memory.
using Homes = std::unordered_map<const Value*, int>;

// Something that a nest writes.
struct Root {
  const Value* value;
  int buffer;
  Access destination;
  bool is_definition = false;    // The destination is the value's own home.
  const Node* reduce = nullptr;  // If set, the value is this node's operand.
};

// Builds one nest from roots of one shape, whose axes of size 1 have been dropped.
class NestBuilder {
 public:
  NestBuilder(const Graph& graph, const Sizes& sizes, const Homes& homes, Extents extents,
              std::vector<Root> roots)
      : graph_(graph), sizes_(sizes), homes_(homes), roots_(std::move(roots)) {
    nest_.extents = std::move(extents);
    for (const Root& root : roots_) {
      if (root.is_definition) defined_.insert(root.value);
    }
  }

  // Finds how every value is read. Returns one that must go through memory first, or null.
  const Value* trace() {
    while (true) {
      IndexSpace space(shape_of(nest_.extents), &sizes_);
      const Value* obstacle = trace_in(space);
      const std::optional<AxisCut>& cut = space.wanted_cut();
      if (obstacle == nullptr || !cut) return obstacle;
      nest_.extents = evaluate(cut->applied_to(space.domain()), {});
      for (Root& root : roots_) {
        Extents& strides = root.destination.strides;
        strides.insert(strides.begin() + cut->axis, strides[cut->axis] * cut->inner.constant());
      }
    }
  }

  LoopNest build() && {
    const int first_store = count_loads();
    std::unordered_multimap<const Value*, int> pending;
    for (int i = 0; i < std::ssize(roots_); ++i) pending.emplace(roots_[i].value, i);
    const auto store_roots = [&](const Value* value) {
      for (auto [entry, end] = pending.equal_range(value); entry != end; ++entry) {
        const Root& root = roots_[entry->second];
        const int held = register_of(value, in_order_);
        if (root.reduce != nullptr) {
          program_.keep(entry->second, held, reducer_of(root).tile_type);
        } else {
          program_.store(first_store + entry->second, held, value->element());
        }
      }
    };
    for (const Value* input : graph_.inputs()) store_roots(input);
    for (const Node* node : graph_.nodes()) {
      if (!is_leaf(node->result())) emit(*node);
      store_roots(node->result());
    }
    for (const Root& root : roots_) {
      const ElementType type = root.value->element();
      nest_.streams.push_back({root.buffer, size_of(type), root.destination});
      if (root.reduce != nullptr) nest_.reductions.push_back({reducer_of(root), type});
    }
    nest_.loads = first_store;
    nest_.is_copy =
        only_moves_ && first_store == 1 && roots_.size() == 1 && nest_.reductions.empty();
    nest_.program = std::move(program_).build();
    return std::move(nest_);
  }

 private:
  // One way in which the nest reads a value.
  struct Use {
    IndexMap map;
    std::vector<Access> operands;
    std::optional<TileProgram::Builder::Register> held;
  };

  static Reducer reducer_of(const Root& root) {
    return reducer_for(root.reduce->as<Reduce>()->kind, root.value->element());
  }
  static bool is_scalar_constant(const Value* value) { return scalar_of(value).has_value(); }

  [[nodiscard]] bool is_leaf(const Value* value) const {
    return homes_.contains(value) && !defined_.contains(value);
  }

  [[nodiscard]] int count_loads() const {
    std::size_t loads = 0;
    for (const auto& [value, uses] : uses_) {
      if (is_leaf(value) && !is_scalar_constant(value)) loads += uses.size();
    }
    return static_cast<int>(loads);
  }

  Access add_use(const Value* value, IndexMap map, const IndexSpace& space) {
    Access access = {map.offset.start.constant(), evaluate(space.strides_of(map.offset), {})};
    uses_[value].try_emplace(access, Use{std::move(map)});
    return access;
  }

  const Value* trace_in(IndexSpace& space) {
    uses_.clear();
    for (const Root& root : roots_) {
      in_order_ = add_use(root.value, space.in_order(root.value->shape()), space);
    }
    for (const Node* node : std::views::reverse(graph_.nodes())) {
      const Value* value = node->result();
      if (is_leaf(value) || !uses_.contains(value)) continue;
      // Each further way of reading a value repeats its work.
      if (uses_[value].size() > kMostWays && is_elementwise(*node)) return value;
      for (auto& [access, use] : uses_[value]) {
        for (int i = 0; i < std::ssize(node->operands()); ++i) {
          IndexMap map = space.of_operand(*node, i, use.map);
          if (!space.is_strided(map.offset)) return value;
          use.operands.push_back(add_use(node->operand(i), std::move(map), space));
        }
      }
    }
    return nullptr;
  }

  // Loads a leaf at its first use.
  int register_of(const Value* value, const Access& access) {
    auto& held = uses_.at(value).at(access).held;
    if (held) return *held;
    if (is_scalar_constant(value)) return held.emplace(program_.constant(*constant_of(value)));
    nest_.streams.push_back({homes_.at(value), size_of(value->element()), access});
    return held.emplace(
        program_.load(static_cast<int>(nest_.streams.size()) - 1, value->element()));
  }

  void emit(const Node& node) {
    for (auto& [access, use] : uses_[node.result()]) {
      std::vector<int> operands;
      for (const Access& operand : use.operands) {
        operands.push_back(register_of(node.operands()[operands.size()], operand));
      }
      use.held = is_elementwise(node) ? program_.apply(node, operands) : operands[0];
      only_moves_ = only_moves_ && !is_elementwise(node);
    }
  }

  static constexpr std::size_t kMostWays = 2;

  const Graph& graph_;
  const Sizes& sizes_;
  const Homes& homes_;
  std::vector<Root> roots_;
  ValueSet defined_;
  std::unordered_map<const Value*, std::map<Access, Use>> uses_;
  Access in_order_;  // That of the roots.
  TileProgram::Builder program_;
  LoopNest nest_;
  bool only_moves_ = true;
};

// Groups what has to be written into nests, given the values that go through memory.
class Scheduler {
 public:
  Scheduler(const Graph& graph, const Sizes& sizes, const ValueSet& stored)
      : graph_(graph), sizes_(sizes) {
    for (const Value* input : graph.inputs()) homes_[input] = input->index();
    for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
      if (stored.contains(graph.outputs()[i])) homes_.try_emplace(graph.outputs()[i], output(i));
    }
    for (const Node* node : graph.nodes()) visit(*node, stored.contains(node->result()));
    for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
      const Value* value = graph.outputs()[i];
      if (stored.contains(value) && homes_.at(value) == output(i)) continue;
      add_root({value, output(i), {0, dense_strides(extents_of(value))}}, ready_[value]);
    }
  }

  // The schedule, or one more value that must go through memory.
  std::variant<LoopSchedule, const Value*> schedule() && {
    for (auto& [key, roots] : groups_) {
      NestBuilder builder(graph_, sizes_, homes_, key.extents, std::move(roots));
      if (const Value* obstacle = builder.trace()) return obstacle;
      schedule_.nests.push_back(std::move(builder).build());
    }
    return std::move(schedule_);
  }

 private:
  // Roots that agree on all of this share a nest.
  struct NestKey {
    int round;
    Extents extents;
    Extents reduced_strides;
    int copy;  // Plain copies are faster alone, unless they fill the fields of records.

    auto operator<=>(const NestKey&) const = default;
  };

  [[nodiscard]] int output(std::size_t index) const {
    return static_cast<int>(graph_.inputs().size() + index);
  }
  [[nodiscard]] Extents extents_of(const Value* value) const {
    return evaluate(value->shape(), sizes_);
  }

  void add_buffer(const Value* value, LoopSchedule::Buffer buffer) {
    homes_[value] = output(graph_.outputs().size() + schedule_.buffers.size());
    schedule_.buffers.push_back(std::move(buffer));
  }

  void visit(const Node& node, bool is_stored) {
    const Value* value = node.result();
    if (node.operands().empty()) {
      const Tensor* constant = constant_of(value);
      add_buffer(value, {.known = constant != nullptr
                                      ? *constant
                                      : interpret(node.op(), {}, {value->type()}, sizes_)[0],
                         .is_computed = constant == nullptr});
      return;
    }
    int round = 0;
    for (const Value* operand : node.operands()) {
      round = std::max(round, ready_[operand]);
      if (is_elementwise(node) || (computed_.contains(operand) && !homes_.contains(operand))) {
        computed_.insert(value);
      }
    }
    ready_[value] = is_stored ? round + 1 : round;
    if (!is_stored) return;
    if (!homes_.contains(value)) {
      add_buffer(value, {.bytes = value->type().bytes().evaluate(sizes_)});
    }
    add_definition(node, round);
  }

  void add_definition(const Node& node, int round) {
    const int home = homes_.at(node.result());
    const Extents extents = extents_of(node.result());
    Access destination = {0, dense_strides(extents)};
    if (const auto* concat = node.as<Concat>()) {
      for (const Value* part : node.operands()) {
        add_root({part, home, destination}, round);
        destination.offset += extents_of(part)[concat->axis] * destination.strides[concat->axis];
      }
    } else if (node.as<Reduce>() != nullptr) {
      add_root({node.operand(0), home, {0, broadcast_strides(extents)}, false, &node}, round);
    } else {
      add_root({node.result(), home, destination, true}, round);
    }
  }

  void add_root(Root root, int round) {
    const Extents extents = extents_of(root.value);
    if (element_count(extents) == 0) return;
    NestKey key = {round, {1}, {}, 0};
    Extents strides = {0};
    for (std::size_t axis = 0; axis < extents.size(); ++axis) {
      if (extents[axis] == 1) continue;
      key.extents.push_back(extents[axis]);
      strides.push_back(root.destination.strides[axis]);
    }
    const bool is_loaded = homes_.contains(root.value) && !root.is_definition;
    if (root.reduce != nullptr) {
      key.reduced_strides = strides;
    } else if ((is_loaded || !computed_.contains(root.value)) && strides.back() <= 1) {
      key.copy = ++copies_;
    }
    root.destination.strides = std::move(strides);
    groups_[key].push_back(std::move(root));
  }

  const Graph& graph_;
  const Sizes& sizes_;
  Homes homes_;
  ValueSet computed_;  // Values that take arithmetic, and not just reading.
  std::unordered_map<const Value*, int> ready_;  // The first round that can read each value.
  std::map<NestKey, std::vector<Root>> groups_;
  int copies_ = 0;
  LoopSchedule schedule_;
};

// The elementwise result that `value` is a mere rearrangement of, or null.
const Value* computation_behind(const Value* value) {
  for (const Node* node = value->producer(); node != nullptr; node = node->operand(0)->producer()) {
    if (is_elementwise(*node)) return node->result();
    if (node->operands().size() != 1 || node->as<Reduce>() != nullptr) break;
  }
  return nullptr;
}

// The values that go through memory whatever their strides.
ValueSet stored_values(const Graph& graph, const Sizes& sizes) {
  constexpr std::int64_t kMostRepeats = 3;
  const auto count = [&](const Value* value) {
    return element_count(evaluate(value->shape(), sizes));
  };
  ValueSet stored;
  for (const Node* node : graph.nodes()) {
    if (node->as<Reduce>() != nullptr || node->as<Concat>() != nullptr) {
      stored.insert(node->result());
      continue;
    }
    for (const Value* operand : node->operands()) {
      const Value* source = computation_behind(operand);
      if (source != nullptr && count(source) < count(node->result()) / kMostRepeats) {
        stored.insert(source);
      }
    }
  }
  return stored;
}

}  // namespace

bool fits_loop(const Node& node) {
  return is_elementwise(node) || node.operands().empty() || node.as<Reduce>() != nullptr ||
         only_moves(node);
}

std::optional<LoopSchedule> schedule_loops(const Graph& graph, const Sizes& sizes) {
  for (const Node* node : graph.nodes()) {
    if (node->as<Reduce>() != nullptr && node->operand(0)->type().bytes().evaluate(sizes) == 0) {
      return std::nullopt;
    }
  }
  ValueSet stored = stored_values(graph, sizes);
  while (true) {
    auto outcome = Scheduler(graph, sizes, stored).schedule();
    if (auto* schedule = std::get_if<LoopSchedule>(&outcome)) return std::move(*schedule);
    if (!stored.insert(std::get<const Value*>(outcome)).second) {
      internal_error("a loop cannot walk its own result");
    }
  }
}

}  // namespace fuseline::cpu
