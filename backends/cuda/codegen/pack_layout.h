// How many neighbouring indices a thread of a generated kernel takes at once, and from where.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backends/cuda/codegen/loop_nest.h"

namespace fuseline::cuda {

// Short rows that go through shared memory; see kernels/codegen/short_rows.cuh.
struct RowStaging {
  static constexpr int kThreads = 128;  // In a block.

  Affine index;             // That of a tensor which is the rows end to end.
  int bytes_per_index = 0;  // Over all such tensors.
  int unroll = 0;           // The most indices for a thread.

  [[nodiscard]] bool takes(const Instruction& load) const {
    return load.is_early && load.tests.empty() && load.index == index;
  }
};

struct PackLayout {
  int lanes;
  // Set where a reduction's rows are ragged: they may start and end anywhere. Packs then start at
  // multiples of `lanes` of this index, and the indices before and after them go one at a time.
  std::optional<Affine> ragged;
  std::optional<RowStaging> staging;

  // It suits the sizes that make these multiples of `lanes`, and `excess` at most zero.
  std::vector<Dim> multiples;
  Dim excess = 0;

  [[nodiscard]] bool suits(const Sizes& sizes) const;
  // Whether a pack starts at a multiple of `lanes` of `index`, which has a stride of 1 along it.
  [[nodiscard]] bool aligns(const Affine& index) const;
};

// From the fastest to one that suits any sizes.
std::vector<PackLayout> pack_layouts(const LoopNest& nest);

}  // namespace fuseline::cuda
