// The attention kernel's parameters, and the sizes that follow from a configuration.
#pragma once

#include "tools/prototypes/more_ptx.cuh"

namespace fuseline::cuda::attention {

constexpr int kTile = 64;  // Queries of a unit, and keys of a stage.
constexpr int kWarpQueries = 16;
constexpr int kGroupThreads = 128;

// What multiplies the output: nothing, a tensor, or its sigmoid.
enum class Gate { kNone, kFactor, kSigmoid };
// The axis of the bias whose stride is 1.
enum class Bias { kNone, kAlongKeys, kAlongQueries };

struct Work {
  // The axes are channel, position, head, row and batch. A box is `kLineBytes` of channels of one
  // head; of an item's queries and rows, of a stage's keys and an item's rows, or of a warp's
  // queries in one row, for `output`. The swizzle is `kLineBytes`.
  ptx::TensorMap query, gate, key, value, output;
  // The axes are key and query, in the order that `Bias` says, head, an axis of size 1, and batch.
  // A box is 64 by 64, under the 128-byte swizzle.
  ptx::TensorMap bias;
  int batches, rows, heads, queries, keys;
  int heads_together;  // Divides `heads`: how many of them run at the same time.
  float scale;         // Of the products of queries and keys. It is 1 without `kScales`.
};

template <class Config>
struct Layout {
  static constexpr int kLineBytes = Config::kWidth <= 16 ? 32 : Config::kWidth <= 32 ? 64 : 128;
  static constexpr int kPanels = (Config::kWidth + 63) / 64;  // Of 64 channels.
  static constexpr int kItemQueries = Config::kQueryTiles * kTile;
  static constexpr int kUnits = Config::kQueryTiles * Config::kRows / Config::kConsumers;
  static constexpr int kThreads = (Config::kConsumers + 1) * kGroupThreads;

  static constexpr int kTileBytes = kTile * kLineBytes;
  static constexpr int kBiasTileBytes = Config::kBias == Bias::kNone ? 0 : kTile * kTile * 2;
  static constexpr int kKeyPanelBytes = Config::kRows * kTileBytes;
  static constexpr int kItemPanelBytes = Config::kQueryTiles * kKeyPanelBytes;
  static constexpr int kItemBytes = kPanels * kItemPanelBytes;

  // A stage of keys.
  static constexpr int kValuesOffset = kPanels * kKeyPanelBytes;
  static constexpr int kBiasOffset = 2 * kValuesOffset;
  static constexpr int kKeyStageBytes = kBiasOffset + Config::kQueryTiles * kBiasTileBytes;
  static constexpr int kSlotBytes = kKeyStageBytes > kItemBytes ? kKeyStageBytes : kItemBytes;

  // A slot's notes: the mask of each row, then a bit for each row whose mask is not all zeros.
  static constexpr int kFlagsOffset = Config::kRows * kTile * 4;
  static constexpr int kNotesBytes = kFlagsOffset + 16;

  static constexpr int kOnesOffset = Config::kSlots * kSlotBytes;
  static constexpr int kOnesBytes = 16 * kLineBytes;
  static constexpr int kNotesOffset = kOnesOffset + kOnesBytes;
  static constexpr int kBarriersOffset = kNotesOffset + Config::kSlots * kNotesBytes;
  static constexpr int kSharedBytes = kBarriersOffset + 2 * 8 * Config::kSlots;

  static_assert(Config::kWidth % 8 == 0 && Config::kWidth <= 128);
  static_assert(kUnits * Config::kConsumers == Config::kQueryTiles * Config::kRows);
  static_assert(Config::kRows % kUnits == 0, "a consumer's units share their queries' positions");
  static_assert(kItemQueries <= 256, "a box has at most 256 lines");
  static_assert(Config::kSlots >= 3, "a consumer may hold two slots while it waits for another");
  static_assert(Config::kSlots <= 4, "each slot has a warp of the producer");
  static_assert(kSharedBytes <= 227 * 1024);
};

}  // namespace fuseline::cuda::attention
