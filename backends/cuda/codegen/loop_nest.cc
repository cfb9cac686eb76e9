#include "backends/cuda/codegen/loop_nest.h"

#include <algorithm>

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

void assign_passes(LoopNest& nest) {
  const auto moves = [&](const Affine& index) { return nest.moves_with(index, nest.reduced); };
  for (Instruction& instruction : nest.instructions) {
    instruction.is_shared = !moves(instruction.index) &&
                            std::ranges::none_of(instruction.tests, moves, &IndexTest::index);
    for (const int operand : instruction.operands) {
      instruction.is_shared &= nest.instructions[operand].is_shared;
      instruction.pass = std::max(instruction.pass, nest.instructions[operand].pass);
    }
    instruction.is_early &= !instruction.is_shared;
    if (instruction.is_early && !nest.kept.empty()) {
      instruction.is_early = nest.moves_with(instruction.index, nest.kept);
      instruction.is_repeated = !instruction.is_early;
    }
    if (instruction.kind == InstructionKind::kAccumulator) {
      instruction.is_shared = true;
      ++instruction.pass;
    }
  }
}

}  // namespace

int LoopNest::lane_axis() const {
  const std::vector<int>& axes = is_last_axis_kept ? kept : reduced;
  return axes.empty() ? -1 : axes.back();
}

bool LoopNest::moves_with(const Affine& index, const std::vector<int>& axes) const {
  return std::ranges::any_of(index.strides, [&](const auto& term) {
    const std::optional<Affine>& number = variables[term.first].number;
    return number ? moves_with(*number, axes) : std::ranges::count(axes, term.first) > 0;
  });
}

Dim LoopNest::count(const std::vector<int>& axes) const {
  Dim product = 1;
  for (const int axis : axes) product = product * variables[axis].extent;
  return product;
}

int LoopNest::passes_with_accumulators() const {
  int count = 0;
  for (const Instruction& instruction : instructions) count = std::max(count, instruction.pass);
  return count;
}

int LoopNest::passes() const {
  int count = std::max(1, passes_with_accumulators());
  for (const Store& store : stores) {
    if (!store.is_shared) count = std::max(count, instructions[store.values[0]].pass + 1);
  }
  return count;
}

void simplify(LoopNest& nest) {
  drop_unused_digits(nest);
  join_axes(nest, nest.kept);
  join_axes(nest, nest.reduced);
  if (nest.has_accumulators) {
    assign_passes(nest);
  } else {
    arrange_fields(nest);
  }
}

}  // namespace fuseline::cuda
