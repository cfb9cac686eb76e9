// How work is given to oneDNN: in pieces, each on one thread. Its own threads would be the caller's
// OpenMP pool (see team.h), and nothing can interrupt it during a call.
#pragma once

#include <dnnl_types.h>

#include <cstdint>

#include "graph/fork.h"

namespace fuseline::cpu {

// The most terms that oneDNN is given to add up. It adds some in one float32 chain, whose error
// grows with their number, and may reach half of the tolerance at this one.
constexpr std::int64_t kLongestLibrarySum = 4096;

// Surrounds every use of oneDNN. It keeps the library on this thread, and its locks out of a fork.
class LibraryScope {
 public:
  LibraryScope();
  LibraryScope(const LibraryScope&) = delete;
  LibraryScope& operator=(const LibraryScope&) = delete;
  ~LibraryScope();

 private:
  ForkGuard guard_;
  int outer_threads_;
};

// Throws unless it is success.
void require_matmul_success(dnnl_status_t status);

// One way in which a matmul can be cut: along its rows or along its columns.
struct MatmulSide {
  std::int64_t most_parts;
  double elements;  // Of the operand that is cut with it. Each piece packs its part of them.
};

struct PieceGrid {
  std::int64_t rows;
  std::int64_t columns;
};

// How to cut each of `batch` matmuls of `work` multiply-adds, so that `threads` end soonest and no
// piece takes much more than a tenth of a second.
PieceGrid choose_grid(std::int64_t batch, double work, MatmulSide rows, MatmulSide columns,
                      int threads);

}  // namespace fuseline::cpu
