// A loop or reduction body as straight-line code for one index of its index space. Movement ops are
// gone: they have become the indices of loads.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "graph/element_type.h"
#include "graph/graph.h"
#include "ops/index_map.h"

namespace fuseline::cuda {

struct Instruction {
  enum class Kind : std::uint8_t {
    kZero,     // Stands for an element of an empty tensor.
    kLiteral,  // The one-element Constant `node`.
    kIndex,    // `index`.
    kLoad,     // Element `index` of `source` if all `tests` hold, and otherwise zero.
    kGather,   // The same, `step` times the operand further on. Zero unless that is below `extent`.
    kCompute,  // The elementwise `node`.
    kChoose,   // The first operand whose test holds, or else the last.
    kAccumulator,  // The Reduce `node` of the operand over the row.
  };

  Kind kind;
  ElementType type;
  const Node* node = nullptr;
  std::vector<int> operands;  // Earlier instructions.
  const Value* source = nullptr;
  Affine index;
  std::vector<IndexTest> tests;
  Dim step;
  Dim extent;
  // A load of a field takes element `pick` of the `width` that start at `index`.
  int width = 1;
  int pick = 0;
  std::optional<int> staged;  // The staged records that hold the field.

  // Whether a load is issued ahead of all arithmetic, and kept from pass to pass.
  bool is_early = false;
  // Whether every row repeats a load. It comes from the cache, and so is not worth keeping.
  bool is_repeated = false;
  bool is_shared = false;  // Whether the whole row has one value.
  int pass = 0;            // The passes over the row that come before it is known.
};

// Writes neighbouring elements of a result.
struct Store {
  int result;
  Affine index;
  std::vector<int> values;    // Instructions.
  bool is_shared = false;     // Once for the row.
  std::optional<int> staged;  // The staged records that take the values.
};

// A tensor with a record for each index, which moves through shared memory: `source`, or else a
// result. See kernels/codegen/records.cuh.
struct StagedRecords {
  const Value* source = nullptr;
  int result = 0;
  ElementType type;
  std::int64_t fields;

  [[nodiscard]] std::int64_t bytes() const { return fields * size_of(type); }
  bool operator==(const StagedRecords&) const = default;
};

struct LoopNest {
  std::vector<IndexVariable> variables;  // Each digit comes after the variables in its number.
  std::vector<int> kept;                 // Axes, outermost first.
  std::vector<int> reduced;
  bool has_accumulators = false;
  bool is_last_axis_kept = true;
  bool has_fields = false;  // Whether an index is a record, whose fields move together.
  std::vector<Instruction> instructions;
  std::vector<Store> stores;
  std::vector<StagedRecords> staged;

  // The axis that packs lie along, or -1.
  [[nodiscard]] int lane_axis() const;
  // Whether this is a reduction over that axis alone.
  [[nodiscard]] bool is_row_the_lane_axis() const {
    return !is_last_axis_kept && reduced.size() == 1;
  }
  // Whether `index` changes with any of `axes`.
  [[nodiscard]] bool moves_with(const Affine& index, const std::vector<int>& axes) const;
  [[nodiscard]] Dim count(const std::vector<int>& axes) const;
  // Over a row. Only the last may have no accumulators.
  [[nodiscard]] int passes() const;
  [[nodiscard]] int passes_with_accumulators() const;

  // Calls `visit` on the index of each instruction, test and store.
  template <class Nest, class Visit>
  static void for_each_index(Nest& nest, Visit visit) {
    for (auto& instruction : nest.instructions) {
      visit(instruction.index);
      for (auto& test : instruction.tests) visit(test.index);
    }
    for (auto& store : nest.stores) visit(store.index);
    for (auto& variable : nest.variables) {
      if (variable.number) visit(*variable.number);
    }
  }
};

// `body` with each Normalize and Softmax spelled out in reductions of float32 or better.
Graph expand_row_ops(const Graph& body);

// `body` is as ops/fused/loop_body.h describes, with no Normalize or Softmax, and outlives the
// nest.
LoopNest trace_loop_nest(const Graph& body);

// Drops unused digits, joins the axes that every index treats as one, arranges fields, and
// works out each instruction's pass.
void simplify(LoopNest& nest);

// If the nest has fields, chooses the tensors to stage, and widens the loads of fields.
void arrange_fields(LoopNest& nest);
// The threads of a block: as many as have room in shared memory for what the nest stages.
int record_threads(const LoopNest& nest);

}  // namespace fuseline::cuda
