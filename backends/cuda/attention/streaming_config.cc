#include "backends/cuda/attention/streaming_config.h"

#include <algorithm>

namespace fuseline::cuda {
namespace {

constexpr int kMmaDepthBytes = 32;
constexpr int kCopyChunkBytes = 16;

SideReading::Kind best_reading(const AttentionOperand& side) {
  using enum SideReading::Kind;
  if (!side.input) return kPosition;
  if (side.derived != nullptr) return kPerKey;
  if (!side.is_dense()) return kDirect;
  return side.key_stride == 1 ? kAlongKeys : side.query_stride == 1 ? kAlongQueries : kDirect;
}

// Gives each side value its place in a stage. One that does not fit is read directly.
void lay_out_stage(StreamingConfig& config, const AttentionOperands& operands) {
  using enum SideReading::Kind;
  config.stage_bytes = config.tile_keys * (config.key_pitch + config.value_pitch);
  for (const AttentionOperand& side : operands.sides) {
    SideReading& reading = config.sides.emplace_back(SideReading{best_reading(side)});
    const auto bytes = static_cast<int>(size_of(side.value->element()));
    int lines = 0;
    if (reading.kind == kPerKey) {
      lines = 1;
      reading.pitch = config.tile_keys * std::max<int>(size_of(side.derived->element()), 4);
    } else if (reading.kind == kAlongKeys) {
      lines = config.tile_queries();
      reading.pitch = config.tile_keys * bytes + kCopyChunkBytes;
    } else if (reading.kind == kAlongQueries) {
      lines = config.tile_keys;
      reading.pitch = config.tile_queries() * bytes + std::max(kCopyChunkBytes, 8 * bytes);
    }
    reading.offset = config.stage_bytes;
    if (lines > 0 && 2 * (config.stage_bytes + lines * reading.pitch) > kMostStreamingSharedBytes) {
      reading = {kDirect};
    } else {
      config.stage_bytes += lines * reading.pitch;
    }
  }
}

// Where the registers that the kernel needs cannot be foreseen, it may have all that a thread can.
int resident_blocks(const StreamingConfig& config, const AttentionOperands& operands,
                    int foreseen_registers) {
  constexpr int kRegistersOfAThreadsShare = (1 << 16) / StreamingConfig::kThreads;
  constexpr int kMostRegisters = 256;
  const bool is_foreseen = operands.rows_are_aligned && operands.only_adds_and_selects &&
                           std::ranges::all_of(config.sides, &SideReading::is_staged) &&
                           config.sides.size() <= 2 &&
                           std::ranges::count_if(operands.sides, &AttentionOperand::is_dense) <= 1;
  return kRegistersOfAThreadsShare /
         (is_foreseen ? std::clamp(foreseen_registers, 128, kMostRegisters) : kMostRegisters);
}

}  // namespace

StreamingConfig choose_streaming_config(const AttentionBody& body,
                                        const AttentionOperands& operands,
                                        const PassOptions& options) {
  const auto element_bytes = static_cast<int>(size_of(body.value->element()));
  const bool is_strict = options.precision == Precision::kStrict && element_bytes == 4;
  const auto key_bytes = static_cast<int>(round_up(body.key_width * element_bytes, kMmaDepthBytes));
  const int query_registers = key_bytes / 8;  // For each fragment.
  const int widest_slice = query_registers > 64 ? 32 : query_registers > 32 && is_strict ? 64 : 128;
  const std::int64_t slices = std::max<std::int64_t>(ceil_div(body.value_width, widest_slice), 1);

  StreamingConfig config;
  config.slice_width =
      static_cast<int>(round_up(std::max<std::int64_t>(ceil_div(body.value_width, slices), 1),
                                kMmaDepthBytes / element_bytes));
  // Both spread the rows that a warp reads at once over all banks.
  config.key_pitch = key_bytes + kCopyChunkBytes;
  config.value_pitch = (config.slice_width * element_bytes) | (8 * element_bytes);

  // Two fragments of queries halve the reads of keys and values.
  const int held_registers = query_registers + config.slice_width / 2;
  const bool has_few_queries = body.queries.is_constant() && body.queries.constant() <= 64;
  if (!is_strict && held_registers <= 48 && !has_few_queries) config.query_fragments = 2;
  const bool has_dense_side = std::ranges::any_of(operands.sides, &AttentionOperand::is_dense);
  if (element_bytes == 2 && !has_dense_side && held_registers <= 96) {
    config.tile_keys = 64;
    if (operands.sides.empty() && held_registers > 32) config.step_keys = 64;
  }
  lay_out_stage(config, operands);

  const int fragment_registers = held_registers + 4 + config.step_keys / 2 + (is_strict ? 48 : 0);
  // Narrow heads just fit a fourth block, where more addresses can wait in uniform registers.
  const bool is_lean =
      element_bytes == 2 && held_registers <= 24 && options.target.compute_capability == 90;
  const int other_registers = is_lean ? 40 : 64;
  config.resident_blocks = resident_blocks(
      config, operands, config.query_fragments * fragment_registers + other_registers);
  return config;
}

}  // namespace fuseline::cuda
