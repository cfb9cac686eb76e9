#include "backends/cuda/projection/packing.h"

#include <algorithm>

namespace fuseline::cuda {
namespace {

// The channel that wgmma sees at `position` along k or along the columns.
int channel_at(int position, int run) {
  const int in_slab = position % kSlabChannels;
  return position - in_slab + slab_channel(run, in_slab % 8 / 2, in_slab / 8 * 2 + in_slab % 2);
}

// A matrix whose first chunk starts at element `first`, and the others `pitch` after each other.
Arrangement matrix_arrangement(const Value* weight, const Traffic& branch, const Traffic& section,
                               int chunk, int first, int pitch) {
  Arrangement arrangement = {.weight = weight,
                             .type = weight->element(),
                             .length = branch.width,
                             .by_columns = true,
                             .lines = Offsets(section.width),
                             .elements = Offsets(branch.width),
                             .is_swizzled = true};
  for (int column = 0; column < section.width; ++column) {
    arrangement.lines[channel_at(column, section.run())] =
        first + column / chunk * pitch + column % chunk * kLineElements;
  }
  for (int k = 0; k < branch.width; ++k) {
    arrangement.elements[channel_at(k, branch.run())] =
        k / kLineElements * chunk * kLineElements + k % kLineElements;
  }
  return arrangement;
}

}  // namespace

Location pack_matrices(const Node& fusion, const ProjectionDataflow& flow,
                       const ProjectionConfig& config, WeightPacker& packer) {
  std::vector<PackJob> jobs;
  int section_start = 0;
  for (std::size_t s = 0; s < flow.sections.size(); ++s) {
    const int pitch = chunk_weight_bytes(flow, config, s) / 2;
    int first = section_start;
    for (const ProjectionBody::Matmul& matmul : flow.parts.sections[s].matmuls) {
      const Traffic& branch = flow.branches[matmul.branch];
      jobs.push_back({matrix_arrangement(matmul.weight, branch, flow.sections[s], config.chunk[s],
                                         first, pitch)});
      first += packed_chunk_bytes(branch.width, config.chunk[s], config.streams) / 2;
    }
    section_start += flow.sections[s].width / config.chunk[s] * pitch;
  }
  return packer.pack(fusion, config.weight_bytes, jobs);
}

Location pack_channel_weights(const Node& fusion, const ProjectionDataflow& flow,
                              WeightPacker& packer) {
  std::vector<PackJob> jobs;
  std::int64_t bytes = 0;
  for (const auto* part : {&flow.branches, &flow.sections}) {
    for (const Traffic& traffic : *part) {
      Offsets places(traffic.width);
      for (int i = 0; i < traffic.width; ++i) {
        const int in_slab = i % kSlabChannels;
        places[i - in_slab + slab_channel(traffic.run(), in_slab / 8, in_slab % 8)] = i;
      }
      for (const Value* weight : traffic.channel_weights) {
        jobs.push_back({{.weight = weight,
                         .type = ElementType::kFloat32,
                         .length = 1,
                         .lines = places,
                         .start = bytes}});
        bytes += std::int64_t{4} * traffic.width;
      }
    }
  }
  return packer.pack(fusion, std::max<std::int64_t>(bytes, 1), jobs);  // An address in any case.
}

}  // namespace fuseline::cuda
