// Gives every value of a graph a place in memory, for one set of sizes and any device.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/graph.h"

namespace fuseline {

// Every value starts on a multiple of this many bytes, provided that the caller's buffers do.
constexpr std::int64_t kValueAlignment = 16;

enum class Space : std::uint8_t { kInput, kOutput, kConstant, kArena };

// An address, less the base that is known only when the plan runs.
struct Location {
  Space space = Space::kArena;
  int index = 0;            // Which input, output or constant.
  std::int64_t offset = 0;  // In bytes.

  [[nodiscard]] Location operator+(std::int64_t bytes) const {
    return {space, index, offset + bytes};
  }
  bool operator==(const Location&) const = default;
};

// A slice of the arena, live from the node at `first` in the graph's order to the one at `last`.
struct ArenaSlice {
  const Node* owner;
  bool is_scratch;
  std::int64_t offset;
  std::int64_t bytes;
  int first;
  int last;
};

struct MemoryCopy {
  Location from;
  Location to;
  std::int64_t bytes;
};

struct MemoryPlan {
  absl::flat_hash_map<const Value*, Location> values;
  absl::flat_hash_map<const Node*, Location> scratch;
  // For outputs that no node writes in place, such as an input passed through. They run last.
  std::vector<MemoryCopy> final_copies;
  std::vector<ArenaSlice> slices;
  std::int64_t arena_bytes = 0;
};

// Whether `node` runs nothing, because its result is already in memory: a constant, a Reshape, a
// Slice of one aligned run, or a Concat of such runs, whose operands are written in place.
bool is_free(const Node& node);

// Whether `node` computes a small live weight, such as the scale of a BatchNorm, that is no output.
// A GPU computes all of those in one launch at the start of a call.
bool is_computed_ahead(const Node& node);

// Where a back end keeps a constant that a running node takes as an operand.
using ConstantLocator = std::function<Location(const Value&)>;
// The temporary bytes that a node needs while it runs.
using ScratchSizer = std::function<std::int64_t(const Node&)>;

// Values whose lives do not overlap share arena memory. A node's results never overlap its
// operands. The values in `written_first` live from the start.
MemoryPlan plan_memory(const Graph& graph, const Sizes& sizes, const ConstantLocator& locate,
                       const ScratchSizer& scratch_bytes,
                       std::span<const Value* const> written_first = {});

}  // namespace fuseline
