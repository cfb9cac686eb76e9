#include "backends/cuda/projection/config.h"

#include <algorithm>

#include "ops/fused/scaled.h"

namespace fuseline::cuda {
namespace {

// What a thread needs beside its slabs: addresses, per-row values and the slab being computed.
constexpr int kOverheadRegisters = 32;
constexpr int kStagingRegisters = 8;      // The part of that which only a store of planes needs.
constexpr int kChannelRegisters = 8;      // For each per-channel weight beyond a LayerNorm's two.
constexpr int kScaledInputRegisters = 8;  // The exponents, and the factors in hand.
constexpr int kFragmentRegisters = 24;    // For mma.sync: weights, and the addresses of copies.
// ptxas puts no operand or sum of a wgmma in a thread's first 24 registers, or its last two.
constexpr int kRegistersBesideWgmma = 26;
// Beside a stream's producer, each of two consumers has 240. Each of three has 160, and spills
// unless the estimate leaves some over.
constexpr int kMostRegisters = 240;
constexpr int kMostRegistersOfThree = 146;
// Operands wider than the first, together, keep only the second in registers.
constexpr int kMostUnparkedWidth = 512;
constexpr int kKeptWidth = 256;
constexpr int kFewestSlots = 3;
constexpr int kBarrierBytes = 256;
// Loads in flight wait in L1, which is what shared memory leaves of the two. So a ring has no more
// slots than it needs, and resident weights leave this much shared memory unused if they can.
constexpr int kMostRingBytes = 128 << 10;
constexpr int kBytesLeftToCache = 32 << 10;
constexpr int kBytesLeftToColdRows = 64 << 10;
// Of each block. All blocks prefetch at once, so L2 would lose more than this before it is read.
constexpr int kMostPrefetchedBytes = 128 << 10;
constexpr int kMostSharedChannels = 8192;

int most_consumers(int registers) {
  constexpr int kPerLane = 512;  // Of one scheduler, which runs a warp of each warpgroup.
  return std::clamp(kPerLane / static_cast<int>(round_up(registers, 8)), 2, 4);
}

// Whether a branch needs a whole row as floats, for its statistics or for its peak. The peak of a
// scaled input follows from its exponents.
bool sweeps_rows(const ProjectionBody::Branch& branch) {
  const Value* computed = computed_value(branch.operand);
  return branch.normalize != nullptr ||
         (computed != branch.operand && computed->defined_by<Unscale>() == nullptr);
}

// A branch that does not hold its row has a slab of all that it reads in hand.
int slab_registers(const Traffic& branch) {
  constexpr int kPlaneSlabRegisters = 8;
  return branch.input_registers(kSlabChannels) +
         kPlaneSlabRegisters * static_cast<int>(branch.plane_inputs.size()) +
         kScaledInputRegisters * static_cast<int>(branch.scaled_inputs.size()) +
         kChannelRegisters * static_cast<int>(branch.channel_weights.size());
}

// Those of a chain's sums, and of a chunk of its hidden values.
int chain_registers(const ProjectionDataflow& flow, std::size_t section, int chunk) {
  if (!flow.parts.chain) return 0;
  return flow.sections.back().width / 2 + (section == 0 ? chunk / 4 : 0);
}

// Chooses how branches and sections use registers, and returns the most that a thread then needs.
int plan_registers(const ProjectionDataflow& flow, ProjectionConfig& config) {
  int total_width = 0;
  for (const Traffic& branch : flow.branches) total_width += branch.width;
  const int keepable =
      total_width <= kMostUnparkedWidth || !config.is_hopper ? total_width : kKeptWidth;
  int operands = 0;
  int peak = 0;
  for (std::size_t b = 0; b < flow.branches.size(); ++b) {
    const Traffic& branch = flow.branches[b];
    const int floats = sweeps_rows(flow.parts.branches[b]) ? branch.width / 2 : branch.width / 4;
    const int inputs =
        branch.input_registers(branch.width) +
        kScaledInputRegisters * static_cast<int>(branch.scaled_inputs.size()) +
        kChannelRegisters * std::max(static_cast<int>(branch.channel_weights.size()) - 2, 0);
    // A lone input turns into the row in place.
    const int held = operands + (branch.row_major_inputs.size() + branch.plane_inputs.size() > 1
                                     ? floats + inputs
                                     : std::max(floats, inputs));
    // A row that nearly fills the registers leaves the compiler no room to round it in place, so
    // part of it must be parked.
    const bool is_roomy = held + 2 * kOverheadRegisters <= kMostRegisters;
    const bool is_tight =
        config.is_hopper && !is_roomy && held + kOverheadRegisters <= kMostRegisters;
    config.holds_row.push_back(is_roomy || is_tight);
    const int wanted = is_tight ? std::max(branch.width - kLineElements, 0) : branch.width;
    config.kept.push_back(std::min(wanted, keepable - 4 * operands));
    config.parked_channels +=
        static_cast<int>(round_up(branch.width - config.kept.back(), kLineElements));
    operands += config.kept.back() / 4;
    peak = std::max(peak, config.holds_row.back() ? held : operands + slab_registers(branch));
  }
  for (std::size_t s = 0; s < flow.sections.size(); ++s) {
    const auto needed = [&](int chunk) {
      const auto matmuls = static_cast<int>(flow.parts.sections[s].matmuls.size());
      const int beside = flow.sections[s].input_registers(chunk) +
                         (config.is_hopper ? 0 : kFragmentRegisters) -
                         (flow.sections[s].plane_outputs.empty() ? kStagingRegisters : 0);
      return operands + chain_registers(flow, s, chunk) + matmuls * chunk / 2 +
             std::max(beside, kRegistersBesideWgmma - kOverheadRegisters);
    };
    // Without matmuls of its own, a section loads all of its inputs at once.
    const int widest = flow.parts.sections[s].matmuls.empty() ? flow.sections[s].width : 64;
    const bool is_wide = flow.sections[s].width % widest == 0 &&
                         needed(widest) + kOverheadRegisters <= kMostRegisters;
    config.chunk.push_back(is_wide ? widest : kSlabChannels);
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
  for (const Traffic* part : flow.traffic()) config.shared_channels += part->channel_floats();
  if (config.shared_channels > kMostSharedChannels) config.shared_channels = 0;
}

void lay_out(ProjectionConfig& config, int weight_area) {
  config.planes_offset = weight_area;
  config.parking_offset =
      config.planes_offset + config.consumers * config.plane_channels * kLineBytes;
  config.waiting_offset =
      config.parking_offset + config.consumers * config.parked_channels * kLineBytes;
  config.staging_offset = config.waiting_offset + config.consumers * config.waiting_bytes;
  config.channels_offset =
      config.staging_offset + config.consumers * config.staging_buffers * config.staging_bytes;
  config.barriers_offset = config.channels_offset + config.shared_channels * 4;
  config.shared_bytes = config.barriers_offset + kBarrierBytes;
}

int tile_bytes(const Value* input) {
  return kTileRows * width_of(input) * size_of(input->element());
}

int chunks_of_tile(const ProjectionDataflow& flow, const ProjectionConfig& config) {
  int chunks = 0;
  for (std::size_t s = 0; s < flow.sections.size(); ++s) {
    chunks += flow.sections[s].width / config.chunk[s];
  }
  return chunks;
}

// Where that brings shared memory within `budget`. It costs a barrier for each chunk.
void use_lone_staging_buffer(int budget, ProjectionConfig& config) {
  const int saving = (config.staging_buffers - 1) * config.consumers * config.staging_bytes;
  if (config.shared_bytes <= budget || config.shared_bytes - saving > budget) return;
  config.staging_buffers = 1;
  lay_out(config, config.weight_bytes);
}

// A fourth consumer gains less than the cache that its buffers would take.
void leave_room_for_cache(int budget, ProjectionConfig& config) {
  use_lone_staging_buffer(budget, config);
  if (config.shared_bytes <= budget || config.consumers < 4 || config.staging_buffers == 0) return;
  ProjectionConfig fewer = config;
  --fewer.consumers;
  lay_out(fewer, fewer.weight_bytes);
  use_lone_staging_buffer(budget, fewer);
  if (fewer.shared_bytes <= budget) config = std::move(fewer);
}

// Two consumers cannot hide the activation of a chain behind each other's matmuls. Three fit if the
// chunks are single slabs of 16-bit values, and an operand keeps only this many channels.
bool try_pairing(const ProjectionDataflow& flow, ProjectionConfig& config) {
  constexpr int kKeptWhenPaired = 96;
  if (!flow.parts.chain || flow.branches.size() != 1) return false;
  const int width = flow.branches[0].width;
  if (flow.parts.sections[0].matmuls.size() != 2 || !flow.parts.sections[1].matmuls.empty() ||
      flow.parts.chain->hidden->defined_by<ScaleToHalf>() != nullptr || width > 128 ||
      flow.sections[1].width % 64 != 0 || !flow.sections[0].row_major_inputs.empty() ||
      flow.parts.has_planes || flow.branches[0].input_registers(width) > 64 ||
      flow.sections[1].input_registers(config.chunk[1]) > 64) {
    return false;
  }
  config.is_paired = true;
  config.chunk[0] = kSlabChannels;
  config.kept[0] = std::min(width, kKeptWhenPaired);
  config.parked_channels = static_cast<int>(round_up(width - config.kept[0], kLineElements));
  return true;
}

int slots_of_turn(const ProjectionDataflow& flow, const ProjectionConfig& config) {
  int slots = 0;
  for (std::size_t s = 0; s < flow.sections.size(); ++s) {
    const int last_of_chain = flow.parts.chain && s > 0 ? 1 : 0;
    slots =
        std::max(slots, last_of_chain + chunk_weight_bytes(flow, config, s) / config.slot_bytes);
  }
  return slots;
}

// Those that fit in `budget` beside all the rest.
int free_slots(ProjectionConfig config, int budget) {
  lay_out(config, 0);
  return std::min(budget - config.shared_bytes, kMostRingBytes) / config.slot_bytes;
}

void plan_stream(const ProjectionDataflow& flow, const Target& target, int registers,
                 ProjectionConfig& config) {
  config.streams = true;
  if (config.is_hopper) {
    config.consumers = try_pairing(flow, config) || registers <= kMostRegistersOfThree ? 3 : 2;
  } else {
    config.consumers = std::min(most_consumers(registers), 3);
    config.staging_buffers = std::min(config.staging_buffers, 1);
  }
  config.weight_bytes = total_weight_bytes(flow, config);
  config.slot_bytes = config.is_paired ? chunk_weight_bytes(flow, config, 0) : kSlotBytes;
  while (free_slots(config, target.shared_memory_bytes) < kFewestSlots) --config.consumers;
  config.slots = free_slots(config, target.shared_memory_bytes);
  lay_out(config, config.slots * config.slot_bytes);
  // A turn holds its slots until the other consumers have had theirs, so the ring must hold it all.
  config.takes_turns =
      config.is_hopper && config.consumers > 1 && slots_of_turn(flow, config) <= config.slots;
}

// Rows that are too wide to prefetch come from memory, so more of their loads must be in flight.
void leave_room_for_cold_rows(const ProjectionDataflow& flow, const Target& target,
                              ProjectionConfig& config) {
  ProjectionConfig lean = config;
  lean.staging_buffers = std::min(lean.staging_buffers, 1);
  lean.slots = free_slots(lean, target.shared_memory_bytes - kBytesLeftToColdRows);
  if (lean.slots < std::max(slots_of_turn(flow, lean), kFewestSlots)) return;
  lay_out(lean, lean.slots * lean.slot_bytes);
  config = std::move(lean);
}

void plan_prefetch(const ProjectionDataflow& flow, const Target& target, ProjectionConfig& config) {
  if (config.takes_tickets()) return;
  int bytes = 0;
  for (const Value* input : flow.streamed_inputs) bytes += config.consumers * tile_bytes(input);
  if (flow.parts.chain) {
    config.prefetch_parts = 1;  // Its tiles are narrow, and its turns have no time to spare.
  } else if (config.is_hopper && bytes > kMostPrefetchedBytes) {
    leave_room_for_cold_rows(flow, target, config);
  } else {
    config.prefetch_parts = chunks_of_tile(flow, config);
  }
}

// A chain has too few consumers to hide its loads behind each other's work.
void try_copying_ahead(const ProjectionDataflow& flow, const Target& target,
                       ProjectionConfig& config) {
  if (!config.is_hopper || !flow.parts.chain || flow.branches.size() != 1) return;
  ProjectionConfig ahead = config;
  const std::vector<const Traffic*> parts = flow.traffic();
  for (const Value* input : flow.streamed_inputs) {
    const Traffic* reader = *std::ranges::find_if(parts, [&](const Traffic* part) {
      return std::ranges::count(part->row_major_inputs, input) > 0;
    });
    ahead.waiting.push_back({input, reader, ahead.waiting_bytes});
    ahead.waiting_bytes += tile_bytes(input);
  }
  lay_out(ahead, ahead.slots * ahead.slot_bytes);
  if (ahead.shared_bytes <= target.shared_memory_bytes) config = std::move(ahead);
}

std::vector<ColumnCut> possible_cuts(const ProjectionDataflow& flow,
                                     const ProjectionConfig& config) {
  const auto is_scaled = [](Value* output) {
    return computed_value(output) != row_major_value(output);
  };
  std::vector<ColumnCut> cuts = {{0, 0}};
  ColumnCut at = cuts.front();
  for (std::size_t s = 0; s < flow.sections.size() && !flow.parts.chain; ++s) {
    const Traffic& section = flow.sections[s];
    // The exponents of four slabs are stored together.
    const int step = std::ranges::any_of(section.row_major_outputs, is_scaled) ||
                             std::ranges::any_of(section.plane_outputs, is_scaled)
                         ? 4 * kSlabChannels
                         : config.chunk[s];
    for (int column = config.chunk[s]; column <= section.width; column += config.chunk[s]) {
      at = {at.column + config.chunk[s], at.byte + chunk_weight_bytes(flow, config, s)};
      if (column % step == 0 || column == section.width) cuts.push_back(at);
    }
  }
  if (flow.parts.chain) cuts.push_back({0, config.weight_bytes});
  return cuts;
}

}  // namespace

std::vector<ColumnCut> divide_columns(const ProjectionConfig& config, std::int64_t parts) {
  std::vector<ColumnCut> chosen = {config.cuts.front()};
  for (std::int64_t part = 1; part <= parts; ++part) {
    const ColumnCut nearest = std::ranges::min(config.cuts, {}, [&](const ColumnCut& cut) {
      return std::abs(cut.byte - config.weight_bytes * part / parts);
    });
    if (nearest.byte > chosen.back().byte) chosen.push_back(nearest);
  }
  return chosen;
}

int packed_chunk_bytes(int depth, int columns, bool streams) {
  const std::int64_t bytes = ceil_div(depth, kLineElements) * columns * kLineBytes;
  return static_cast<int>(streams ? round_up(bytes, kSlotBytes) : bytes);
}

int chunk_weight_bytes(const ProjectionDataflow& flow, const ProjectionConfig& config,
                       std::size_t section) {
  if (config.is_paired && section == 0) {
    return packed_chunk_bytes(flow.branches[0].width, 64, false) +
           packed_chunk_bytes(64, 64, false);
  }
  int bytes = 0;
  for (const ProjectionBody::Matmul& matmul : flow.parts.sections[section].matmuls) {
    bytes += packed_chunk_bytes(flow.branches[matmul.branch].width, config.chunk[section],
                                config.streams);
  }
  if (flow.parts.chain && section == 0) {
    bytes += packed_chunk_bytes(config.chunk[0], flow.sections.back().width, config.streams);
  }
  return bytes;
}

ProjectionConfig choose_projection_config(const ProjectionDataflow& flow, const Target& target) {
  ProjectionConfig config = {.is_hopper = target.has_warpgroup_mma};
  // From sm_100 on, ptxas starts loads earlier, and spills what the estimate leaves no room for.
  const int needed = plan_registers(flow, config) + (target.compute_capability >= 100 ? 24 : 0);
  size_buffers(flow, config);
  config.consumers = most_consumers(needed);
  config.weight_bytes = total_weight_bytes(flow, config);
  lay_out(config, config.weight_bytes);
  // A staging buffer fewer costs less than a consumer fewer, and that less than a stream.
  use_lone_staging_buffer(target.shared_memory_bytes, config);
  while (config.shared_bytes > target.shared_memory_bytes && config.consumers > 2) {
    --config.consumers;
    lay_out(config, config.weight_bytes);
    use_lone_staging_buffer(target.shared_memory_bytes, config);
  }
  if (config.shared_bytes > target.shared_memory_bytes) {
    plan_stream(flow, target, needed, config);
  } else {
    config.slot_bytes = config.weight_bytes;
    if (config.is_hopper)
      leave_room_for_cache(target.shared_memory_bytes - kBytesLeftToCache, config);
  }
  try_copying_ahead(flow, target, config);
  plan_prefetch(flow, target, config);
  config.cuts = possible_cuts(flow, config);
  return config;
}

}  // namespace fuseline::cuda
