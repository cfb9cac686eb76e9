// Turns a graph of pointwise, movement and Reduce ops into loop nests, for one set of sizes.
//
// Movement costs nothing: it only changes the strides under which a nest reads. A value goes
// through memory, and so ends one nest and feeds another, only if it is a reduction or a Concat, if
// a consumer would compute it many times over, or if no strides describe how a consumer reads it.
#pragma once

#include <optional>
#include <vector>

#include "backends/cpu/kernels/reducer.h"
#include "backends/cpu/loops/tile_program.h"
#include "backends/cpu/loops/tiling.h"

namespace fuseline::cpu {

bool fits_loop(const Node& node);

struct LoopNest {
  struct Reduction {
    Reducer reducer;
    ElementType result_type;
  };

  Extents extents;
  // The program's views: those that it reads, then those that it writes.
  std::vector<Stream> streams;
  int loads = 0;
  TileProgram program;
  // None, or one for each view that is written. The program then keeps what is to be reduced, and
  // the stream is where the results go.
  std::vector<Reduction> reductions;
  bool is_copy = false;  // The program only moves view 0 to view 1.
};

struct LoopSchedule {
  // A tensor that is known by now, or a temporary of this size.
  struct Buffer {
    std::optional<Tensor> known;
    std::int64_t bytes = 0;
    bool is_computed = false;  // It is known, but no constant of the graph.
  };

  std::vector<LoopNest> nests;
  // Streams number the graph's inputs, then its outputs, then these.
  std::vector<Buffer> buffers;
};

// Nothing if a Reduce has no elements to take in.
std::optional<LoopSchedule> schedule_loops(const Graph& graph, const Sizes& sizes);

}  // namespace fuseline::cpu
