// The sizes of the outer product kernel, and the order of its second matmul's operands. The host
// includes this too.
#pragma once

namespace fuseline::cuda::outer_product {

constexpr int kBlocks = 2;  // Of a cluster.
constexpr int kConsumers = 2;
constexpr int kThreads = kConsumers * 128 + 32;

// The first matmul's tile. A panel has a line of 64 rows or columns for each of a step's terms.
constexpr int kTileRows = 128;
constexpr int kTileColumns = 256;
constexpr int kStepTerms = 64;
constexpr int kLineElements = 64;
constexpr int kLineBytes = 128;
constexpr int kPanelBytes = kStepTerms * kLineBytes;

// The second matmul's. A panel has a line of 64 products for each of its pairs or channels.
constexpr int kPassPairs = 32;
constexpr int kPassChannels = 128;
constexpr int kPairPanelBytes = kPassPairs * kLineBytes;
constexpr int kWeightPanelBytes = kPassChannels * kLineBytes;

constexpr int kSlots = 3;
constexpr int kSlotBytes = (kTileRows + kTileColumns) / kLineElements * kPanelBytes;
constexpr int kProductsOffset = kSlots * kSlotBytes;
constexpr int kBarriersOffset = kProductsOffset + 2 * kTileRows * kTileColumns;
constexpr int kSharedBytes = kBarriersOffset + 2 * 8 * kSlots;

// Where product (c, d) of a pair lies along k. Each 16 by 16 of them are in the order of the lanes
// that sum them, so that a lane stores its eight at once.
constexpr int product_position(int c, int d, int rhs_width) {
  const int lane = c % 8 * 4 + d % 8 / 2;
  return (c / 16 * (rhs_width / 16) + d / 16) * 256 + lane * 8 + d % 16 / 8 * 4 + c % 16 / 8 * 2 +
         d % 2;
}

// The line of a weight's panel that holds a channel, such that a lane gets two neighbours.
constexpr int channel_line(int channel) {
  return channel % kPassChannels / 16 * 16 + channel % 2 * 8 + channel % 16 / 2;
}

}  // namespace fuseline::cuda::outer_product
