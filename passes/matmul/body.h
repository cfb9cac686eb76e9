// The body of a kMatmulFusion node: matmuls of rows with matrices, and the elementwise ops on them.
//
// All matmuls have one type, depth and number of rows, and their matrices lie the same way up.
// Their operands are inputs of the body. A section is one matmul, or two of one width on the same
// rows, with its epilogue and outputs. Sections share no matmul.
//
// An epilogue holds elementwise ops, constants of one element, and Reshapes that keep the last
// axis. Its other leaves, the sides, are inputs. Outputs, and sides that have columns, are float32
// or 16-bit reals.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ops/fused/fusion.h"

namespace fuseline {

constexpr FusionKind kMatmulFusion = {"matmul"};

// Row r of the result reads row r / run % rows of the side.
struct MatmulSide {
  const Value* value;
  bool has_columns;
  Dim rows;
  Dim run;

  // `value` as it is broadcast to `shape`. Unset if the axes along which it varies are not
  // adjacent.
  static std::optional<MatmulSide> of(const Value* value, const Shape& shape);
};

struct MatmulBody {
  struct Section {
    std::int64_t width;
    std::vector<const Node*> matmuls;
    std::vector<MatmulSide> sides;
    std::vector<int> outputs;  // Positions among the body's.
    std::vector<const Node*> ops;
  };

  ElementType type;
  Dim rows;
  std::int64_t depth;
  bool weights_by_rows;  // They are [depth, width], and not [width, depth].
  std::vector<Section> sections;
};

MatmulBody analyze_matmuls(const Graph& body);

// About how many instructions the ops take for one element.
int epilogue_cost(std::span<const Node* const> ops);

// Of a matmul of rows with a matrix.
bool has_weights_by_rows(const Node& matmul);

}  // namespace fuseline
