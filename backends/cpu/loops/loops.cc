// Runs loop nests: pointwise ops, movement and reductions, alone or fused.
#include <algorithm>
#include <memory>

#include "backends/cpu/loops/loop_schedule.h"
#include "backends/cpu/loops/record_staging.h"
#include "backends/cpu/lowering.h"
#include "backends/cpu/threads/parallel.h"
#include "graph/interrupt.h"

namespace fuseline::cpu {
namespace {

// Copies use no buffers, so their tiles only have to share out the work.
constexpr std::int64_t kCopyTile = 16384;
constexpr std::int64_t kBytesPerOp = 512;  // In a step's programs.

// A nest with its tiles and threads.
class TiledNest {
 public:
  TiledNest(LoopNest nest, int threads)
      : nest_(std::move(nest)),
        tiling_(nest_.extents, nest_.streams,
                nest_.is_copy ? kCopyTile : nest_.program.best_tile()),
        tile_(tiling_.largest().rows * tiling_.largest().columns),
        threads_(
            threads_for(static_cast<double>(element_count(nest_.extents)) *
                            (nest_.program.work() + 2 * kElementWork * nest_.reductions.size()),
                        static_cast<int>(std::min<std::int64_t>(threads, tiling_.tiles())))) {
    ScratchLayout own;
    own.add_array<View>(tiling_.views());
    program_at_ = own.add(nest_.is_copy ? 0 : nest_.program.memory_bytes(tile_));
    if (nest_.reductions.empty()) {
      records_ = RecordStaging(nest_, tiling_, own);
    } else {
      prepare_reductions(own);
    }
    thread_bytes_ = own.bytes();
  }

  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] std::int64_t scratch_bytes() const {
    return threads_ * thread_bytes_ + (parts_ > 1 ? groups_ * parts_ * states_bytes_ : 0);
  }

  void run(std::byte* const* buffers, std::byte* scratch) const {
    if (!nest_.reductions.empty()) {
      reduce(buffers, scratch);
      return;
    }
    parallel_for(threads_, tiling_.tiles(), [&](int thread, std::int64_t first, std::int64_t last) {
      map_tiles(buffers, scratch + thread * thread_bytes_, first, last);
    });
  }

 private:
  // What one thread holds of one reduction.
  struct Lane {
    std::size_t index;
    std::int64_t state_at;  // Within the states of all the reductions.
    TileProgram narrow;     // From the totals in view 0 to the results in view 1.
  };

  void prepare_reductions(ScratchLayout& own) {
    groups_ = tiling_.tiles() / tiling_.tiles_per_result();
    // With too few groups of results to share out, threads share each and merge in a fixed order.
    const std::int64_t tasks = std::int64_t{4} * threads_;
    if (threads_ > 1) parts_ = std::min(ceil_div(tasks, groups_), tiling_.tiles_per_result());
    ScratchLayout states;
    std::int64_t narrow_bytes = 0;
    for (const auto& [reducer, result_type] : nest_.reductions) {
      TileProgram::Builder narrow;
      narrow.store(1, narrow.load(0, reducer.accumulator_type), result_type);
      lanes_.push_back({lanes_.size(), states.add(tile_ * kStateBytes), std::move(narrow).build()});
      narrow_bytes = std::max(narrow_bytes, lanes_.back().narrow.memory_bytes(tile_));
    }
    states_bytes_ = states.bytes();
    states_at_ = own.add(states_bytes_);
    narrow_at_ = own.add(narrow_bytes);
  }

  void map_tiles(std::byte* const* buffers, std::byte* own, std::int64_t first,
                 std::int64_t last) const {
    auto* views = reinterpret_cast<View*>(own);
    if (nest_.is_copy) {
      for (std::int64_t tile = first; tile < last; ++tile) {
        const auto [rows, columns] = tiling_.locate(tile, buffers, views);
        copy_view(nest_.streams[0].element_bytes, views[0], views[1], rows, columns);
      }
      return;
    }
    const TileProgram::Runner runner(nest_.program, own + program_at_, tile_);
    for (std::int64_t tile = first; tile < last; ++tile) {
      const auto [rows, columns] = tiling_.locate(tile, buffers, views);
      records_.unpack(views, own, columns);
      runner.run(views, rows, columns);
      records_.pack(own, columns);
    }
  }

  [[nodiscard]] View* result_views(std::byte* own) const {
    return reinterpret_cast<View*>(own) + tiling_.views() - lanes_.size();
  }

  Fold locate_fold(std::int64_t tile, std::byte* const* buffers, std::byte* own) const {
    const auto [rows, columns] = tiling_.locate(tile, buffers, reinterpret_cast<View*>(own));
    const View& results = *result_views(own);
    return {rows, columns, results.row_stride != 0, results.column_stride != 0};
  }

  // Reduces one part of the tiles of one group of results into `states`.
  void accumulate(std::int64_t group, std::int64_t part, std::byte* const* buffers, std::byte* own,
                  std::byte* states) const {
    const TileProgram::Runner runner(nest_.program, own + program_at_, tile_);
    const auto compute = [&](std::int64_t index) {
      const Fold fold = locate_fold(group * tiling_.tiles_per_result() + index, buffers, own);
      runner.run(reinterpret_cast<View*>(own), fold.rows, fold.columns);
      return fold;
    };
    Fold fold = compute(0);
    for_lanes([&](const Reducer& reducer, const Lane& lane) {
      reducer.begin(states + lane.state_at, runner.kept(lane.index), fold);
    });
    const std::int64_t last = tiling_.tiles_per_result() * (part + 1) / parts_;
    for (std::int64_t index = tiling_.tiles_per_result() * part / parts_; index < last; ++index) {
      poll_interrupt();
      if (index > 0) fold = compute(index);
      for_lanes([&](const Reducer& reducer, const Lane& lane) {
        reducer.add(states + lane.state_at, runner.kept(lane.index), fold);
      });
    }
  }

  // `states` holds those of each part of the group in turn.
  void finish(std::int64_t group, std::byte* const* buffers, std::byte* own,
              std::byte* states) const {
    const Fold fold = locate_fold(group * tiling_.tiles_per_result(), buffers, own);
    const View* results = result_views(own);
    for_lanes([&](const Reducer& reducer, const Lane& lane) {
      std::byte* state = states + lane.state_at;
      for (std::int64_t part = 1; part < parts_; ++part) {
        reducer.merge(state, state + part * states_bytes_, fold);
      }
      reducer.finish(state, reduced_count_, fold);
      const std::array views = {View{state, fold.result_columns()}, *results++};
      TileProgram::Runner(lane.narrow, own + narrow_at_, tile_)
          .run(views.data(), fold.result_rows(), fold.result_columns());
    });
  }

  void reduce(std::byte* const* buffers, std::byte* scratch) const {
    std::byte* shared = scratch + threads_ * thread_bytes_;
    parallel_for(
        threads_, groups_ * parts_, [&](int thread, std::int64_t first, std::int64_t last) {
          std::byte* own = scratch + thread * thread_bytes_;
          for (std::int64_t task = first; task < last; ++task) {
            std::byte* states = parts_ == 1 ? own + states_at_ : shared + task * states_bytes_;
            accumulate(task / parts_, task % parts_, buffers, own, states);
            if (parts_ == 1) finish(task, buffers, own, states);
          }
        });
    for (std::int64_t group = 0; parts_ > 1 && group < groups_; ++group) {
      finish(group, buffers, scratch, shared + group * parts_ * states_bytes_);
    }
  }

  template <class Visit>
  void for_lanes(const Visit& visit) const {
    for (std::size_t i = 0; i < lanes_.size(); ++i) visit(nest_.reductions[i].reducer, lanes_[i]);
  }

  [[nodiscard]] std::int64_t count_reduced() const {
    std::int64_t count = 1;
    for (std::size_t axis = 0; axis < nest_.extents.size(); ++axis) {
      if (nest_.streams.back().access.strides[axis] == 0) count *= nest_.extents[axis];
    }
    return count;
  }

  LoopNest nest_;
  Tiling tiling_;
  std::int64_t tile_;
  int threads_;
  // A thread's scratch starts with its views.
  std::int64_t thread_bytes_ = 0;
  std::int64_t program_at_ = 0;
  RecordStaging records_;

  std::vector<Lane> lanes_;
  std::int64_t reduced_count_ = count_reduced();
  std::int64_t groups_ = 1;
  std::int64_t parts_ = 1;
  std::int64_t states_bytes_ = 0;
  std::int64_t states_at_ = 0;
  std::int64_t narrow_at_ = 0;
};

Step loops_step(LoopSchedule schedule, const Graph& graph, int threads) {
  ScratchLayout layout;
  layout.add_array<std::byte*>(graph.inputs().size() + graph.outputs().size() +
                               schedule.buffers.size());
  Extents offsets;
  std::int64_t held_bytes = kBytesPerOp * std::ssize(graph.nodes());
  for (const LoopSchedule::Buffer& buffer : schedule.buffers) {
    offsets.push_back(layout.add(buffer.bytes));
    if (buffer.is_computed) held_bytes += buffer.known->size_bytes();
  }
  std::vector<TiledNest> nests;
  std::int64_t nest_bytes = 0;
  int most_threads = 1;
  for (LoopNest& nest : schedule.nests) {
    const TiledNest& tiled = nests.emplace_back(std::move(nest), threads);
    nest_bytes = std::max(nest_bytes, tiled.scratch_bytes());
    most_threads = std::max(most_threads, tiled.threads());
  }
  const std::int64_t nest_at = layout.add(nest_bytes);
  return {"loops", absl::StrCat("nests=", nests.size(), " threads=", most_threads), layout.bytes(),
          [nests = std::move(nests), buffers = std::move(schedule.buffers), offsets,
           nest_at](const Frame& frame) {
            auto** addresses = reinterpret_cast<std::byte**>(frame.scratch);
            std::byte** next = frame.write_addresses(addresses);
            for (std::size_t i = 0; i < buffers.size(); ++i) {
              const std::optional<Tensor>& known = buffers[i].known;
              *next++ = known ? static_cast<std::byte*>(known->data()) : frame.scratch + offsets[i];
            }
            for (const TiledNest& nest : nests) nest.run(addresses, frame.scratch + nest_at);
          },
          held_bytes};
}

}  // namespace

Lowering lower_loops(Graph body) {
  return [graph = std::make_shared<Graph>(std::move(body))](const Sizes& sizes, int threads) {
    std::optional<LoopSchedule> schedule = schedule_loops(*graph, sizes);
    return schedule ? loops_step(std::move(*schedule), *graph, threads) : Step();
  };
}

}  // namespace fuseline::cpu
