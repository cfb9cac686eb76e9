// The generated text of one tile of a projection kernel, while its parts are written.
#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "absl/strings/substitute.h"
#include "backends/cuda/projection/config.h"
#include "fuseline/options.h"

namespace fuseline::cuda {

// Value N is vN: a pair for a lane's two rows if it is per row, and otherwise a source of slabs or,
// within a slab, one element. Parameter N is pN.
class TileText {
 public:
  TileText(const ProjectionDataflow& flow, const ProjectionConfig& config, Precision precision);

  template <class... Arguments>
  void line(int depth, const char* format, const Arguments&... arguments) {
    absl::StrAppend(&text_, std::string(4 + 2 * depth, ' '), absl::Substitute(format, arguments...),
                    "\n");
  }

  [[nodiscard]] std::string name(const Value* value) const;
  std::string parameter(const Value* value);
  [[nodiscard]] int first_line_of(const Value* planes) const;
  // Where the part's channel weights start. Its biases follow them.
  [[nodiscard]] int first_channel_float(const Traffic& traffic) const;
  // A source of slabs in global memory, from `column` on.
  std::string row_major(Value* value, const Traffic& traffic, const std::string& column);

  // Each per-row value is written once, when it is first asked for.
  void write_per_row(Value* value);
  void write_per_row_values(Value* root);
  // Writes a function called `function` from the number of a slab to that slab of `root`.
  void write_slabs(int depth, const std::string& function, Value* root);
  // With `held_slabs`, loads start here; without, each slab is read when it is used.
  void write_sources(const Traffic& traffic, const std::string& column, int held_slabs);
  // Starts to copy the part's waiting inputs for a tile, as one group of copies.
  void write_copies_ahead(int depth, const Traffic& traffic, const char* tile);

  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] const std::vector<const Value*>& parameters() const { return parameters_; }

  const ProjectionDataflow& flow;
  const ProjectionConfig& config;

 private:
  std::string function_of(const Value* root, const char* row);
  // A source of slabs in shared memory, or empty if the part does not read `input` there.
  [[nodiscard]] std::string waiting_rows(const Value* input, const Traffic& traffic,
                                         const std::string& column) const;

  Precision precision_;
  std::unordered_map<const Value*, std::size_t> numbers_;
  std::unordered_set<const Value*> written_;  // Per-row values.
  std::vector<const Value*> parameters_;
  std::string text_;
};

// Storing or packing `value` rounds it, so a Cast that only does that is left out.
Value* before_rounding(Value* value);

// Branch N ends in operandN, which the sections multiply.
void write_branch(TileText& tile, std::size_t index);
void write_section(TileText& tile, std::size_t index);

}  // namespace fuseline::cuda
