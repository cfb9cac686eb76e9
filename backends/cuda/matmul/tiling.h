// How kernels/matmul/kernel.cuh takes a fusion at one set of sizes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/target.h"
#include "passes/matmul/body.h"

namespace fuseline::cuda {

constexpr int kMatmulLineBytes = 128;  // The depth of a step.

// What the kernel is compiled for. Its header explains the terms.
struct MatmulForm {
  int consumers;
  bool takes_turns;
  int blocks;
  int least_width;
  int most_width;
  int blocks_per_processor;

  [[nodiscard]] int tile_rows() const { return 64 * blocks * (takes_turns ? 1 : consumers); }
  [[nodiscard]] int threads() const { return 128 * (consumers + 1); }
};

std::span<const MatmulForm> matmul_forms();

// How a warp holds the sides of its epilogues in shared memory.
struct SideLayout {
  SideLayout(const MatmulBody& body, const MatmulForm& form);

  std::vector<std::vector<int>> offsets;  // By section and side.
  int column_bytes = 0;                   // Of the sides that have one row, for a tile.
  int chunk_bytes = 0;                    // Of those that have rows and columns, for a chunk.
  int depth = 1;                          // In chunks.
};

struct MatmulTiling {
  int form;  // Its position in `matmul_forms`.
  int width;
  int cluster;

  // These follow from the three above.
  int box_width = 0;
  int boxes = 0;
  int stages = 0;
  int shared_bytes = 0;
  std::int64_t row_tiles = 0;
  std::int64_t column_tiles = 0;
  int blocks = 0;

  // Those of a cluster count as one.
  [[nodiscard]] std::int64_t tiles() const { return row_tiles * column_tiles; }
  [[nodiscard]] std::int64_t column_tiles_of(const MatmulBody::Section& section) const {
    return ceil_div(section.width, width / std::ssize(section.matmuls));
  }
};

std::int64_t matmul_steps(const MatmulBody& body);

// The fastest by an estimate, so a call's bits depend on nothing but its sizes.
MatmulTiling choose_matmul_tiling(const MatmulBody& body, std::int64_t rows, const Target& target);

}  // namespace fuseline::cuda
