#include "backends/cuda/projection/packing.h"

#include <algorithm>

#include "graph/host_tensor.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

// The channel that wgmma sees at `position` along k or along the columns.
int channel_at(int position, int run) {
  const int in_slab = position % kSlabChannels;
  return position - in_slab + slab_channel(run, in_slab % 8 / 2, in_slab / 8 * 2 + in_slab % 2);
}

void pack_chunk(const Tensor& weight, const Traffic& branch, const Traffic& section,
                int first_column, int columns, std::uint16_t* panels) {
  const auto* from = static_cast<const std::uint16_t*>(weight.data());
  const int depth_run = branch.run();
  const int column_run = section.run();
  for (int k = 0; k < branch.width; ++k) {
    const std::uint16_t* row = from + std::int64_t{channel_at(k, depth_run)} * section.width;
    for (int column = 0; column < columns; ++column) {
      const int line = k / kLineElements * columns + column;
      const int swizzled = k % kLineElements ^ column % 8 * 8;
      panels[line * kLineElements + swizzled] = row[channel_at(first_column + column, column_run)];
    }
  }
}

}  // namespace

Tensor pack_weights(const ProjectionDataflow& flow, const ProjectionConfig& config) {
  Tensor packed = host_tensor(ElementType::kUInt16, {config.weight_bytes / 2});
  std::ranges::fill(packed.values<std::uint16_t>(), 0);
  auto* next = static_cast<std::uint16_t*>(packed.data());
  for (std::size_t s = 0; s < flow.sections.size(); ++s) {
    for (int column = 0; column < flow.sections[s].width; column += config.chunk[s]) {
      for (const ProjectionBody::Product& product : flow.parts.sections[s].products) {
        const Traffic& branch = flow.branches[product.branch];
        pack_chunk(*product.weight, branch, flow.sections[s], column, config.chunk[s], next);
        next += packed_chunk_bytes(branch.width, config.chunk[s], config.streams) / 2;
      }
    }
  }
  return packed;
}

Tensor pack_channel_constants(const ProjectionDataflow& flow) {
  std::vector<double> packed;
  for (const auto* part : {&flow.branches, &flow.sections}) {
    for (const Traffic& traffic : *part) {
      for (const Value* constant : traffic.channel_constants) {
        for (int i = 0; i < traffic.width; ++i) {
          const int in_slab = i % kSlabChannels;
          packed.push_back(
              real_at(*constant_of(constant),
                      i - in_slab + slab_channel(traffic.run(), in_slab / 8, in_slab % 8)));
        }
      }
    }
  }
  if (packed.empty()) packed.push_back(0);  // The kernel still takes an address.
  return tensor_of_reals(ElementType::kFloat32, {std::ssize(packed)}, packed);
}

}  // namespace fuseline::cuda
