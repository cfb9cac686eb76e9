#include "backends/cpu/onednn.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "graph/dim.h"

namespace fuseline::cpu {

LibraryScope::LibraryScope() : outer_threads_(omp_get_max_threads()) { omp_set_num_threads(1); }

LibraryScope::~LibraryScope() { omp_set_num_threads(outer_threads_); }

void require_matmul_success(dnnl_status_t status) {
  if (status == dnnl_out_of_memory) exhausted("out of host memory in a matrix product");
  if (status != dnnl_success) internal_error("oneDNN failed on a matmul, with status ", status);
}

PieceGrid choose_grid(std::int64_t batch, double work, MatmulSide rows, MatmulSide columns,
                      int threads) {
  constexpr double kMostPieceWork = 4e9;
  constexpr double kCallWork = 1e5;
  constexpr double kPackingWork = 16;  // For each element.
  const auto most = static_cast<double>(rows.most_parts) * static_cast<double>(columns.most_parts);
  const auto fewest =
      static_cast<std::int64_t>(std::clamp(std::ceil(work / kMostPieceWork), 1.0, most));

  PieceGrid best = {rows.most_parts, columns.most_parts};
  double best_time = std::numeric_limits<double>::infinity();
  const auto consider = [&](PieceGrid grid) {
    const auto share = [](const MatmulSide& side, std::int64_t parts) {
      return static_cast<double>(ceil_div(side.most_parts, parts)) / side.most_parts;
    };
    const double height = share(rows, grid.rows);
    const double width = share(columns, grid.columns);
    const double piece = kCallWork + work * height * width +
                         kPackingWork * (rows.elements * height + columns.elements * width);
    const double time = piece * ceil_div(batch * grid.rows * grid.columns, threads);
    if (time >= best_time) return;
    best_time = time;
    best = grid;
  };
  const std::int64_t enough = fewest + threads - 1;
  for (std::int64_t down = 1; down <= std::min(rows.most_parts, enough); ++down) {
    const std::int64_t widest = std::min(columns.most_parts, ceil_div(enough, down));
    for (std::int64_t across = ceil_div(fewest, down); across <= widest; ++across) {
      consider({down, across});
    }
  }
  return best;
}

}  // namespace fuseline::cpu
