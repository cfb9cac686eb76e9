// Attention that streams the keys, and so never holds more than a tile of the scores.
//
// A task takes a block of queries through the keys, a tile at a time. It packs each tile of keys
// and values once. Each band of a few queries then goes through the products, the score function,
// the softmax and the values while it is in cache. The bands and tiles depend only on the sizes, so
// the result does not depend on the threads.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/cpu/loops/tile_program.h"
#include "backends/cpu/loops/tiling.h"
#include "passes/attention/body.h"

namespace fuseline::cpu {

// An attention fusion at one set of sizes.
struct AttentionProblem {
  Extents batch;
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t key_width;
  std::int64_t value_width;
  ElementType type;  // Of the keys and values.
  std::optional<std::int64_t> causal_offset;
  BlindQueries blind;

  // Each has a stride for every batch axis, then one for its rows and one for its columns.
  Stream query;
  Stream key;
  Stream value;
  Stream result;
  std::optional<Stream> gate;
  // Those that `score` reads, then the biases, which the softmax adds to what that keeps.
  std::vector<Stream> sides;
  std::size_t biases = 0;

  TileProgram scale;   // As `scale_program` makes it.
  TileProgram score;   // Reads the products from view 0 and then the sides, and keeps the scores.
  TileProgram finish;  // As `finish_program` makes it.
};

class StreamedAttention {
 public:
  StreamedAttention(AttentionProblem problem, int threads);

  [[nodiscard]] std::int64_t scratch_bytes() const { return own_at_ + threads_ * own_.bytes; }
  [[nodiscard]] std::string detail() const;

  // The streams number `buffers`.
  void run(std::byte* const* buffers, std::byte* scratch) const;

 private:
  class Task;

  // Offsets in a thread's scratch.
  struct ThreadLayout {
    std::int64_t side_origins, views, queries, keys, values, products, weighted, program, bytes;
  };

  void cut_work(int threads);
  void lay_out_scratch();
  [[nodiscard]] std::int64_t blocks() const { return ceil_div(problem_.queries, block_rows_); }
  [[nodiscard]] bool packs_keys() const;
  [[nodiscard]] bool packs_values() const;

  AttentionProblem problem_;
  int threads_ = 1;
  std::int64_t band_rows_ = 0;
  std::int64_t block_rows_ = 0;
  std::int64_t tile_keys_ = 0;
  // Where there are few queries in all, several tasks share the keys, and their states are merged.
  std::int64_t key_parts_ = 1;

  // There is a running state for each thread or, if tasks share keys, for each task.
  std::int64_t state_bytes_ = 0;
  std::int64_t sums_at_ = 0;  // In a state.
  std::int64_t own_at_ = 0;
  ThreadLayout own_ = {};
};

}  // namespace fuseline::cpu
