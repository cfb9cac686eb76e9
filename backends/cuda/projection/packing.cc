#include "backends/cuda/projection/packing.h"

#include <algorithm>

namespace fuseline::cuda {
namespace {

// The channel that wgmma sees at `position` along k or along the columns.
int channel_at(int position, int run) {
  const int in_slab = position % kSlabChannels;
  return position - in_slab + slab_channel(run, in_slab % 8 / 2, in_slab / 8 * 2 + in_slab % 2);
}

// An axis of a matrix, which lies in pieces of `piece` positions, `pitch` elements after each
// other.
struct PackedAxis {
  const Traffic& traffic;
  int piece;
  int pitch;

  [[nodiscard]] Offsets offsets(int first, int step) const {
    Offsets offsets(traffic.width);
    for (int i = 0; i < traffic.width; ++i) {
      offsets[channel_at(i, traffic.run())] = first + i / piece * pitch + i % piece * step;
    }
    return offsets;
  }
};

PackJob matrix_job(const Value* weight, int first, const PackedAxis& k, const PackedAxis& columns) {
  return {{.weight = weight,
           .type = weight->element(),
           .length = k.traffic.width,
           .by_columns = true,
           .lines = columns.offsets(first, kLineElements),
           .elements = k.offsets(0, 1),
           .is_swizzled = true}};
}

}  // namespace

Location pack_matrices(const Node& fusion, const ProjectionDataflow& flow,
                       const ProjectionConfig& config, WeightPacker& packer) {
  std::vector<PackJob> jobs;
  int section_start = 0;
  for (std::size_t s = 0; s < flow.sections.size(); ++s) {
    const int chunk = config.chunk[s];
    const int pitch = chunk_weight_bytes(flow, config, s) / 2;
    const PackedAxis chunks = {flow.sections[s], chunk, pitch};
    const int lines = config.is_paired ? 2 * chunk : chunk;  // Of a panel.
    int first = section_start;
    for (const ProjectionBody::Matmul& matmul : flow.parts.sections[s].matmuls) {
      const Traffic& branch = flow.branches[matmul.branch];
      jobs.push_back(
          matrix_job(matmul.weight, first, {branch, kLineElements, lines * kLineElements}, chunks));
      first += config.is_paired ? chunk * kLineElements
                                : packed_chunk_bytes(branch.width, chunk, config.streams) / 2;
    }
    if (flow.parts.chain && s == 0) {
      const Traffic& sums = flow.sections.back();
      const PackedAxis columns = {sums, config.is_paired ? 64 : sums.width, kSlabChannels};
      if (config.is_paired) first = pitch - 64 * kLineElements;
      jobs.push_back(matrix_job(flow.parts.chain->weight, first, chunks, columns));
    }
    section_start += flow.sections[s].width / chunk * pitch;
  }
  return packer.pack(fusion, config.weight_bytes, jobs);
}

Location pack_channel_weights(const Node& fusion, const ProjectionDataflow& flow,
                              WeightPacker& packer) {
  std::vector<PackJob> jobs;
  std::int64_t bytes = 0;
  const auto floats = [](const Value* weight, const Offsets& places, std::int64_t start) {
    return Arrangement{.weight = weight,
                       .type = ElementType::kFloat32,
                       .length = 1,
                       .lines = places,
                       .start = start};
  };
  for (const Traffic* part : flow.traffic()) {
    // As the Channels and the Biases of kernels/projection/slab.cuh read them.
    Offsets places(part->width);
    Offsets bias_places(part->width);
    for (int i = 0; i < part->width; ++i) {
      const int first = i - i % kSlabChannels;
      const int quad_lane = i % kSlabChannels / 8;
      const int channel = first + slab_channel(part->run(), quad_lane, i % 8);
      places[channel] = i;
      bias_places[channel] = 2 * first + i % 8 / 2 * 16 + quad_lane * 4 + i % 2;
    }
    for (const Value* weight : part->channel_weights) {
      jobs.push_back({floats(weight, places, bytes)});
      bytes += std::int64_t{4} * part->width;
    }
    for (const Value* bias : part->biases) {
      if (bias == nullptr) continue;
      jobs.push_back({floats(bias, bias_places, bytes), floats(bias, bias_places, bytes + 8)});
      bytes += std::int64_t{8} * part->width;
    }
  }
  return packer.pack(fusion, std::max<std::int64_t>(bytes, 1), jobs);  // An address in any case.
}

}  // namespace fuseline::cuda
