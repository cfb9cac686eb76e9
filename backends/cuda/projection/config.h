// The shape of one instance of a kernel in kernels/projection: a pure function of the body and the
// card.
#pragma once

#include <algorithm>
#include <vector>

#include "backends/cuda/projection/dataflow.h"
#include "backends/target.h"

namespace fuseline::cuda {

// A line of shared memory: 64 elements of 16 bits, the unit of the 128-byte swizzle.
constexpr int kLineBytes = 128;
constexpr int kLineElements = 64;
constexpr int kSlotBytes = 16 << 10;

// A place between two chunks, counted through all sections, and through their packed weights.
struct ColumnCut {
  int column;
  int byte;
};

// A row-major input that is copied to shared memory a tile ahead, for the first part that reads it.
struct WaitingInput {
  const Value* input;
  const Traffic* reader;
  int first_byte;
};

struct ProjectionConfig {
  bool is_hopper = false;  // Which of the two kernels.
  int consumers = 0;       // Warpgroups.
  bool streams = false;  // The weights, through a ring of slots, rather than keeping them resident.
  // Whether the call packs them, so that they cannot be fetched before earlier kernels have
  // finished.
  bool has_live_weights = false;
  int slots = 1;
  int slot_bytes = 0;
  bool takes_turns = false;  // Whether one consumer at a time starts the matmuls of a chunk.
  // Whether the two matmuls that make a chain's hidden values run as one, of a slab from each. That
  // leaves registers for a third consumer. A slot then holds all that a chunk needs.
  bool is_paired = false;

  std::vector<bool> holds_row;  // By branch: its inputs fit in registers, and are read only once.
  std::vector<int> kept;        // By branch: the channels of its operand that stay in registers.
  std::vector<int> chunk;       // By section: the columns of one pass.
  // The next tile is prefetched in this many parts, one in each of its first turns; 0 for not at
  // all.
  int prefetch_parts = 0;
  std::vector<WaitingInput> waiting;
  // Where blocks may divide a tile's columns between them, with the start and the end.
  std::vector<ColumnCut> cuts;

  int weight_bytes = 0;
  int plane_channels = 0;
  int parked_channels = 0;
  int waiting_bytes = 0;
  int staging_buffers = 0;  // For each consumer: up to 2.
  int staging_bytes = 0;
  int shared_channels = 0;  // The per-channel weights; 0 leaves them in global memory.

  // Shared memory, in this order after the weights.
  int planes_offset = 0;
  int parking_offset = 0;
  int waiting_offset = 0;
  int staging_offset = 0;
  int channels_offset = 0;
  int barriers_offset = 0;
  int shared_bytes = 0;

  [[nodiscard]] int threads() const { return (consumers + (streams && is_hopper ? 1 : 0)) * 128; }
  [[nodiscard]] bool takes_tickets() const { return is_hopper && !streams; }
  [[nodiscard]] bool has_waiting_inputs(const Traffic& part) const {
    return std::ranges::count(waiting, &part, &WaitingInput::reader) > 0;
  }
};

ProjectionConfig choose_projection_config(const ProjectionDataflow& flow, const Target& target);

// The cuts that make at most `parts` parts, with about equal weights.
std::vector<ColumnCut> divide_columns(const ProjectionConfig& config, std::int64_t parts);

// The packed size of `columns` columns of a weight of this depth. A stream pads it to whole slots.
int packed_chunk_bytes(int depth, int columns, bool streams);
// That of one chunk of all the matmuls of a section, with the rows of a chain's weight that it
// meets.
int chunk_weight_bytes(const ProjectionDataflow& flow, const ProjectionConfig& config,
                       std::size_t section);

}  // namespace fuseline::cuda
