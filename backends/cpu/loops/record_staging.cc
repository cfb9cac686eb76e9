#include "backends/cpu/loops/record_staging.h"

#include <map>
#include <tuple>

namespace fuseline::cpu {

RecordStaging::RecordStaging(const LoopNest& nest, const Tiling& tiling, ScratchLayout& scratch) {
  constexpr std::int64_t kFewestFields = 4;
  if (tiling.largest().rows > 1) return;

  std::map<std::tuple<bool, int, Extents>, std::multimap<std::int64_t, int>> by_offset;
  for (int i = 0; i < std::ssize(nest.streams); ++i) {
    const Stream& stream = nest.streams[i];
    by_offset[{i >= nest.loads, stream.buffer, stream.access.strides}].emplace(stream.access.offset,
                                                                               i);
  }
  for (const auto& [key, streams] : by_offset) {
    const auto [first_offset, first] = *streams.begin();
    Record record = {.is_written = std::get<0>(key),
                     .element_bytes = nest.streams[first].element_bytes};
    for (const auto& [offset, stream] : streams) {
      record.fields.push_back({stream, offset - first_offset});
    }
    // Reading may skip some fields, but writing must cover them all.
    const std::int64_t widest = std::ssize(streams) * (record.is_written ? 1 : 4);
    if (std::ssize(streams) < kFewestFields ||
        record.width() > std::min(widest, tiling.column_stride(first))) {
      continue;
    }
    // The extra line keeps the runs from falling into the same sets of the cache.
    record.pitch =
        round_up(tiling.largest().columns, kShortestRun) + kCacheLineBytes / record.element_bytes;
    record.view_at = scratch.add_array<View>(1);
    record.runs_at = scratch.add(record.width() * record.pitch * record.element_bytes);
    records_.push_back(std::move(record));
  }
}

void RecordStaging::unpack(View* views, std::byte* scratch, std::int64_t count) const {
  for (const Record& record : records_) {
    const View& first = views[record.fields[0].stream];
    View& records = *reinterpret_cast<View*>(scratch + record.view_at);
    records = {first.data, 1, first.column_stride};
    std::byte* runs = scratch + record.runs_at;
    if (!record.is_written) {
      copy_view(record.element_bytes, records, {runs, record.pitch}, record.width(), count);
    }
    for (const auto [stream, index] : record.fields) {
      views[stream] = {runs + index * record.pitch * record.element_bytes, 0};
    }
  }
}

void RecordStaging::pack(std::byte* scratch, std::int64_t count) const {
  for (const Record& record : records_) {
    if (!record.is_written) continue;
    copy_view(record.element_bytes, {scratch + record.runs_at, record.pitch},
              *reinterpret_cast<View*>(scratch + record.view_at), record.width(), count);
  }
}

}  // namespace fuseline::cpu
