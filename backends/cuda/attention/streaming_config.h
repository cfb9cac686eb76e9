// The shape of kernels/attention/streaming.cuh for one attention, at all sizes.
#pragma once

#include <cstdint>
#include <vector>

#include "backends/cuda/attention/operands.h"

namespace fuseline::cuda {

// Cards of compute capability 8.6, 8.9 and 12 give a block no more.
constexpr int kMostStreamingSharedBytes = 99 << 10;

// How a side value reaches the score function; see kernels/attention/sides.cuh.
struct SideReading {
  enum class Kind : std::uint8_t { kPosition, kDirect, kPerKey, kAlongKeys, kAlongQueries };

  Kind kind;
  int offset = 0;  // In a stage of shared memory, for the last three kinds.
  int pitch = 0;

  [[nodiscard]] bool is_staged() const { return pitch > 0; }
};

// Offsets and pitches are in bytes.
struct StreamingConfig {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = 32 * kWarps;

  int query_fragments = 1;  // Of 16 queries, in each warp.
  int tile_keys = 32;       // In a stage.
  int step_keys = 32;       // Whose scores are in registers together.
  int slice_width = 0;      // The columns of the values that one block takes, with padding.
  int key_pitch = 0;
  int value_pitch = 0;
  std::vector<SideReading> sides;
  int stage_bytes = 0;
  int resident_blocks = 1;  // What the registers must allow on one multiprocessor.

  [[nodiscard]] int tile_queries() const { return kWarps * query_fragments * 16; }
  [[nodiscard]] int shared_bytes() const { return 2 * stage_bytes; }
};

StreamingConfig choose_streaming_config(const AttentionBody& body,
                                        const AttentionOperands& operands,
                                        const PassOptions& options);

}  // namespace fuseline::cuda
