#include "backends/cuda/codegen/pack_layout.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "passes/memory_plan.h"

namespace fuseline::cuda {
namespace {

// Up to this many packs, a ragged row is slower than a staged one, as its edges are too much work.
constexpr int kMostStagedPacks = 64;
// The same in indices, against narrow packs, for a row that cannot be staged.
constexpr int kLongestNarrowRow = 256;
// Staged rows must leave shared memory for several more blocks.
constexpr int kMostStagedIndexBytes = 16;

// The indices that change from one index of a pack to the next.
struct LaneIndices {
  std::vector<Affine> stores;
  std::vector<Affine> tests;
  std::vector<Affine> loads;  // Those of neighbouring elements. Any others are gathered.
  int element_bytes = 1;      // The most among loads and stores.
};

LaneIndices lane_indices(const LoopNest& nest) {
  const int lane = nest.lane_axis();
  LaneIndices indices;
  for (const Instruction& instruction : nest.instructions) {
    for (const IndexTest& test : instruction.tests) {
      if (test.index.stride(lane) != 0) indices.tests.push_back(test.index);
    }
    const Dim stride = instruction.index.stride(lane);
    if (instruction.kind != Instruction::Kind::kLoad || stride == 0) continue;
    indices.element_bytes = std::max(indices.element_bytes, size_of(instruction.type));
    if (stride == 1) indices.loads.push_back(instruction.index);
  }
  for (const Store& store : nest.stores) {
    if (store.is_shared && !nest.is_last_axis_kept) continue;
    const ElementType type = nest.instructions[store.values[0]].type;
    indices.element_bytes = std::max(indices.element_bytes, size_of(type));
    indices.stores.push_back(store.index);
  }
  return indices;
}

// The indices of a pack must be neighbours in a store, and agree on a test and on every digit.
bool can_pack(const LoopNest& nest, const LaneIndices& indices) {
  const int lane = nest.lane_axis();
  const auto is_contiguous = [&](const Affine& index) { return index.stride(lane) == 1; };
  const auto changes = [&](const IndexVariable& digit) {
    return digit.number && nest.moves_with(*digit.number, {lane});
  };
  return lane >= 0 && !nest.has_fields && std::ranges::none_of(nest.variables, changes) &&
         std::ranges::all_of(indices.stores, is_contiguous) &&
         std::ranges::all_of(indices.tests, is_contiguous);
}

// What must be multiples of the lanes for packs to start at the start of the lane axis.
std::vector<Dim> required_multiples(const LoopNest& nest, const LaneIndices& indices) {
  const int lane = nest.lane_axis();
  std::vector<Dim> multiples = {nest.variables[lane].extent};
  for (const auto* group : {&indices.stores, &indices.tests, &indices.loads}) {
    for (const Affine& index : *group) {
      multiples.push_back(index.start);
      for (const auto& [id, stride] : index.strides) {
        if (id != lane) multiples.push_back(stride);
      }
    }
  }
  return multiples;
}

// Ragged packs follow the stores, or else the first load that differs from row to row.
std::optional<PackLayout> ragged_layout(const LoopNest& nest, const LaneIndices& indices,
                                        int lanes) {
  if (!nest.is_row_the_lane_axis() || !indices.tests.empty()) return std::nullopt;
  const std::vector<Affine>& leaders = indices.stores.empty() ? indices.loads : indices.stores;
  if (leaders.empty()) return std::nullopt;
  const auto leader = std::ranges::find_if(
      leaders, [&](const Affine& index) { return nest.moves_with(index, nest.kept); });
  PackLayout layout = {lanes, leader != leaders.end() ? *leader : leaders.front()};
  const auto is_aligned = [&](const Affine& index) { return layout.aligns(index); };
  if (!std::ranges::all_of(indices.stores, is_aligned)) return std::nullopt;
  return layout;
}

// Staging takes every store, and the loads that have the same index.
std::optional<PackLayout> staged_layout(const LoopNest& nest, int lanes) {
  if (!nest.is_row_the_lane_axis()) return std::nullopt;
  RowStaging staging = {Affine::variable(nest.lane_axis())};
  Dim stride = nest.count(nest.reduced);
  for (const int axis : std::views::reverse(nest.kept)) {
    staging.index.add(Affine::variable(axis), stride);
    stride = stride * nest.variables[axis].extent;
  }

  int least_bytes = kValueAlignment;
  const auto stage = [&](ElementType type) {
    staging.bytes_per_index += size_of(type);
    least_bytes = std::min(least_bytes, size_of(type));
  };
  for (const Instruction& instruction : nest.instructions) {
    if (staging.takes(instruction)) stage(instruction.type);
  }
  if (staging.bytes_per_index == 0) return std::nullopt;
  for (const Store& store : nest.stores) {
    if (store.is_shared) continue;
    if (store.index != staging.index) return std::nullopt;
    stage(nest.instructions[store.values[0]].type);
  }
  if (staging.bytes_per_index > kMostStagedIndexBytes) return std::nullopt;

  staging.unroll = staging.bytes_per_index <= 4 ? 32 : 16;
  // A block has rows enough for them to be whole chunks.
  const int fewest_rows = static_cast<int>(kValueAlignment) / least_bytes;
  const int longest =
      std::min(RowStaging::kThreads / fewest_rows * staging.unroll, kMostStagedPacks * lanes);
  return PackLayout{.lanes = 1, .staging = staging, .excess = nest.count(nest.reduced) - longest};
}

// Packs of `lanes` from the start of the lane axis, or narrower ones if no sizes allow those.
PackLayout aligned_layout(int lanes, std::vector<Dim> multiples) {
  for (const Dim& size : multiples) {
    if (size.is_constant()) lanes = static_cast<int>(std::gcd(lanes, size.constant()));
  }
  return {.lanes = lanes, .multiples = std::move(multiples)};
}

bool suits_all_sizes(const PackLayout& layout) {
  return layout.excess.is_constant() && layout.excess.constant() <= 0 &&
         std::ranges::all_of(layout.multiples,
                             [&](const Dim& size) { return size.is_multiple_of(layout.lanes); });
}

bool suits_no_sizes(const PackLayout& layout) {
  return layout.excess.is_constant() && layout.excess.constant() > 0;
}

}  // namespace

bool PackLayout::suits(const Sizes& sizes) const {
  return excess.evaluate(sizes) <= 0 && std::ranges::all_of(multiples, [&](const Dim& size) {
           return size.evaluate(sizes) % lanes == 0;
         });
}

bool PackLayout::aligns(const Affine& index) const {
  if (!ragged) return true;
  Affine distance = index;
  distance.add(*ragged, -1);
  return distance.start.is_multiple_of(lanes) &&
         std::ranges::all_of(distance.strides,
                             [&](const auto& term) { return term.second.is_multiple_of(lanes); });
}

std::vector<PackLayout> pack_layouts(const LoopNest& nest) {
  const LaneIndices indices = lane_indices(nest);
  if (!can_pack(nest, indices)) return {{1}};

  const int widest = static_cast<int>(kValueAlignment) / indices.element_bytes;
  const PackLayout aligned = aligned_layout(widest, required_multiples(nest, indices));
  PackLayout narrow = aligned;
  while (!suits_all_sizes(narrow)) narrow.lanes /= 2;

  const std::optional<PackLayout> ragged = ragged_layout(nest, indices, widest);
  std::optional<PackLayout> short_rows = staged_layout(nest, widest);
  if (ragged && !short_rows) {
    short_rows = narrow;
    short_rows->excess = nest.count(nest.reduced) - kLongestNarrowRow;
  }
  const bool uses_aligned = aligned.lanes == widest || !short_rows;

  std::vector<PackLayout> layouts;
  for (const std::optional<PackLayout>& layout :
       {uses_aligned ? std::optional(aligned) : std::nullopt, short_rows, ragged, {narrow}}) {
    if (!layout || suits_no_sizes(*layout)) continue;
    layouts.push_back(*layout);
    if (suits_all_sizes(*layout)) break;
  }
  return layouts;
}

}  // namespace fuseline::cuda
