// Turns a graph that works row by row into stages, which take one tile of rows through it in turn.
//
// The last axis of every value is its channels, and the others are the rows. Beside elementwise ops
// and broadcasts, the graph may hold Normalize, Softmax, row matmuls, and planes at its inputs and
// outputs. A matmul's matrix is a constant, an input, or the Transpose of one. Every output has
// the same rows.
#pragma once

#include <optional>
#include <unordered_map>
#include <variant>
#include <vector>

#include "backends/cpu/loops/tile_program.h"
#include "backends/cpu/loops/tiling.h"
#include "backends/cpu/matmul/packed_weights.h"
#include "ops/reduction.h"

namespace fuseline::cpu {

bool works_by_rows(const Graph& graph);

// A row matmul, with the bias that follows it.
struct RowMatmul {
  const Value* matrix;
  std::optional<PackedWeights> packed;  // If the matrix is constant.
  std::optional<Tensor> bias;           // If it is constant.
  std::optional<int> bias_input;        // If it is not.
  const Value* result;

  [[nodiscard]] std::int64_t depth() const { return matrix->shape()[0].constant(); }
  // A matrix that is not constant, where it lies among the graph's `inputs`.
  [[nodiscard]] WeightMatrix stored(std::byte* const* inputs) const;
};

using RowMatmuls = std::unordered_map<const Node*, RowMatmul>;

RowMatmuls pack_row_matmuls(const Graph& graph);

// The positions of the inputs that are read only as a RowMatmul's `stored` matrix.
std::vector<int> matrix_inputs(const Graph& graph);

struct RowSchedule {
  // A whole tensor, or a float32 buffer that holds one tile.
  struct Array {
    ElementType type;
    std::int64_t width;
    std::int64_t channel_stride;
    std::optional<Stream> rows;  // Unset for a buffer.
  };

  struct Stage {
    std::variant<TileProgram, Normalize, Softmax, const RowMatmul*> work;
    std::vector<int> arrays;  // The last is written. Unless the work is a program, all are dense.
  };

  Extents rows;
  std::vector<Array> arrays;
  std::vector<Stage> stages;
  // Streams number the graph's inputs, then its outputs, then these.
  std::vector<Tensor> constants;
};

RowSchedule schedule_rows(const Graph& graph, const RowMatmuls& matmuls, const Sizes& sizes);

}  // namespace fuseline::cpu
