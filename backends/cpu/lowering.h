// How a node becomes a step: once for all sizes, which packs its weights, then cheaply for each.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ops/builder.h"
#include "passes/memory_plan.h"

namespace fuseline::cpu {

constexpr std::int64_t kCacheLineBytes = 64;

// The addresses that a plan's locations count from, by Space and index.
struct Bases {
  std::array<std::byte* const*, 4> spaces;

  [[nodiscard]] std::byte* operator[](const Location& location) const {
    return spaces[static_cast<std::size_t>(location.space)][location.index] + location.offset;
  }
};

// One step's view of one call. No result overlaps an operand.
struct Frame {
  const Bases& bases;
  std::span<const Location> operands;
  std::span<const Location> results;
  std::byte* scratch;  // Starts on a cache line.

  template <class T = std::byte>
  [[nodiscard]] T* operand(std::size_t index) const {
    return reinterpret_cast<T*>(bases[operands[index]]);
  }
  template <class T = std::byte>
  [[nodiscard]] T* result(std::size_t index = 0) const {
    return reinterpret_cast<T*>(bases[results[index]]);
  }

  // Lists the operands and then the results, and returns the end of the list.
  std::byte** write_addresses(std::byte** list) const {
    for (const Location& operand : operands) *list++ = bases[operand];
    for (const Location& result : results) *list++ = bases[result];
    return list;
  }
};

struct Step {
  std::string action;
  std::string detail;
  std::int64_t scratch_bytes = 0;
  // Runs for several calls at once, so it keeps its state in the scratch. Left empty, the node runs
  // through its reference evaluation.
  std::function<void(const Frame&)> run;
  // Roughly what `run` holds for these sizes alone, if that may pass a kilobyte: tables and code.
  std::int64_t held_bytes = 0;
  // The operands that `run` reads at any address. Others are aligned to their elements.
  std::vector<int> unaligned_operands;
};

// Gives a step that uses up to `threads` threads. Not called when every result is empty. A step may
// refer to the node and to its lowering, which both outlive it. An empty Lowering stands for the
// reference evaluation.
using Lowering = std::function<Step(const Sizes&, int threads)>;

// Lays out the parts of a step's scratch, each on a cache line.
class ScratchLayout {
 public:
  // Returns the part's offset.
  std::int64_t add(std::int64_t bytes) {
    const std::int64_t offset = bytes_;
    bytes_ = (round_up(Dim(bytes), kCacheLineBytes) + offset).constant();
    return offset;
  }
  template <class T>
  std::int64_t add_array(std::int64_t count) {
    return add((Dim(count) * sizeof(T)).constant());
  }
  std::int64_t add_floats(std::int64_t count) { return add_array<float>(count); }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

 private:
  std::int64_t bytes_ = 0;
};

inline float* floats_at(std::byte* scratch, std::int64_t offset) {
  return reinterpret_cast<float*>(scratch + offset);
}

using fuseline::graph_of;

// The node itself, or the body of a fusion.
Graph graph_of(const Node& node);
// The node in float32, between casts from and to its 16-bit type.
Graph widened_graph_of(const Node& node);
// Runs `graph`, whose inputs and outputs are the step's operands and results.
Lowering lower_graph(Graph graph);

// Picks the kernel for `node`.
Lowering lower(const Node& node);

// The kernels that `lower` picks from. These take any graph that fits them; see `graph_of`.
Lowering lower_loops(Graph body);
Lowering lower_rows(Graph body);
// These take any element type.
Lowering lower_attention(const Graph& body);
Lowering lower_gather(const Node& node);
Lowering lower_scatter(const Node& node);
Lowering lower_cumulative_sum(const Node& node);
Lowering lower_if(const Node& node);
Lowering lower_loop(const Node& node);
// This takes float32, or int8 operands with an int32 result.
Lowering lower_contract(const Node& node);
bool is_byte_contract(const Node& node);
// These take only float32.
Lowering lower_recurrent(const Node& node);
Lowering lower_pool(const Node& node);
Lowering lower_top_k(const Node& node);
Lowering lower_align_regions(const Node& node);

}  // namespace fuseline::cpu
