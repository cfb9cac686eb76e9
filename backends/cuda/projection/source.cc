#include "backends/cuda/projection/source.h"

#include <algorithm>

#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/projection/tile_text.h"
#include "ops/fused/planes.h"
#include "ops/fused/scaled.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

std::string config_source(const ProjectionConfig& config) {
  const std::vector<std::pair<const char*, int>> constants = {
      {"kConsumers", config.consumers},
      {"kStreams", config.streams},
      {"kTakesTickets", config.takes_tickets()},
      {"kHasLiveWeights", config.has_live_weights},
      {"kSlots", config.slots},
      {"kSlotBytes", config.slot_bytes},
      {"kTakesTurns", config.takes_turns},
      {"kIsPaired", config.is_paired},
      {"kPlaneChannels", config.plane_channels},
      {"kParkedChannels", config.parked_channels},
      {"kWaitingBytes", config.waiting_bytes},
      {"kStagingBuffers", config.staging_buffers},
      {"kStagingBytes", config.staging_bytes},
      {"kSharedChannels", config.shared_channels},
      {"kPlanesOffset", config.planes_offset},
      {"kParkingOffset", config.parking_offset},
      {"kWaitingOffset", config.waiting_offset},
      {"kStagingOffset", config.staging_offset},
      {"kChannelsOffset", config.channels_offset},
      {"kBarriersOffset", config.barriers_offset}};
  std::string text = "struct Config {\n";
  for (const auto& [name, value] : constants) {
    absl::StrAppend(&text, "  static constexpr int ", name, " = ", value, ";\n");
  }
  return text + "};\n";
}

std::string parameter_type(const Value* value) {
  if (scalar_of(value)) return "float";
  if (value->defined_by<SizeValue>() != nullptr) return "int64_t";
  if (value->defined_by<ToPlanes>() != nullptr || value->defined_by<FromPlanes>() != nullptr) {
    const Value* planes = value->defined_by<ToPlanes>() != nullptr ? value : value->source();
    return absl::StrCat("const __grid_constant__ Planes<", planes->shape()[0].constant(), ">");
  }
  return absl::StrCat(storage_type_name(value->element()), "*");
}

std::string fetch_source(TileText& tile) {
  std::string text;
  for (Value* planes : tile.flow.plane_inputs) {
    text += absl::Substitute("    consumer.fetch_planes($0, tile, $1, $2);\n",
                             tile.parameter(planes), tile.first_line_of(planes), width_of(planes));
  }
  return text;
}

// The per-row inputs that the kernel reads by themselves.
Values row_values_of(const Graph& body) {
  Values values;
  for (Value* input : body.inputs()) {
    if (is_per_row(input) && !input->is_weight_input() &&
        std::ranges::none_of(input->users(), &Node::as<Unscale>)) {
      values.push_back(input);
    }
  }
  return values;
}

// Runs `write` between the wait for the part's waiting inputs and the start of the next tile's.
// Each part has one group of copies in flight, and they end in the order in which the parts run.
template <class Write>
void with_waiting_inputs(TileText& tile, const Traffic& part, Write write) {
  const auto waits = [&](const Traffic* other) { return tile.config.has_waiting_inputs(*other); };
  if (waits(&part)) {
    tile.line(0, "ptx::wait_for_copy_groups<$0>();",
              std::ranges::count_if(tile.flow.traffic(), waits) - 1);
  }
  write();
  tile.write_copies_ahead(0, part, "consumer.next_tile()");
}

void write_tile(TileText& tile) {
  const ProjectionDataflow& flow = tile.flow;
  if (!tile.config.waiting.empty()) {
    tile.line(0, "if (consumer.is_first_tile()) {");
    for (const Traffic* part : flow.traffic()) tile.write_copies_ahead(1, *part, "consumer.tile");
    tile.line(0, "}");
  }
  tile.line(0, "const Rows rows(space, consumer.tile);");
  // These are asked for first, so that they arrive during the prologues.
  const Values row_values = row_values_of(flow.body);
  for (Value* input : row_values) tile.write_per_row(input);
  tile.line(0, "consumer.take_ticket();");

  std::optional<std::size_t> last_on_planes;  // Among the sections.
  for (std::size_t index = 0; index < flow.sections.size(); ++index) {
    if (!flow.sections[index].plane_inputs.empty()) last_on_planes = index;
  }
  const bool refills_early = !flow.plane_inputs.empty() && !last_on_planes;
  // Branches on planes go first, so that the next tile's planes have the longest time to arrive.
  for (const bool on_planes : {true, false}) {
    for (std::size_t index = 0; index < flow.branches.size(); ++index) {
      if (flow.branches[index].plane_inputs.empty() == on_planes) continue;
      with_waiting_inputs(tile, flow.branches[index], [&] { write_branch(tile, index); });
    }
    if (on_planes && refills_early) tile.line(0, "consumer.refill_planes(fetch);");
  }
  tile.line(0, "consumer.end_prologues<$0>();", refills_early);

  for (std::size_t index = 0; index < flow.sections.size(); ++index) {
    with_waiting_inputs(tile, flow.sections[index], [&] { write_section(tile, index); });
    if (index == last_on_planes) tile.line(0, "consumer.refill_planes(fetch);");
  }
  if (tile.config.prefetch_parts == 0) return;
  for (Value* input : row_values) {
    tile.line(0, "Rows(space, consumer.next_tile()).prefetch_values<$0>($1);", flow.axes_of(input),
              tile.parameter(input));
  }
}

}  // namespace

ProjectionSource write_projection(const ProjectionDataflow& flow, const ProjectionConfig& config,
                                  Precision precision) {
  TileText tile(flow, config, precision);
  write_tile(tile);
  const std::string fetch = fetch_source(tile);
  std::string signature = absl::Substitute(
      "const char* weights, const float* channels, unsigned* tickets, int tiles,\n"
      "    const __grid_constant__ Cuts<$2> cuts, const __grid_constant__ RowSpace<$0, $1> space",
      flow.parts.rows.size(), flow.parts.has_planes, config.cuts.size());
  for (int index = 0; const Value* value : tile.parameters()) {
    absl::StrAppend(&signature, ",\n    ", parameter_type(value), " p", index++);
  }
  std::string source = absl::Substitute(R"(#include "backends/cuda/kernels/projection/$5/kernel.cuh"
#include "ops/scalar_functions.h"

namespace fuseline::cuda::projection {

$0
extern "C" __global__ __launch_bounds__($1, 1) void fused_projection(
    $2) {
  const auto fetch = [&](const Consumer<Config>& consumer, int tile) {
$3  };
  const Work work = {weights, channels, tickets, tiles, cuts.cuts[blockIdx.y],
                     cuts.cuts[blockIdx.y + 1]};
  run<Config>(work, fetch, [&](Consumer<Config>& consumer) {
$4  });
}

}
)",
                                        config_source(config), config.threads(), signature, fetch,
                                        tile.text(), config.is_hopper ? "hopper" : "ampere");
  return {{"fused_projection", std::move(source), /*reliefs=*/4}, tile.parameters()};
}

}  // namespace fuseline::cuda
