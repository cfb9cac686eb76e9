// A recurrent layer. The input matmul is taken for many steps at once; each
// step then takes the state matmul and the gates.
//
// Threads take whole directions or shares of the batch where there are enough of them. Otherwise
// they share a wide layer's hidden units, so that each keeps its part of the weights in its own
// cache, and go through the steps together.
#include "ops/recurrent.h"

#include <algorithm>
#include <memory>

#include "backends/cpu/kernels/cells.h"
#include "backends/cpu/kernels/denormals.h"
#include "backends/cpu/lowering.h"
#include "backends/cpu/recurrent/recurrent_weights.h"
#include "backends/cpu/threads/parallel.h"
#include "graph/interrupt.h"

namespace fuseline::cpu {
namespace {

constexpr std::int64_t kHoistedRows = 120;  // Their sums wait in the cache.
constexpr std::int64_t kUnitsPerShare = 64;
constexpr std::int64_t kWorkPerPhase = 250'000;  // For each thread.

// The least share of the batch that is worth a thread. Each share reads all of the state weights at
// every step, which takes more rows to hide the larger they are and the faster the arithmetic is.
std::int64_t fewest_sequences(const RecurrentLayer& layer) {
  const std::int64_t cheap_weights = panel_width() > kVectorFloats ? 128 << 10 : 512 << 10;
  return layer.units * layer.width <= cheap_weights ? 4 : 12;
}

struct RecurrentPlan {
  RecurrentPlan(const RecurrentLayer& layer, std::int64_t step_count, std::int64_t batch_size,
                int available)
      : steps(step_count), batch(batch_size) {
    const int sides = layer.op.directions();
    const std::int64_t depth = layer.units + layer.inputs;
    const std::int64_t loads = std::max<std::int64_t>(batch, 4) * layer.width;
    threads = threads_for(static_cast<double>(loads * depth) * sides * steps, available);
    batch_shares =
        std::clamp<std::int64_t>(batch / fewest_sequences(layer), 1, ceil_div(threads, sides));
    const std::int64_t team =
        std::min({std::int64_t{std::min(threads, kMostShares)}, layer.padded / kUnitsPerShare,
                  loads * layer.units / kWorkPerPhase});
    shares_units = team > sides * batch_shares;
    if (shares_units) batch_shares = 1;
    threads = static_cast<int>(
        shares_units ? team : std::min<std::int64_t>(threads, sides * batch_shares));

    const std::int64_t rows = ceil_div(batch, batch_shares);
    hoisted_steps = std::min(steps, ceil_div(kHoistedRows, rows));
    ScratchLayout layout;
    layout.add_floats(hoisted_steps * rows * layer.width);
    inputs_at = layout.add_floats(batch_shares > 1 ? hoisted_steps * rows * layer.inputs : 0);
    state_sums_at = layout.add_floats(rows * layer.width);
    for (std::int64_t& at : states_at) at = layout.add_floats(rows * layer.padded);
    sweep_bytes = layout.bytes();
    weights_at = sweep_bytes * (shares_units ? 1 : threads);
  }

  std::int64_t steps;
  std::int64_t batch;
  int threads;
  std::int64_t batch_shares;
  bool shares_units;
  std::int64_t hoisted_steps;
  // A sweep's scratch starts with the input sums.
  std::int64_t inputs_at;
  std::int64_t state_sums_at;
  std::array<std::int64_t, 4> states_at;
  std::int64_t sweep_bytes;
  std::int64_t weights_at;  // After the sweeps.
};

struct IndexRange {
  std::int64_t first;
  std::int64_t last;

  [[nodiscard]] std::int64_t size() const { return last - first; }
};

// The walk through time for one direction, some sequences and some units. Its phases are the
// loading of the states, and then one for each state matmul. Each needs the one before it to be
// complete for all units. What passes from one to the next is in the scratch.
class Sweep {
 public:
  Sweep(const RecurrentLayer& layer, const RecurrentPlan& plan, const Frame& frame,
        const LayerWeights& weights, std::byte* scratch, int side, IndexRange rows,
        IndexRange units)
      : layer_(layer),
        op_(layer.op),
        weights_(weights[side]),
        gates_(layer.gates[side]),
        plan_(plan),
        frame_(frame),
        side_(side),
        rows_(rows),
        units_(units),
        real_units_(std::min(units.last, layer.units) - units.first),
        input_sums_(floats_at(scratch, 0)),
        inputs_(floats_at(scratch, plan.inputs_at)),
        state_sums_(floats_at(scratch, plan.state_sums_at)),
        hidden_{floats_at(scratch, plan.states_at[0]), floats_at(scratch, plan.states_at[1])},
        reset_(floats_at(scratch, plan.states_at[2])),
        cell_state_(floats_at(scratch, plan.states_at[3])) {}

  static std::int64_t phases(const RecurrentLayer& layer, const RecurrentPlan& plan) {
    return 1 + plan.steps * (layer.op.resets_first() ? 2 : 1);
  }

  void run(IndexRange phases) const {
    const FlushDenormals flush;
    for (std::int64_t phase = phases.first; phase < phases.last; ++phase) {
      poll_interrupt();
      if (phase == 0) {
        load_state(0, hidden_[0]);
        if (op_.cell == Cell::kLstm) load_state(1, cell_state_);
      } else if (!op_.resets_first()) {
        advance(phase - 1);
      } else if (phase % 2 == 1) {
        reset(phase / 2);
      } else {
        advance(phase / 2 - 1);
      }
    }
  }

 private:
  [[nodiscard]] std::int64_t length_of(std::int64_t row) const {
    if (!op_.has_lengths) return plan_.steps;
    return frame_.operand<std::int32_t>(frame_.operands.size() - 1)[rows_.first + row];
  }
  // Where this sweep's units start, in a state in the scratch and in one outside.
  [[nodiscard]] std::int64_t inner_at(std::int64_t row) const {
    return row * layer_.padded + units_.first;
  }
  [[nodiscard]] std::int64_t outer_at(std::int64_t row) const {
    return (side_ * plan_.batch + rows_.first + row) * layer_.units + units_.first;
  }

  void load_state(int index, float* state) const {
    for (std::int64_t row = 0; row < rows_.size(); ++row) {
      std::fill_n(state + inner_at(row), units_.size(), 0);
      if (length_of(row) <= 0) continue;
      std::copy_n(frame_.operand<float>(Recurrent::kHidden + index) + outer_at(row), real_units_,
                  state + inner_at(row));
    }
  }

  void store_state(int index, const float* state) const {
    for (std::int64_t row = 0; row < rows_.size(); ++row) {
      std::copy_n(state + inner_at(row), real_units_,
                  frame_.result<float>(Recurrent::kFinalHidden + index) + outer_at(row));
    }
  }

  void multiply_gates(const WeightMatrix& weights, IndexRange gates, Rows<const float> lhs,
                      std::int64_t rows, const float* bias, float* sums) const {
    if (!weights.is_packed()) {
      for (std::int64_t gate = gates.first; gate < gates.last; ++gate) {
        const std::int64_t at = gate * layer_.padded;
        layer_.gate_of(weights, gate)
            .multiply_columns(lhs, rows, {bias + at, 0}, {sums + at, layer_.width}, units_.first,
                              units_.first + real_units_);
      }
      return;
    }
    const std::int64_t at_once = units_.size() == layer_.padded ? gates.size() : 1;
    for (std::int64_t gate = gates.first; gate < gates.last; gate += at_once) {
      weights.multiply_columns(lhs, rows, {bias, 0}, {sums, layer_.width},
                               gate * layer_.padded + units_.first,
                               (gate + at_once - 1) * layer_.padded + units_.last);
    }
  }

  // The steps whose input matmuls are taken together with that of `step`.
  [[nodiscard]] IndexRange hoisted_with(std::int64_t step) const {
    const std::int64_t first = step - step % plan_.hoisted_steps;
    return {first, std::min(first + plan_.hoisted_steps, plan_.steps)};
  }
  [[nodiscard]] std::int64_t time_of(std::int64_t step) const {
    return op_.is_reversed(side_) ? plan_.steps - 1 - step : step;
  }
  [[nodiscard]] std::int64_t earliest_time(IndexRange steps) const {
    return std::min(time_of(steps.first), time_of(steps.last - 1));
  }
  [[nodiscard]] const float* input_sums_of(std::int64_t step) const {
    const std::int64_t offset = time_of(step) - earliest_time(hoisted_with(step));
    return input_sums_ + offset * rows_.size() * layer_.width;
  }

  void multiply_inputs_if_due(std::int64_t step) const {
    const IndexRange steps = hoisted_with(step);
    if (step != steps.first) return;
    const std::int64_t depth = layer_.inputs;
    float* x = frame_.operand<float>(Recurrent::kInput) +
               (earliest_time(steps) * plan_.batch + rows_.first) * depth;
    if (plan_.batch_shares > 1) {  // A share of the batch is not dense from one step to the next.
      copy_view(sizeof(float), {x, plan_.batch * depth}, {inputs_, rows_.size() * depth},
                steps.size(), rows_.size() * depth);
      x = inputs_;
    }
    multiply_gates(weights_.input, {0, gate_count(op_.cell)}, {x, depth},
                   steps.size() * rows_.size(), weights_.biases, input_sums_);
  }

  void multiply_state(IndexRange gates, const float* state) const {
    multiply_gates(weights_.state, gates, {state, layer_.padded}, rows_.size(),
                   weights_.biases + layer_.width, state_sums_);
  }

  [[nodiscard]] CellStep cell_of(std::int64_t row, const float* input_sums, const float* hidden,
                                 float* result) const {
    const std::int64_t sums_at = row * layer_.width + units_.first;
    return {.op = op_,
            .functions = gates_.functions,
            .has_usual_gates = gates_.are_usual,
            .units = real_units_,
            .gate_stride = layer_.padded,
            .input_sums = input_sums + sums_at,
            .state_sums = state_sums_ + sums_at,
            .peepholes = op_.has_peepholes ? weights_.peepholes + units_.first : nullptr,
            .hidden = hidden + inner_at(row),
            .cell_state = cell_state_ + inner_at(row),
            .result = result + inner_at(row)};
  }

  void reset(std::int64_t step) const {
    multiply_inputs_if_due(step);
    const float* hidden = hidden_[step % 2];
    multiply_state({0, 2}, hidden);
    const float* input_sums = input_sums_of(step);
    for (std::int64_t row = 0; row < rows_.size(); ++row) {
      reset_hidden(cell_of(row, input_sums, hidden, reset_));
    }
  }

  void advance(std::int64_t step) const {
    const float* hidden = hidden_[step % 2];
    float* next = hidden_[1 - step % 2];
    if (op_.resets_first()) {
      multiply_state({2, 3}, reset_);
    } else {
      multiply_inputs_if_due(step);
      multiply_state({0, gate_count(op_.cell)}, hidden);
    }
    const std::int64_t time = time_of(step);
    const float* input_sums = input_sums_of(step);
    for (std::int64_t row = 0; row < rows_.size(); ++row) {
      const std::int64_t frame = time * plan_.batch + rows_.first + row;
      float* sequence = frame_.result<float>(Recurrent::kSequence) +
                        (frame * op_.directions() + side_) * layer_.units + units_.first;
      if (time < length_of(row)) {
        advance_cell(cell_of(row, input_sums, hidden, next));
        std::copy_n(next + inner_at(row), real_units_, sequence);
      } else {
        std::copy_n(hidden + inner_at(row), units_.size(), next + inner_at(row));
        std::fill_n(sequence, real_units_, 0);
      }
    }
    if (step + 1 < plan_.steps) return;
    store_state(0, next);
    if (op_.cell == Cell::kLstm) store_state(1, cell_state_);
  }

  const RecurrentLayer& layer_;
  const Recurrent& op_;
  const DirectionWeights& weights_;
  const DirectionGates& gates_;
  const RecurrentPlan& plan_;
  const Frame& frame_;
  int side_;
  IndexRange rows_;
  IndexRange units_;
  std::int64_t real_units_;  // Less the padding.
  float* input_sums_;
  float* inputs_;
  float* state_sums_;
  std::array<float*, 2> hidden_;  // Before the even steps, and before the odd ones.
  float* reset_;
  float* cell_state_;
};

void run_sharing_units(const RecurrentLayer& layer, const RecurrentPlan& plan, const Frame& frame,
                       const LayerWeights& weights) {
  const std::int64_t blocks = ceil_div(layer.padded, kUnitsPerShare);
  const auto boundary = [&](int share) {
    return std::min(layer.padded, blocks * share / plan.threads * kUnitsPerShare);
  };
  for (int side = 0; side < layer.op.directions(); ++side) {
    parallel_phases(plan.threads, Sweep::phases(layer, plan), [&](std::int64_t phase, int share) {
      const IndexRange units = {boundary(share), boundary(share + 1)};
      Sweep(layer, plan, frame, weights, frame.scratch, side, {0, plan.batch}, units)
          .run({phase, phase + 1});
    });
  }
}

void run_apart(const RecurrentLayer& layer, const RecurrentPlan& plan, const Frame& frame,
               const LayerWeights& weights) {
  const std::int64_t shares = plan.batch_shares;
  parallel_for(plan.threads, layer.op.directions() * shares,
               [&](int thread, std::int64_t first, std::int64_t last) {
                 for (std::int64_t task = first; task < last; ++task) {
                   const IndexRange rows = {plan.batch * (task % shares) / shares,
                                            plan.batch * (task % shares + 1) / shares};
                   Sweep(layer, plan, frame, weights, frame.scratch + thread * plan.sweep_bytes,
                         static_cast<int>(task / shares), rows, {0, layer.padded})
                       .run({0, Sweep::phases(layer, plan)});
                 }
               });
}

}  // namespace

Lowering lower_recurrent(const Node& node) {
  if (!is_static(node.operand(Recurrent::kInputWeights)->shape()) ||
      !is_static(node.operand(Recurrent::kStateWeights)->shape()) ||
      element_count(node.operand(Recurrent::kInputWeights)->shape()) == 0) {
    return {};
  }
  return [&node, layer = std::make_shared<const RecurrentLayer>(node)](const Sizes& sizes,
                                                                       int threads) {
    const Extents x = evaluate(node.operand(Recurrent::kInput)->shape(), sizes);
    const RecurrentPlan plan(*layer, x[0], x[1], threads);
    const auto run = plan.shares_units ? run_sharing_units : run_apart;
    return Step{
        "recurrent",
        absl::StrCat(plan.steps, " steps of ", plan.batch, "x", layer->units,
                     " threads=", plan.threads, plan.shares_units ? " sharing units" : ""),
        plan.weights_at + layer->scratch_bytes(plan.steps * plan.batch),
        [layer, plan, run](const Frame& frame) {
          if (layer->op.has_lengths) {
            require_lengths_within(
                std::span(frame.operand<std::int32_t>(frame.operands.size() - 1), plan.batch),
                plan.steps);
          }
          run(*layer, plan, frame,
              layer->weights(frame, floats_at(frame.scratch, plan.weights_at),
                             plan.steps * plan.batch, plan.threads));
        }};
  };
}

}  // namespace fuseline::cpu
