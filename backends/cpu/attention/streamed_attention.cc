#include "backends/cpu/attention/streamed_attention.h"

#include <algorithm>
#include <memory>

#include "backends/cpu/kernels/denormals.h"
#include "backends/cpu/kernels/online_softmax.h"
#include "backends/cpu/lowering.h"
#include "backends/cpu/matmul/packed_weights.h"
#include "backends/cpu/threads/parallel.h"
#include "graph/interrupt.h"

namespace fuseline::cpu {
namespace {

// Whole blocks of the matmul.
constexpr std::int64_t kQueriesInBand = 24;
// A block must repay the packing of the keys and values.
constexpr std::int64_t kFewestQueriesInBlock = 48;
constexpr std::int64_t kMostQueriesInBlock = 384;
// With more queries than this, transposing the keys costs less than it saves.
constexpr std::int64_t kMostQueriesInPlace = 8;
constexpr std::int64_t kMostKeysInTile = 256;
// Keys are shared out until there are this many tasks, but not into parts shorter than this.
constexpr std::int64_t kEnoughTasks = 32;
constexpr std::int64_t kFewestKeysInPart = 1024;

}  // namespace

// One block of the queries of one item of the batch, on one thread.
class StreamedAttention::Task {
 public:
  // One matrix of a stream.
  struct Matrix {
    View origin;
    std::int64_t element_bytes;

    [[nodiscard]] View at(std::int64_t row, std::int64_t column = 0) const {
      View view = origin;
      const std::int64_t offset = row * view.row_stride + column * view.column_stride;
      view.data = static_cast<std::byte*>(view.data) + offset * element_bytes;
      return view;
    }
  };

  Task(const StreamedAttention& plan, std::int64_t block, std::byte* const* buffers,
       std::byte* scratch, int thread)
      : plan_(plan),
        problem_(plan.problem_),
        buffers_(buffers),
        states_(scratch),
        own_(scratch + plan.own_at_ + thread * plan.own_.bytes),
        item_(block / plan.blocks()),
        first_query_(block % plan.blocks() * plan.block_rows_),
        queries_(std::min(plan.block_rows_, problem_.queries - first_query_)) {}

  [[nodiscard]] RunningRows state(std::int64_t index) const {
    std::byte* start = states_ + index * plan_.state_bytes_;
    return {reinterpret_cast<RunningSoftmax*>(start),
            reinterpret_cast<double*>(start + plan_.sums_at_), queries_, problem_.value_width};
  }

  // Starts `running` afresh, and takes in one part of the keys.
  void attend(std::int64_t part, const RunningRows& running) const {
    std::uninitialized_fill_n(running.softmax, queries_, RunningSoftmax());
    std::fill_n(running.sums, queries_ * running.width, 0.0);
    scale_queries();
    for (Matrix* side = sides(); const Stream& stream : problem_.sides) {
      *side++ = matrix_of(stream);
    }
    const Matrix key = matrix_of(problem_.key);
    const Matrix value = matrix_of(problem_.value);
    const std::int64_t keys = keys_seen_by(queries_ - 1);
    const std::int64_t tiles = ceil_div(keys, plan_.tile_keys_);
    const std::int64_t last = part_start(tiles, plan_.key_parts_, part + 1);
    for (std::int64_t index = part_start(tiles, plan_.key_parts_, part); index < last; ++index) {
      poll_interrupt();
      const std::int64_t first = index * plan_.tile_keys_;
      const KeyTile tile = key_tile(key, value, first, std::min(plan_.tile_keys_, keys - first));
      for_each_band([&](std::int64_t row, std::int64_t rows) {
        attend_band(tile, row, running.slice(row, rows));
      });
    }
  }

  void finish(const RunningRows& running) const {
    const std::int64_t width = problem_.value_width;
    const TileProgram::Runner program = runner(problem_.finish, width);
    const Matrix result = matrix_of(problem_.result);
    const Matrix gate = problem_.gate ? matrix_of(*problem_.gate) : Matrix();
    float* normalized = floats_at(own_, plan_.own_.weighted);
    for_each_band([&](std::int64_t row, std::int64_t rows) {
      normalize_sums(running.slice(row, rows), problem_.blind, normalized);
      const std::array views = {View{normalized, width}, result.at(first_query_ + row),
                                gate.at(first_query_ + row)};
      program.run(views.data(), rows, width);
    });
  }

 private:
  struct KeyTile {
    std::int64_t first;
    std::int64_t count;
    WeightMatrix keys;    // [key_width, count]
    WeightMatrix values;  // [count, value_width]
  };

  [[nodiscard]] Matrix matrix_of(const Stream& stream) const {
    const Extents& strides = stream.access.strides;
    const std::size_t rank = problem_.batch.size();
    std::int64_t offset = stream.access.offset;
    std::int64_t rest = item_;
    for (std::size_t axis = rank; axis-- > 0; rest /= problem_.batch[axis]) {
      offset += rest % problem_.batch[axis] * strides[axis];
    }
    std::byte* origin = buffers_[stream.buffer] + offset * stream.element_bytes;
    return {{origin, strides[rank], strides[rank + 1]}, stream.element_bytes};
  }

  [[nodiscard]] Matrix* sides() const {
    return reinterpret_cast<Matrix*>(own_ + plan_.own_.side_origins);
  }
  [[nodiscard]] float* scaled_query(std::int64_t row) const {
    return floats_at(own_, plan_.own_.queries) + row * problem_.key_width;
  }
  [[nodiscard]] TileProgram::Runner runner(const TileProgram& program, std::int64_t columns) const {
    return {program, own_ + plan_.own_.program, plan_.band_rows_ * columns};
  }

  // How many keys the causal mask leaves to a row of the block, if there were no end to them.
  [[nodiscard]] std::int64_t reach_of(std::int64_t row) const {
    return problem_.causal_offset ? first_query_ + row + *problem_.causal_offset + 1
                                  : problem_.keys;
  }
  [[nodiscard]] std::int64_t keys_seen_by(std::int64_t row) const {
    return std::clamp<std::int64_t>(reach_of(row), 0, problem_.keys);
  }

  template <class Visit>
  void for_each_band(const Visit& visit) const {
    for (std::int64_t row = 0; row < queries_; row += plan_.band_rows_) {
      visit(row, std::min(plan_.band_rows_, queries_ - row));
    }
  }

  void scale_queries() const {
    const std::int64_t width = problem_.key_width;
    const TileProgram::Runner program = runner(problem_.scale, width);
    const Matrix query = matrix_of(problem_.query);
    for_each_band([&](std::int64_t row, std::int64_t rows) {
      const std::array views = {query.at(first_query_ + row), View{scaled_query(row), width}};
      program.run(views.data(), rows, width);
    });
  }

  [[nodiscard]] KeyTile key_tile(const Matrix& key, const Matrix& value, std::int64_t first,
                                 std::int64_t count) const {
    const View transposed = {key.at(first).data, 1, key.origin.row_stride};
    const View values = {value.at(first).data, value.origin.row_stride, 1};
    KeyTile tile = {first, count,
                    WeightMatrix::in_place(problem_.type, transposed, problem_.key_width, count),
                    WeightMatrix::in_place(problem_.type, values, count, problem_.value_width)};
    if (plan_.packs_keys()) tile.keys = tile.keys.packed_in(floats_at(own_, plan_.own_.keys), 1);
    if (plan_.packs_values()) {
      tile.values = tile.values.packed_in(floats_at(own_, plan_.own_.values), 1);
    }
    return tile;
  }

  void attend_band(const KeyTile& tile, std::int64_t row, const RunningRows& running) const {
    const std::int64_t rows = running.rows;
    const std::int64_t columns = std::min(tile.count, keys_seen_by(row + rows - 1) - tile.first);
    if (columns <= 0) return;
    float* products = floats_at(own_, plan_.own_.products);
    tile.keys.multiply_columns({scaled_query(row), problem_.key_width}, rows, {},
                               {products, columns}, 0, columns);

    auto* views = reinterpret_cast<View*>(own_ + plan_.own_.views);
    views[0] = {products, columns};
    for (std::size_t i = 0; i < problem_.sides.size(); ++i) {
      views[i + 1] = sides()[i].at(first_query_ + row, tile.first);
    }
    const TileProgram::Runner score = runner(problem_.score, plan_.tile_keys_);
    score.run(views, rows, columns);

    const FlushDenormals flush;
    float* weights = products;
    float* weighted = floats_at(own_, plan_.own_.weighted);
    weigh_scores({.scores = static_cast<const float*>(score.kept(0)),
                  .biases = std::span(views + 1, problem_.sides.size()).last(problem_.biases),
                  .weights = weights,
                  .columns = columns,
                  .visible = reach_of(row) - tile.first},
                 running);
    tile.values.first_rows(columns).multiply_columns({weights, columns}, rows, {},
                                                     {weighted, running.width}, 0, running.width);
    add_weighted_values(weighted, running);
  }

  const StreamedAttention& plan_;
  const AttentionProblem& problem_;
  std::byte* const* buffers_;
  std::byte* states_;
  std::byte* own_;
  std::int64_t item_;
  std::int64_t first_query_;
  std::int64_t queries_;
};

StreamedAttention::StreamedAttention(AttentionProblem problem, int threads)
    : problem_(std::move(problem)) {
  cut_work(threads);
  lay_out_scratch();
}

bool StreamedAttention::packs_keys() const { return problem_.queries > kMostQueriesInPlace; }
bool StreamedAttention::packs_values() const { return problem_.queries > kQueriesInBand; }

void StreamedAttention::cut_work(int threads) {
  constexpr double kSoftmaxWork = 6 * kElementWork;
  constexpr std::int64_t kTasksPerThread = 4;
  const std::int64_t items = element_count(problem_.batch);
  const std::int64_t queries = problem_.queries;
  const std::int64_t keys = std::max<std::int64_t>(problem_.keys, 1);
  const auto rows = static_cast<double>(queries);
  const double work_per_key = matmul_work(rows, problem_.key_width + problem_.value_width) +
                              rows * (problem_.score.work() + kSoftmaxWork);
  threads_ =
      threads_for(work_per_key * static_cast<double>(keys) * static_cast<double>(items), threads);

  band_rows_ = std::min(kQueriesInBand, queries);
  tile_keys_ = round_up(ceil_div(keys, ceil_div(keys, kMostKeysInTile)), kVectorFloats);
  const std::int64_t most_blocks = ceil_div(queries, kFewestQueriesInBlock);
  key_parts_ = std::max<std::int64_t>(
      1, std::min(kEnoughTasks / (items * most_blocks), keys / kFewestKeysInPart));

  // Parts divide the keys that their block sees, so with them the blocks must not follow the
  // threads.
  const std::int64_t wanted = threads_ == 1 ? 1 : ceil_div(kTasksPerThread * threads_, items);
  const std::int64_t blocks = std::clamp(key_parts_ > 1 ? most_blocks : wanted,
                                         ceil_div(queries, kMostQueriesInBlock), most_blocks);
  block_rows_ = round_up(ceil_div(queries, blocks), band_rows_);
}

void StreamedAttention::lay_out_scratch() {
  const std::int64_t key_width = problem_.key_width;
  const std::int64_t value_width = problem_.value_width;
  ScratchLayout state;
  state.add_array<RunningSoftmax>(block_rows_);
  sums_at_ = state.add_array<double>(block_rows_ * value_width);
  state_bytes_ = state.bytes();
  own_at_ = state_bytes_ *
            (key_parts_ > 1 ? element_count(problem_.batch) * blocks() * key_parts_ : threads_);

  const auto sides = std::ssize(problem_.sides);
  ScratchLayout own;
  own_.side_origins = own.add_array<Task::Matrix>(sides);
  own_.views = own.add_array<View>(sides + 1);
  own_.queries = own.add_floats(block_rows_ * key_width);
  own_.keys = own.add_floats(packs_keys() ? panel_floats(key_width, tile_keys_) : 0);
  own_.values = own.add_floats(packs_values() ? panel_floats(tile_keys_, value_width) : 0);
  own_.products = own.add_floats(band_rows_ * tile_keys_);
  own_.weighted = own.add_floats(band_rows_ * value_width);
  own_.program = own.add(std::max({problem_.scale.memory_bytes(band_rows_ * key_width),
                                   problem_.score.memory_bytes(band_rows_ * tile_keys_),
                                   problem_.finish.memory_bytes(band_rows_ * value_width)}));
  own_.bytes = own.bytes();
}

std::string StreamedAttention::detail() const {
  return absl::StrCat("queries=", std::min(block_rows_, problem_.queries), " keys=", tile_keys_,
                      key_parts_ > 1 ? absl::StrCat(" parts=", key_parts_) : "",
                      " threads=", threads_);
}

void StreamedAttention::run(std::byte* const* buffers, std::byte* scratch) const {
  const std::int64_t all_blocks = element_count(problem_.batch) * blocks();
  const bool merges = key_parts_ > 1;
  parallel_for(threads_, all_blocks * key_parts_,
               [&](int thread, std::int64_t first, std::int64_t last) {
                 for (std::int64_t index = first; index < last; ++index) {
                   const Task task(*this, index / key_parts_, buffers, scratch, thread);
                   const RunningRows running = task.state(merges ? index : thread);
                   task.attend(index % key_parts_, running);
                   if (!merges) task.finish(running);
                 }
               });
  for (std::int64_t block = 0; merges && block < all_blocks; ++block) {
    const Task task(*this, block, buffers, scratch, 0);
    const RunningRows running = task.state(block * key_parts_);
    for (std::int64_t part = 1; part < key_parts_; ++part) {
      merge_running_rows(task.state(block * key_parts_ + part), running);
    }
    task.finish(running);
  }
}

}  // namespace fuseline::cpu
