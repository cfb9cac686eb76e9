// The elementwise parts of an attention fusion, as tile programs.
#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "backends/cpu/loops/tile_program.h"
#include "backends/cpu/loops/tiling.h"
#include "ops/strided_view.h"
#include "passes/attention/body.h"

namespace fuseline::cpu {

// Reads the queries from view 0, and writes them to view 1, scaled and in float32.
TileProgram scale_program(const AttentionBody& body);

// Reads float32 results from view 0 and any gate from view 2, and writes view 1.
TileProgram finish_program(const AttentionBody& body);

// `view` as it lies in a buffer that holds its base.
Stream stream_of(int buffer, const StridedView& view, const Sizes& sizes);

struct SideValue {
  Stream stream;  // With a stride for each axis of the scores.
  ElementType type;
};

// A program under construction that computes parts of the scores. It has a view for each stream.
class ScoreFormula {
 public:
  using Register = TileProgram::Builder::Register;
  // Where a value is to be read, or null if it is to be computed.
  using Finder = std::function<const SideValue*(Value*)>;

  explicit ScoreFormula(Finder find) : find_(std::move(find)) {}

  Register compute(Value* value);

  TileProgram::Builder program;
  std::vector<Stream> streams;

 private:
  Finder find_;
  std::unordered_map<const Value*, Register> registers_;
};

}  // namespace fuseline::cpu
