// Launches of kernels/codegen/short_rows.cuh.
#include <algorithm>

#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/nest_kernel.h"

namespace fuseline::cuda {
namespace {

// Blocks for each multiprocessor, below which another round would only make the call longer.
constexpr int kFewestBlocks = 4;

// A block is not worth its start unless a thread takes about half as many indices as it could.
std::int64_t most_rounds(const RowStaging& staging, std::int64_t length) {
  return std::max<std::int64_t>(staging.unroll / 2 / std::max<std::int64_t>(length, 1), 1);
}

}  // namespace

// Finding an index is much of the work on a short row, unless the compiler knows the row's length.
KernelFrame short_rows_frame(const RowStaging& staging, const Dim& length) {
  std::string shape = "length, team, rounds";
  if (length.is_constant()) {
    const std::int64_t fixed = length.constant();
    shape = absl::StrCat(fixed, ", ", threads_for(fixed, staging.unroll),
                         most_rounds(staging, fixed) > 1 ? ", rounds" : ", 1");
  }
  return {.entry = "reduction",
          .header = "backends/cuda/kernels/codegen/short_rows.cuh",
          .most_threads = RowStaging::kThreads,
          .unroll = staging.unroll,
          .parameters = "int64_t rows, int length, int team, int rounds",
          .call = absl::Substitute("reduce_short_rows(body, {rows, $0});", shape),
          .traits =
              absl::Substitute("  static constexpr bool kFixedRow = $0;\n", length.is_constant())};
}

KernelLaunch short_rows_launch(const NestKernel& kernel, const RowStaging& staging,
                               const NodePlanner& planner, std::int64_t rows, std::int64_t length,
                               int processors) {
  const auto team = static_cast<std::int32_t>(threads_for(length, staging.unroll));
  const int teams = RowStaging::kThreads / team;
  const auto rounds = static_cast<std::int32_t>(std::clamp<std::int64_t>(
      rows / teams / processors / kFewestBlocks, 1, most_rounds(staging, length)));
  const int block_rows = teams * rounds;
  KernelLaunch launch =
      kernel.launch(planner, {rows, static_cast<std::int32_t>(length), team, rounds},
                    ceil_div(rows, block_rows), RowStaging::kThreads);
  launch.shared_bytes = block_rows * static_cast<int>(length) * staging.bytes_per_index;
  return launch;
}

}  // namespace fuseline::cuda
