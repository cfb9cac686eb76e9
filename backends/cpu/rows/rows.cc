// Runs row schedules: projections, Normalize and Softmax, alone or fused. A tile of rows goes
// through every stage while it is in cache, so no intermediate is ever whole.
#include "backends/cpu/kernels/rows.h"

#include <algorithm>
#include <map>
#include <memory>

#include "backends/cpu/lowering.h"
#include "backends/cpu/rows/row_schedule.h"
#include "backends/cpu/threads/parallel.h"
#include "ops/fused/planes.h"

namespace fuseline::cpu {
namespace {

// Enough rows to pay for reading the weights, in whole blocks of the matmul and the transposition.
constexpr std::int64_t kMatmulRows = 96;
// With fewer rows each than this, threads share the columns of the matmuls instead.
constexpr std::int64_t kFewestRows = 24;
// Three cache lines of each plane, so that the hardware prefetches.
constexpr std::int64_t kTransposedRows = 48;
constexpr std::int64_t kPlainTile = 4096;  // Elements, where there is no matmul.

class TiledRows {
 public:
  TiledRows(RowSchedule schedule, std::size_t tensors, int available)
      : schedule_(std::move(schedule)),
        threads_(threads_for(total_work(), available)),
        shares_columns_(has_matmul() && element_count(schedule_.rows) < kFewestRows * threads_),
        tiling_(schedule_.rows, streams(), best_rows()) {
    ScratchLayout shared;
    shared.add_array<std::byte*>(tensors + schedule_.constants.size());
    matmuls_at_ = shared.add_array<BoundMatmul>(schedule_.stages.size());
    for (const Stage& stage : schedule_.stages) {
      const RowMatmul* matmul = matmul_of(stage);
      const bool packs =
          matmul != nullptr && !matmul->packed && repays_packing(element_count(schedule_.rows));
      panels_at_.push_back(packs ? shared.add_floats(panel_floats(matmul->depth(), width_of(stage)))
                                 : -1);
    }
    own_at_ = shared.bytes();
    lay_out_thread();
  }

  [[nodiscard]] std::int64_t scratch_bytes() const { return own_at_ + row_threads() * own_bytes_; }
  [[nodiscard]] std::string detail() const {
    return absl::StrCat("stages=", schedule_.stages.size(), " tile=", tiling_.largest().columns,
                        " threads=", threads_, shares_columns_ ? " sharing columns" : "");
  }

  void run(const Frame& frame) const {
    auto** buffers = reinterpret_cast<std::byte**>(frame.scratch);
    std::byte** next = frame.write_addresses(buffers);
    for (const Tensor& constant : schedule_.constants) {
      *next++ = static_cast<std::byte*>(constant.data());
    }
    auto* matmuls = reinterpret_cast<BoundMatmul*>(frame.scratch + matmuls_at_);
    for (std::size_t i = 0; i < schedule_.stages.size(); ++i) {
      if (matmul_of(schedule_.stages[i]) != nullptr) matmuls[i] = bind(i, buffers, frame.scratch);
    }
    parallel_for(
        row_threads(), tiling_.tiles(), [&](int thread, std::int64_t first, std::int64_t last) {
          for (std::int64_t tile = first; tile < last; ++tile) {
            run_tile(tile, buffers, matmuls, frame.scratch + own_at_ + thread * own_bytes_);
          }
        });
  }

 private:
  using Array = RowSchedule::Array;
  using Stage = RowSchedule::Stage;

  // Where a matmul finds its weights in one call.
  struct BoundMatmul {
    WeightMatrix weights;
    const float* bias;
  };

  static const RowMatmul* matmul_of(const Stage& stage) {
    const auto* matmul = std::get_if<const RowMatmul*>(&stage.work);
    return matmul != nullptr ? *matmul : nullptr;
  }

  BoundMatmul bind(std::size_t stage, std::byte* const* inputs, std::byte* scratch) const {
    const RowMatmul& matmul = *matmul_of(schedule_.stages[stage]);
    const void* bias = matmul.bias ? matmul.bias->data() : nullptr;
    if (matmul.bias_input) bias = inputs[*matmul.bias_input];
    WeightMatrix weights = matmul.packed ? matmul.packed->matrix() : matmul.stored(inputs);
    if (panels_at_[stage] >= 0) {
      weights = weights.packed_in(floats_at(scratch, panels_at_[stage]), threads_);
    }
    return {weights, static_cast<const float*>(bias)};
  }

  [[nodiscard]] int row_threads() const { return shares_columns_ ? 1 : threads_; }
  [[nodiscard]] std::int64_t width_of(const Stage& stage) const {
    return schedule_.arrays[stage.arrays.back()].width;
  }
  [[nodiscard]] bool has_matmul() const { return std::ranges::any_of(schedule_.stages, matmul_of); }
  [[nodiscard]] bool has_planes() const {
    return std::ranges::any_of(schedule_.arrays,
                               [](const Array& a) { return a.channel_stride > 1; });
  }

  [[nodiscard]] double total_work() const {
    const auto rows = static_cast<double>(element_count(schedule_.rows));
    double work = 0;
    for (const Stage& stage : schedule_.stages) {
      double per_column = 6 * kElementWork * rows;
      if (const auto* program = std::get_if<TileProgram>(&stage.work)) {
        per_column = program->work() * rows;
      } else if (const RowMatmul* matmul = matmul_of(stage)) {
        per_column = matmul_work(rows, matmul->depth());
      }
      work += per_column * static_cast<double>(width_of(stage));
    }
    return work;
  }

  [[nodiscard]] std::vector<Stream> streams() const {
    std::vector<Stream> streams;
    for (const Array& array : schedule_.arrays) {
      if (array.rows) streams.push_back(*array.rows);
    }
    return streams;
  }

  [[nodiscard]] std::int64_t best_rows() const {
    if (has_matmul() || has_planes()) {
      const std::int64_t rows = element_count(schedule_.rows);
      const std::int64_t tiles = round_up(ceil_div(rows, kMatmulRows), row_threads());
      return std::min(kMatmulRows, round_up(ceil_div(rows, tiles), 6));
    }
    return ceil_div(kPlainTile, std::ranges::max(schedule_.arrays, {}, &Array::width).width);
  }

  // Buffers of one width take turns in the same memory, so that a tile needs little of the cache.
  void place_arrays(ScratchLayout& own, std::int64_t rows) {
    for (std::int64_t stream = 0; const Array& array : schedule_.arrays) {
      places_.push_back(array.rows ? stream++ : -1);
    }
    std::vector<int> uses_left(schedule_.arrays.size());
    for (const Stage& stage : schedule_.stages) {
      for (const int index : stage.arrays) ++uses_left[index];
    }
    std::map<std::int64_t, Extents> unused;  // By width.
    for (const Stage& stage : schedule_.stages) {
      if (std::int64_t& place = places_[stage.arrays.back()]; place < 0) {
        Extents& spare = unused[width_of(stage)];
        if (spare.empty()) spare.push_back(own.add_floats(rows * width_of(stage)));
        place = spare.back();
        spare.pop_back();
      }
      for (const int index : stage.arrays) {
        const Array& array = schedule_.arrays[index];
        if (--uses_left[index] == 0 && !array.rows) unused[array.width].push_back(places_[index]);
      }
    }
  }

  // A thread's scratch starts with a view of each stream.
  void lay_out_thread() {
    const std::int64_t rows = tiling_.largest().columns;
    ScratchLayout own;
    own.add_array<View>(tiling_.views());
    place_arrays(own, rows);
    std::int64_t program_bytes = 0;
    std::size_t most_views = 0;
    for (const Stage& stage : schedule_.stages) {
      std::int64_t band = rows;
      if (const auto* program = std::get_if<TileProgram>(&stage.work)) {
        const std::int64_t step = has_planes() ? kTransposedRows : 1;
        band = std::min(rows, std::max(step, program->best_tile() / width_of(stage) / step * step));
        program_bytes = std::max(program_bytes, program->memory_bytes(band * width_of(stage)));
      }
      bands_.push_back(band);
      most_views = std::max(most_views, stage.arrays.size());
    }
    stage_views_at_ = own.add_array<View>(most_views);
    program_at_ = own.add(program_bytes);
    own_bytes_ = own.bytes();
  }

  // A Tiling's columns are rows here, so each of its rows is one run of them.
  void run_tile(std::int64_t tile, std::byte* const* buffers, const BoundMatmul* matmuls,
                std::byte* own) const {
    const auto [runs, rows] = tiling_.locate(tile, buffers, reinterpret_cast<View*>(own));
    auto* views = reinterpret_cast<View*>(own + stage_views_at_);
    for (std::int64_t run = 0; run < runs; ++run) {
      for (std::size_t i = 0; i < schedule_.stages.size(); ++i) {
        const Stage& stage = schedule_.stages[i];
        for (std::int64_t row = 0; row < rows; row += bands_[i]) {
          for (View* view = views; const int array : stage.arrays) {
            *view++ = view_of(array, own, run, row);
          }
          run_stage(stage, matmuls[i], views, std::min(bands_[i], rows - row), own, bands_[i]);
        }
      }
    }
  }

  View view_of(int index, std::byte* own, std::int64_t run, std::int64_t row) const {
    const Array& array = schedule_.arrays[index];
    if (!array.rows) {
      return {floats_at(own, places_[index]) + row * array.width, array.width,
              array.channel_stride};
    }
    const View& tile = reinterpret_cast<View*>(own)[places_[index]];
    const std::int64_t offset = run * tile.row_stride + row * tile.column_stride;
    return {static_cast<std::byte*>(tile.data) + offset * array.rows->element_bytes,
            tile.column_stride, array.channel_stride};
  }

  void run_stage(const Stage& stage, const BoundMatmul& matmul, const View* views,
                 std::int64_t rows, std::byte* own, std::int64_t band) const {
    const std::int64_t width = width_of(stage);
    if (const auto* program = std::get_if<TileProgram>(&stage.work)) {
      TileProgram::Runner(*program, own + program_at_, band * width).run(views, rows, width);
      return;
    }
    const auto* from = static_cast<const float*>(views[0].data);
    auto* to = static_cast<float*>(views[1].data);
    if (const auto* normalize = std::get_if<Normalize>(&stage.work)) {
      transform_rows(*normalize, from, to, rows, width);
    } else if (const auto* softmax = std::get_if<Softmax>(&stage.work)) {
      transform_rows(*softmax, from, to, rows, width);
    } else {
      matmul.weights.multiply({from, matmul.weights.depth()}, rows, {matmul.bias, 0}, {to, width},
                              shares_columns_ ? threads_ : 1);
    }
  }

  RowSchedule schedule_;
  int threads_;
  bool shares_columns_;
  Tiling tiling_;
  Extents places_;     // For each array, its stream or its offset in a thread's scratch.
  Extents bands_;      // How many rows each stage takes at once.
  Extents panels_at_;  // Where each stage packs its matrix in every call, or -1.
  std::int64_t matmuls_at_ = 0;
  std::int64_t own_at_ = 0;
  std::int64_t own_bytes_ = 0;
  std::int64_t stage_views_at_ = 0;
  std::int64_t program_at_ = 0;
};

// The margins of an output that is planes.
struct PlaneMargins {
  std::size_t output;
  int element_bytes;
  std::int64_t planes, rows, columns, padded_rows, padded_columns;

  void clear(const Frame& frame) const {
    std::int64_t zero = 0;
    const View zeros = {&zero, 0, 0};
    for (std::int64_t plane = 0; plane < planes; ++plane) {
      const auto at = [&](std::int64_t row, std::int64_t column) -> View {
        const std::int64_t element = (plane * padded_rows + row) * padded_columns + column;
        return {frame.result(output) + element * element_bytes, padded_columns};
      };
      copy_view(element_bytes, zeros, at(0, columns), rows, padded_columns - columns);
      copy_view(element_bytes, zeros, at(rows, 0), padded_rows - rows, padded_columns);
    }
  }
};

std::vector<PlaneMargins> margins_of(const Graph& graph, const Sizes& sizes) {
  std::vector<PlaneMargins> margins;
  for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
    const Value* output = graph.outputs()[i];
    if (output->defined_by<ToPlanes>() == nullptr) continue;
    const Extents plain = evaluate(output->source()->shape(), sizes);
    const Extents padded = evaluate(output->shape(), sizes);
    if (element_count(plain) == element_count(padded)) continue;
    const std::size_t rank = plain.size();
    margins.push_back({i, size_of(output->element()),
                       element_count(std::span(padded).first(rank - 2)), plain[rank - 3],
                       plain[rank - 2], padded[rank - 2], padded[rank - 1]});
  }
  return margins;
}

}  // namespace

Lowering lower_rows(Graph body) {
  auto graph = std::make_shared<const Graph>(std::move(body));
  auto matmuls = std::make_shared<const RowMatmuls>(pack_row_matmuls(*graph));
  return [graph, matmuls](const Sizes& sizes, int threads) {
    RowSchedule schedule = schedule_rows(*graph, *matmuls, sizes);
    if (std::ranges::count(schedule.arrays, 0, &RowSchedule::Array::width) > 0) return Step();
    const TiledRows tiled(std::move(schedule), graph->inputs().size() + graph->outputs().size(),
                          threads);
    return Step{.action = "row tiles",
                .detail = tiled.detail(),
                .scratch_bytes = tiled.scratch_bytes(),
                .run =
                    [tiled, margins = margins_of(*graph, sizes)](const Frame& frame) {
                      tiled.run(frame);
                      for (const PlaneMargins& planes : margins) planes.clear(frame);
                    },
                .unaligned_operands = matrix_inputs(*graph)};
  };
}

}  // namespace fuseline::cpu
