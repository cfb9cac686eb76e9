#include "backends/cuda/projection/config.h"
#include "ops/fused/scaled.h"

#include <algorithm>

namespace fuseline::cuda {
namespace {

// What a thread needs beside its slabs: addresses, per-row values and the slab being computed.
constexpr int kOverheadRegisters = 32;
constexpr int kStagingRegisters = 8;      // The part of that which only a store of planes needs.
constexpr int kScaledInputRegisters = 8;  // The exponents, and the factors in hand.
constexpr int kMostRegisters = 255;
// Operands wider than the first, together, keep only the second in registers.
constexpr int kMostUnparkedWidth = 512;
constexpr int kKeptWidth = 256;
constexpr int kFewestSlots = 3;
constexpr int kBarrierBytes = 256;
// Loads in flight wait in L1, which is what shared memory leaves of the two. So a ring has no more
// slots than it needs, and resident weights leave this much shared memory unused if they can.
constexpr int kMostSlots = 8;
constexpr int kBytesLeftToCache = 32 << 10;
constexpr int kMostSharedChannels = 8192;

int most_consumers(int registers) {
  constexpr int kPerLane = 512;  // Of one scheduler, which runs a warp of each warpgroup.
  return std::min(kPerLane / static_cast<int>(round_up(registers, 8)), 4);
}

// Whether a branch needs a whole row as floats, for its statistics or for its peak. The peak of a
// scaled input follows from its exponents.
bool sweeps_rows(const ProjectionBody::Branch& branch) {
  const Value* computed = computed_value(branch.operand);
  return branch.normalize != nullptr ||
         (computed != branch.operand && computed->defined_by<Unscale>() == nullptr);
}

// Chooses how branches and sections use registers, and returns the most that a thread then needs.
int plan_registers(const ProjectionDataflow& flow, ProjectionConfig& config) {
  int total_width = 0;
  for (const Traffic& branch : flow.branches) total_width += branch.width;
  const int keepable = total_width <= kMostUnparkedWidth ? total_width : kKeptWidth;
  int operands = 0;
  int peak = 0;
  for (std::size_t b = 0; b < flow.branches.size(); ++b) {
    const Traffic& branch = flow.branches[b];
    const int floats = sweeps_rows(flow.parts.branches[b]) ? branch.width / 2 : branch.width / 4;
    const int inputs = branch.input_registers(branch.width) +
                       kScaledInputRegisters * static_cast<int>(branch.scaled_inputs.size());
    // A lone input turns into the row in place.
    const int held = operands + (branch.row_major_inputs.size() + branch.plane_inputs.size() > 1
                                     ? floats + inputs
                                     : std::max(floats, inputs));
    config.holds_row.push_back(held + kOverheadRegisters <= kMostRegisters);
    config.kept.push_back(std::min(branch.width, keepable - 4 * operands));
    config.parked_channels +=
        static_cast<int>(round_up(branch.width - config.kept.back(), kLineElements));
    operands += config.kept.back() / 4;
    peak = std::max(peak, config.holds_row.back() ? held : operands);
  }
  for (std::size_t s = 0; s < flow.sections.size(); ++s) {
    const auto needed = [&](int chunk) {
      const auto matmuls = static_cast<int>(flow.parts.sections[s].matmuls.size());
      return operands + matmuls * chunk / 2 + flow.sections[s].input_registers(chunk) -
             (flow.sections[s].plane_outputs.empty() ? kStagingRegisters : 0);
    };
    const bool is_wide =
        flow.sections[s].width % 64 == 0 && needed(64) + kOverheadRegisters <= kMostRegisters;
    config.chunk.push_back(is_wide ? 64 : 32);
    peak = std::max(peak, needed(config.chunk.back()));
  }
  return peak + kOverheadRegisters;
}

int total_weight_bytes(const ProjectionDataflow& flow, const ProjectionConfig& config) {
  int bytes = 0;
  for (std::size_t s = 0; s < flow.sections.size(); ++s) {
    bytes += flow.sections[s].width / config.chunk[s] * chunk_weight_bytes(flow, config, s);
  }
  return bytes;
}

void size_buffers(const ProjectionDataflow& flow, ProjectionConfig& config) {
  for (const Value* planes : flow.plane_inputs) config.plane_channels += width_of(planes);
  for (std::size_t s = 0; s < flow.sections.size(); ++s) {
    if (flow.sections[s].plane_outputs.empty()) continue;
    config.staging_buffers = 2;
    config.staging_bytes = std::max(config.staging_bytes, config.chunk[s] * kLineBytes);
  }
  for (const auto* part : {&flow.branches, &flow.sections}) {
    for (const Traffic& traffic : *part) {
      config.shared_channels += traffic.width * static_cast<int>(traffic.channel_weights.size());
    }
  }
  if (config.shared_channels > kMostSharedChannels) config.shared_channels = 0;
}

void lay_out(ProjectionConfig& config, int weight_area) {
  config.planes_offset = weight_area;
  config.parking_offset =
      config.planes_offset + config.consumers * config.plane_channels * kLineBytes;
  config.staging_offset =
      config.parking_offset + config.consumers * config.parked_channels * kLineBytes;
  config.channels_offset =
      config.staging_offset + config.consumers * config.staging_buffers * config.staging_bytes;
  config.barriers_offset = config.channels_offset + config.shared_channels * 4;
  config.shared_bytes = config.barriers_offset + kBarrierBytes;
}

int chunks_of_tile(const ProjectionDataflow& flow, const ProjectionConfig& config) {
  int chunks = 0;
  for (std::size_t s = 0; s < flow.sections.size(); ++s) {
    chunks += flow.sections[s].width / config.chunk[s];
  }
  return chunks;
}

// A lone staging buffer costs a barrier for each chunk, which a larger L1 more than repays.
void leave_room_for_cache(const Target& target, ProjectionConfig& config) {
  const int budget = target.shared_memory_bytes - kBytesLeftToCache;
  const int saving = config.consumers * config.staging_bytes;
  if (config.shared_bytes <= budget || config.shared_bytes - saving > budget) return;
  config.staging_buffers = 1;
  lay_out(config, config.weight_bytes);
}

void plan_stream(const ProjectionDataflow& flow, const Target& target, int registers,
                 ProjectionConfig& config) {
  config.streams = true;
  config.consumers = most_consumers(registers);
  config.weight_bytes = total_weight_bytes(flow, config);
  config.prefetch_parts = chunks_of_tile(flow, config);
  const auto free_slots = [&] {
    lay_out(config, 0);
    return (target.shared_memory_bytes - config.shared_bytes) / kSlotBytes;
  };
  while (free_slots() < kFewestSlots) --config.consumers;
  config.slots = std::min(free_slots(), kMostSlots);
  lay_out(config, config.slots * kSlotBytes);
  // A turn holds its slots until the other consumers have had theirs, so the ring must hold it all.
  config.takes_turns = config.consumers > 1;
  for (std::size_t s = 0; s < flow.sections.size(); ++s) {
    config.takes_turns &= chunk_weight_bytes(flow, config, s) <= config.slots * kSlotBytes;
  }
}

}  // namespace

int packed_chunk_bytes(int depth, int columns, bool streams) {
  const std::int64_t bytes = ceil_div(depth, kLineElements) * columns * kLineBytes;
  return static_cast<int>(streams ? round_up(bytes, kSlotBytes) : bytes);
}

int chunk_weight_bytes(const ProjectionDataflow& flow, const ProjectionConfig& config,
                       std::size_t section) {
  int bytes = 0;
  for (const ProjectionBody::Matmul& matmul : flow.parts.sections[section].matmuls) {
    bytes += packed_chunk_bytes(flow.branches[matmul.branch].width, config.chunk[section],
                                config.streams);
  }
  return bytes;
}

ProjectionConfig choose_projection_config(const ProjectionDataflow& flow, const Target& target) {
  ProjectionConfig config;
  const int needed = plan_registers(flow, config);
  size_buffers(flow, config);
  config.consumers = most_consumers(needed);
  config.weight_bytes = total_weight_bytes(flow, config);
  lay_out(config, config.weight_bytes);
  // A consumer fewer costs less than a stream.
  while (config.shared_bytes > target.shared_memory_bytes && config.consumers > 2) {
    --config.consumers;
    lay_out(config, config.weight_bytes);
  }
  if (config.shared_bytes > target.shared_memory_bytes) {
    plan_stream(flow, target, needed, config);
  } else {
    leave_room_for_cache(target, config);
  }
  return config;
}

}  // namespace fuseline::cuda
