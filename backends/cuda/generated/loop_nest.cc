#include "backends/cuda/generated/loop_nest.h"

#include <algorithm>
#include <numeric>

#include "backends/cuda/generated/fields.h"
#include "passes/memory_plan.h"

namespace fuseline::cuda {
namespace {

using InstructionKind = Instruction::Kind;

template <class Test>
bool any_index(const LoopNest& nest, Test test) {
  bool found = false;
  LoopNest::for_each_index(nest, [&](const Affine& index) { found = found || test(index); });
  return found;
}

void drop_unused_digits(LoopNest& nest) {
  for (int id = static_cast<int>(nest.variables.size()) - 1; id >= 0; --id) {
    if (nest.variables[id].number &&
        !any_index(nest, [&](const Affine& index) { return index.strides.contains(id); })) {
      nest.variables[id].number.reset();
    }
  }
}

void join_axes(LoopNest& nest, std::vector<int>& axes) {
  for (int i = static_cast<int>(axes.size()) - 2; i >= 0; --i) {
    const int outer = axes[i];
    const int inner = axes[i + 1];
    Dim& extent = nest.variables[inner].extent;
    if (any_index(nest, [&](const Affine& index) {
          return index.stride(outer) != index.stride(inner) * extent;
        })) {
      continue;
    }
    extent = extent * nest.variables[outer].extent;
    LoopNest::for_each_index(nest, [&](Affine& index) { index.strides.erase(outer); });
    axes.erase(axes.begin() + i);
  }
}

// Whether `index` changes with any of `axes`.
bool moves_with(const LoopNest& nest, const Affine& index, const std::vector<int>& axes) {
  return std::ranges::any_of(index.strides, [&](const auto& term) {
    const std::optional<Affine>& number = nest.variables[term.first].number;
    return number ? moves_with(nest, *number, axes) : std::ranges::count(axes, term.first) > 0;
  });
}

void assign_passes(LoopNest& nest) {
  const auto moves = [&](const Affine& index) { return moves_with(nest, index, nest.reduced); };
  for (Instruction& instruction : nest.instructions) {
    instruction.is_shared = !moves(instruction.index) &&
                            std::ranges::none_of(instruction.tests, moves, &IndexTest::index);
    for (const int operand : instruction.operands) {
      instruction.is_shared &= nest.instructions[operand].is_shared;
      instruction.pass = std::max(instruction.pass, nest.instructions[operand].pass);
    }
    instruction.is_early &= !instruction.is_shared;
    if (instruction.is_early && !nest.kept.empty()) {
      instruction.is_early = moves_with(nest, instruction.index, nest.kept);
      instruction.is_repeated = !instruction.is_early;
    }
    if (instruction.kind == InstructionKind::kTotal) {
      instruction.is_shared = true;
      ++instruction.pass;
    }
  }
}

// Adds what must be a multiple of the pack's width for a pack to start at `index`.
void require_aligned(const Affine& index, int lane_axis, std::vector<Dim>& multiples) {
  multiples.push_back(index.start);
  for (const auto& [id, stride] : index.strides) {
    if (id != lane_axis) multiples.push_back(stride);
  }
}

}  // namespace

int LoopNest::lane_axis() const {
  const std::vector<int>& axes = is_last_axis_kept ? kept : reduced;
  return axes.empty() ? -1 : axes.back();
}

Dim LoopNest::count(const std::vector<int>& axes) const {
  Dim product = 1;
  for (const int axis : axes) product = product * variables[axis].extent;
  return product;
}

int LoopNest::passes_with_totals() const {
  int count = 0;
  for (const Instruction& instruction : instructions) count = std::max(count, instruction.pass);
  return count;
}

int LoopNest::passes() const {
  int count = std::max(1, passes_with_totals());
  for (const Store& store : stores) {
    if (!store.is_shared) count = std::max(count, instructions[store.values[0]].pass + 1);
  }
  return count;
}

void simplify(LoopNest& nest) {
  drop_unused_digits(nest);
  join_axes(nest, nest.kept);
  join_axes(nest, nest.reduced);
  if (nest.has_totals) {
    assign_passes(nest);
  } else {
    arrange_fields(nest);
  }
}

PackWidth pack_width(const LoopNest& nest) {
  const int lane = nest.lane_axis();
  bool can_pack = lane >= 0 && !nest.has_fields;
  for (const IndexVariable& digit : nest.variables) {
    can_pack = can_pack && !(digit.number && moves_with(nest, *digit.number, {lane}));
  }
  if (!can_pack) return {1, 1};

  std::vector<Dim> multiples = {nest.variables[lane].extent};
  int element_bytes = 1;
  // The places of a pack must be neighbours in a store, and agree on a test.
  const auto require_whole = [&](const Affine& index) {
    can_pack = can_pack && index.stride(lane) == 1;
    require_aligned(index, lane, multiples);
  };
  for (const Instruction& instruction : nest.instructions) {
    for (const IndexTest& test : instruction.tests) {
      if (test.index.stride(lane) != 0) require_whole(test.index);
    }
    if (instruction.kind != InstructionKind::kLoad || instruction.index.stride(lane) == 0) continue;
    element_bytes = std::max(element_bytes, size_of(instruction.type));
    if (instruction.index.stride(lane) == 1) require_aligned(instruction.index, lane, multiples);
  }
  for (const Store& store : nest.stores) {
    if (store.is_shared && !nest.is_last_axis_kept) continue;
    element_bytes = std::max(element_bytes, size_of(nest.instructions[store.values[0]].type));
    require_whole(store.index);
  }

  std::int64_t widest = can_pack ? kValueAlignment / element_bytes : 1;
  std::int64_t safe = widest;
  for (const Dim& size : multiples) {
    if (size.is_constant()) widest = std::gcd(widest, size.constant());
    while (!size.is_multiple_of(safe)) safe /= 2;
  }
  return {static_cast<int>(widest), static_cast<int>(safe), std::move(multiples)};
}

}  // namespace fuseline::cuda
