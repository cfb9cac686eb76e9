// The shape of one instance of the Hopper attention kernel, and the sizes that follow from it. The
// host includes this too.
#pragma once

namespace fuseline::cuda::hopper_attention {

constexpr int kTile = 64;  // Queries of a unit, and keys of a stage.
constexpr int kWarpQueries = 16;
constexpr int kGroupThreads = 128;
constexpr int kProducerWarps = 4;
constexpr int kRingBytes = 216 << 10;
constexpr int kMostSlots = 6;

// The axis of the bias whose stride is 1.
enum class Bias { kNone, kAlongKeys, kAlongQueries };

struct Layout {
  int width;  // A multiple of 8, up to 128.
  Bias bias;
  int consumers;
  int query_tiles;  // Of an item, up to 4.
  int rows;         // Of an item. A consumer's units are in one tile of queries.

  int units = query_tiles * rows / consumers;  // Of each consumer.
  int item_queries = query_tiles * kTile;
  int threads = (consumers + 1) * kGroupThreads;

  // A line holds the channels of one position, in panels of up to 64.
  int line_bytes = width <= 16 ? 32 : width <= 32 ? 64 : 128;
  int panels = (width + 63) / 64;
  int tile_bytes = kTile * line_bytes;
  int key_panel_bytes = rows * tile_bytes;
  int item_panel_bytes = query_tiles * key_panel_bytes;
  int item_bytes = panels * item_panel_bytes;

  // A stage of keys, values and bias.
  int values_offset = panels * key_panel_bytes;
  int bias_offset = 2 * values_offset;
  int bias_tile_bytes = bias == Bias::kNone ? 0 : kTile * kTile * 2;
  int key_stage_bytes = bias_offset + query_tiles * bias_tile_bytes;
  int slot_bytes = key_stage_bytes > item_bytes ? key_stage_bytes : item_bytes;
  // At least kProducerWarps, for every shape in use.
  int slots = kRingBytes / slot_bytes < kMostSlots ? kRingBytes / slot_bytes : kMostSlots;

  // A slot's notes. Each row has a float for each key, and then a bit for each key whose score that
  // float replaces. After the rows comes a bit for each of them whose mask changes anything.
  int replaced_offset = kTile * 4;
  int row_notes_bytes = replaced_offset + kTile / 8;
  int flags_offset = rows * row_notes_bytes;
  int notes_bytes = flags_offset + 8;

  // Four consumers have no registers for wider queries. Each parks its own, in panels of 16
  // channels.
  bool parks_queries = consumers == 4 && width > 32;
  int parked_panel_bytes = kTile * 32;
  int parked_bytes = parks_queries ? (width + 15) / 16 * parked_panel_bytes : 0;
  int parked_offset = slots * slot_bytes;

  int ones_offset = parked_offset + consumers * parked_bytes;
  int ones_bytes = 16 * line_bytes;
  int notes_offset = ones_offset + ones_bytes;
  int barriers_offset = notes_offset + slots * notes_bytes;
  int shared_bytes = barriers_offset + 2 * 8 * slots;
};

}  // namespace fuseline::cuda::hopper_attention
