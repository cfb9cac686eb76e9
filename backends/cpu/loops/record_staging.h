// Streams that are the fields of an array of records would each be gathered an element at a time.
// Instead, one vector transposition makes a tile of records into a dense run for each field.
#pragma once

#include <vector>

#include "backends/cpu/loops/loop_schedule.h"
#include "backends/cpu/lowering.h"

namespace fuseline::cpu {

class RecordStaging {
 public:
  RecordStaging() = default;
  // Finds the records among the nest's streams, and adds room for them to a thread's scratch.
  RecordStaging(const LoopNest& nest, const Tiling& tiling, ScratchLayout& scratch);

  // Reads the records of a tile, and points the view of every field at its run.
  void unpack(View* views, std::byte* scratch, std::int64_t count) const;
  // Writes the records that the program has filled since.
  void pack(std::byte* scratch, std::int64_t count) const;

 private:
  struct Field {
    int stream;
    std::int64_t index;
  };
  struct Record {
    std::vector<Field> fields;  // Ascending, from index 0.
    bool is_written;
    int element_bytes;
    std::int64_t view_at;  // Where the tile's records are, as a View.
    std::int64_t runs_at;
    std::int64_t pitch;  // From one run to the next, in elements.

    [[nodiscard]] std::int64_t width() const { return fields.back().index + 1; }
  };

  std::vector<Record> records_;
};

}  // namespace fuseline::cpu
