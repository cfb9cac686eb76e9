#include "backends/cuda/matmul/bytes.h"

#include <algorithm>

#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {

std::shared_ptr<const Kernel> byte_matmul_kernel() { return configured_kernel("byte_matmul", ""); }

void plan_byte_matmul(std::shared_ptr<const Kernel> kernel, BatchedMatmul matmul, Location lhs,
                      Location rhs, const NodePlanner& planner) {
  constexpr std::int64_t kTileSide = 128;
  constexpr std::int64_t kThreads = 256;
  constexpr std::int64_t kEnoughBlocks = 256;
  constexpr std::int64_t kPartStep = 512;  // A shorter part would not repay its atomic sums.
  matmul.batch.resize(1);
  const ContractAxis& batch = matmul.batch[0];
  const std::int64_t depth = matmul.depth.extent.constant();
  std::int64_t tiles = batch.extent.constant();
  Extents problem;
  for (const int tensor : {0, 1}) {
    const ContractAxis& lines = tensor == 0 ? matmul.rows : matmul.columns;
    tiles *= ceil_div(lines.extent.constant(), kTileSide);
    for (const Dim& size : {lines.extent, lines.strides[tensor], matmul.depth.strides[tensor],
                            batch.strides[tensor], lines.strides[2]}) {
      problem.push_back(size.constant());
    }
  }
  const std::int64_t wanted_parts = std::max<std::int64_t>(kEnoughBlocks / tiles, 1);
  const std::int64_t part_depth = round_up(ceil_div(depth, wanted_parts), kPartStep);
  problem.insert(problem.end(), {depth, part_depth, batch.strides[2].constant()});

  KernelLaunch launch = launch_of_threads(std::move(kernel), tiles * kThreads,
                                          {lhs, rhs, planner.result(0), std::move(problem)});
  launch.grid[1] = static_cast<int>(ceil_div(depth, part_depth));
  if (launch.grid[1] > 1) {
    const Dim bytes = planner.node.result()->type().bytes();
    planner.add(MemoryFill{planner.result(0), bytes.evaluate(planner.sizes)});
  }
  planner.add(std::move(launch));
}

}  // namespace fuseline::cuda
