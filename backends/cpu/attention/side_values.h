// The part of the scores that does not depend on the products: masks, biases and positions.
//
// A side value is read where it lies, and a formula of side values is computed for every tile. But
// one that many scores share, and that would take work each time, is prepared once in the scratch.
#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <variant>

#include "backends/cpu/attention/programs.h"
#include "backends/cpu/lowering.h"

namespace fuseline::cpu {

// Buffers that follow a step's operands and results, and how each call fills them.
struct SideBuffers {
  struct Preparation {
    TileProgram program;  // Writes its last view.
    Tiling tiling;
    int threads;
    std::int64_t result_at;
    std::int64_t own_at;  // For each thread, views and then the program's memory.
    std::int64_t own_bytes;
    std::int64_t program_at;
  };

  std::vector<std::variant<Tensor, Preparation>> buffers;  // A tensor holds sizes or positions.
  ScratchLayout scratch;

  [[nodiscard]] std::int64_t held_bytes() const;
  // Writes their addresses from `next` on, which is in the list `all`.
  void fill(std::byte* const* all, std::byte** next, std::byte* scratch_start) const;
};

class SidePlanner {
 public:
  // Streams number `buffers` from `first_buffer` on.
  SidePlanner(const AttentionBody& body, const Sizes& sizes, int threads, int first_buffer,
              SideBuffers& buffers);

  // Where the score function reads `value`, or null if it computes that itself.
  const SideValue* find(Value* value);

 private:
  [[nodiscard]] int next_buffer() const;
  std::optional<SideValue> plan(Value* value);
  const SideValue* in_place(Value* value);
  SideValue prepare(TileProgram program, std::vector<Stream> streams, const Extents& extents,
                    ElementType type);

  const AttentionBody& body_;
  const Sizes& sizes_;
  int threads_;
  int first_buffer_;
  SideBuffers& buffers_;
  Extents scores_;
  std::unordered_set<const Value*> of_products_;
  std::unordered_map<const Value*, SideValue> in_place_;
  std::unordered_map<const Value*, std::optional<SideValue>> planned_;
};

}  // namespace fuseline::cpu
