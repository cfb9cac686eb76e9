// A whole graph on the CPU: lowered once, planned for each set of sizes, and run any number of
// times.
#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/lowering.h"
#include "backends/executable.h"

namespace fuseline::cpu {

struct Plan {
  struct Entry {
    const Node* node;
    Step step;
    std::vector<Location> operands;
    std::vector<Location> results;
    std::int64_t scratch_offset = 0;
  };

  std::vector<Entry> entries;
  std::vector<std::byte*> constants;
  std::vector<MemoryCopy> final_copies;
  std::vector<ArenaSlice> slices;
  std::int64_t arena_bytes = 0;
  // For each input, whether a step needs it aligned to its elements. The tensors of a memory-mapped
  // checkpoint often are not, and copying a weight takes far longer than a small call.
  std::vector<bool> needs_alignment;

  // The distinct actions of the steps, for a step that holds this plan to show as its own.
  [[nodiscard]] std::string actions() const;

  // Roughly the memory of the plan itself.
  [[nodiscard]] std::int64_t held_bytes() const;

  // No output may overlap an input. The arena starts on a cache line.
  void run(std::byte* const* inputs, std::byte* const* outputs, std::byte* arena,
           StepObserver* observer = nullptr) const;
};

class Program {
 public:
  explicit Program(std::shared_ptr<const Graph> graph);

  [[nodiscard]] const Graph& graph() const { return *graph_; }
  // The program must outlive the plan.
  [[nodiscard]] Plan plan(const Sizes& sizes, int threads) const;

 private:
  std::shared_ptr<const Graph> graph_;
  std::vector<std::pair<const Node*, Lowering>> lowerings_;  // Of the nodes that run, in order.
};

}  // namespace fuseline::cpu
