#include "backends/cuda/matmul/tiling.h"

#include <algorithm>
#include <array>
#include <optional>

namespace fuseline::cuda {
namespace {

// As in kernels/matmul.
constexpr int kMatmulChunkRows = 16;
constexpr int kMatmulChunkColumns = 32;
constexpr int kMatmulPanelWidth = 64;  // Of weights that lie by rows.

constexpr std::array<MatmulForm, 3> kMatmulForms = {
    {{2, true, 2, 96, 192, 1}, {2, false, 1, 64, 256, 1}, {1, false, 1, 32, 128, 2}}};

// Blocks start wherever there is room first, so two may share a processor while others have none.
// That slows blocks that load much, which therefore take just over half of its shared memory. A
// light block of the next kernel still fits beside one.
int shared_memory_for_block(const MatmulTiling& tiling, std::int64_t loaded_bytes,
                            const Target& target) {
  constexpr int kReservedBytes = 1 << 10;  // By the system, for each block.
  constexpr int kMargin = 5 << 10;
  constexpr std::int64_t kHeavyBytes = 256 << 10;
  if (kMatmulForms.at(tiling.form).blocks_per_processor == 1) return target.shared_memory_bytes;
  const int half = (target.shared_memory_bytes - kReservedBytes) / 2;
  if (tiling.blocks > target.processors) return half;
  return loaded_bytes > kHeavyBytes ? half + kMargin : half - kMargin;
}

// Unset if the kernel cannot run that way.
std::optional<MatmulTiling> completed(MatmulTiling tiling, const MatmulBody& body,
                                      std::int64_t rows, const Target& target) {
  constexpr int kFewestStages = 3;
  constexpr int kMostStages = 16;
  const MatmulForm& form = kMatmulForms.at(tiling.form);
  const int step = body.weights_by_rows ? kMatmulPanelWidth : kMatmulChunkColumns;
  int parts = tiling.cluster;
  for (const MatmulBody::Section& section : body.sections) {
    if (section.matmuls.size() > 1 && tiling.width % (2 * step) != 0) return std::nullopt;
    parts = std::max(parts, static_cast<int>(section.matmuls.size()));
    tiling.column_tiles += tiling.column_tiles_of(section);
  }
  tiling.box_width = body.weights_by_rows ? kMatmulPanelWidth : tiling.width / parts;
  tiling.boxes = static_cast<int>(ceil_div(tiling.width, tiling.box_width));
  tiling.row_tiles = ceil_div(rows, std::int64_t{form.tile_rows()} * tiling.cluster);
  const int clusters = form.blocks_per_processor * target.processors / tiling.cluster;
  tiling.blocks =
      tiling.cluster * static_cast<int>(std::min<std::int64_t>(tiling.tiles(), clusters));
  if (tiling.cluster > 1 && (rows <= form.tile_rows() || clusters == 0)) return std::nullopt;

  const SideLayout sides(body, form);
  const int warp_bytes = 2 * kMatmulChunkRows * kMatmulChunkColumns + sides.column_bytes +
                         sides.depth * sides.chunk_bytes;
  const int fixed = 4 * form.consumers * warp_bytes + 16 * kMostStages;
  const int stage = (form.tile_rows() + tiling.boxes * tiling.box_width) * kMatmulLineBytes;
  tiling.shared_bytes = shared_memory_for_block(tiling, stage * matmul_steps(body), target);
  tiling.stages = std::min((tiling.shared_bytes - fixed) / stage, kMostStages);
  return tiling.stages >= kFewestStages ? std::optional(tiling) : std::nullopt;
}

// The weights come from timings of every tiling on an H100 and an H200.
double estimated_cycles(const MatmulTiling& tiling, const MatmulBody& body, const Target& target) {
  constexpr double kBytesPerCycle = 46;
  constexpr double kClusterCycles = 900;
  const MatmulForm& form = kMatmulForms.at(tiling.form);
  // A box that starts in the middle of a line of L2 takes two for each of its own.
  const bool straddles = body.weights_by_rows && tiling.width % kMatmulPanelWidth != 0;
  const double weights =
      tiling.boxes * tiling.box_width * (straddles ? 1.25 : 1) * (tiling.cluster > 1 ? 0.9 : 1);
  const double bytes = (form.tile_rows() + weights) * kMatmulLineBytes;
  const double multiply = form.tile_rows() * tiling.width / 32.0 + bytes / 256;
  const double sums = matmul_steps(body) * std::max(multiply, bytes / kBytesPerCycle);
  double epilogue = 0;
  for (const MatmulBody::Section& section : body.sections) {
    const double chunks = form.blocks * tiling.width / (32.0 * std::ssize(section.matmuls));
    epilogue += chunks * (100 + 20 * (epilogue_cost(section.ops) + std::ssize(section.sides))) *
                tiling.column_tiles_of(section) / tiling.column_tiles;
  }
  const bool overlaps = form.takes_turns || form.blocks_per_processor > 1;
  const double rounds = ceil_div(tiling.tiles() * tiling.cluster, target.processors);
  return (tiling.cluster > 1 ? kClusterCycles : 0) +
         (overlaps ? (rounds - 1) * std::max(sums, (sums + epilogue) / 2) + sums + epilogue
                   : rounds * (sums + 1.4 * epilogue));
}

}  // namespace

std::span<const MatmulForm> matmul_forms() { return kMatmulForms; }

SideLayout::SideLayout(const MatmulBody& body, const MatmulForm& form) {
  constexpr int kBytesAhead = 6 << 10;  // They last about as long as a load from L2 takes.
  for (const MatmulBody::Section& section : body.sections) {
    int columns = 0;
    int chunk = 0;
    std::vector<int>& own = offsets.emplace_back();
    for (const MatmulSide& side : section.sides) {
      int& used = side.rows == 1 ? columns : chunk;
      own.push_back(used);
      const int elements =
          side.rows == 1 ? form.most_width : kMatmulChunkRows * kMatmulChunkColumns;
      if (side.has_columns) used += elements * size_of(side.value->element());
    }
    column_bytes = std::max(column_bytes, columns);
    chunk_bytes = std::max(chunk_bytes, chunk);
  }
  if (chunk_bytes == 0) return;
  depth =
      std::clamp(kBytesAhead / chunk_bytes, 2, form.blocks * form.most_width / kMatmulChunkColumns);
}

std::int64_t matmul_steps(const MatmulBody& body) {
  return ceil_div(body.depth * size_of(body.type), kMatmulLineBytes);
}

MatmulTiling choose_matmul_tiling(const MatmulBody& body, std::int64_t rows, const Target& target) {
  std::vector<MatmulTiling> possible;
  for (int index = 0; const MatmulForm& form : kMatmulForms) {
    for (int width = form.least_width; width <= form.most_width; width += kMatmulChunkColumns) {
      for (const int cluster : {1, 2}) {
        if (auto tiling = completed({index, width, cluster}, body, rows, target)) {
          possible.push_back(*tiling);
        }
      }
    }
    ++index;
  }
  if (possible.empty()) internal_error("no tile of a fused matmul fits in shared memory");
  return std::ranges::min(possible, {}, [&](const MatmulTiling& tiling) {
    return estimated_cycles(tiling, body, target);
  });
}

}  // namespace fuseline::cuda
