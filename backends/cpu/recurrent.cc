// A recurrent layer with constant weights. The input product is taken for many steps at once; each
// step then takes the state product and the gates.
//
// Threads take whole directions or shares of the batch where there are enough of them. Otherwise
// they share a wide layer's hidden units, so that each keeps its part of the weights in its own
// cache, and meet at a barrier after every step.
#include "ops/recurrent.h"

#include <algorithm>
#include <memory>

#include "backends/cpu/denormals.h"
#include "backends/cpu/kernels/cells.h"
#include "backends/cpu/lowering.h"
#include "backends/cpu/packed_weights.h"
#include "backends/cpu/parallel.h"
#include "graph/host_tensor.h"
#include "ops/source.h"

namespace fuseline::cpu {
namespace {

constexpr std::int64_t kHoistedRows = 256;
constexpr std::int64_t kFewestSequences = 12;  // In a share of the batch.
constexpr std::int64_t kUnitsPerShare = 64;
constexpr std::int64_t kWorkPerBarrier = 250'000;  // For each thread.

// Direction `side` of a constant [directions, gates * units, ...], with each gate padded to
// `padded`.
Tensor padded_gates(const Value* constant, int side, std::int64_t units, std::int64_t padded) {
  const Tensor& tensor = *constant_of(constant);
  const std::int64_t gates = tensor.shape()[1] / units;
  const std::int64_t depth = tensor.shape().size() == 3 ? tensor.shape()[2] : 1;
  const Tensor result = host_tensor(ElementType::kFloat32, {gates * padded, depth});
  std::ranges::fill(result.values<float>(), 0);
  copy_view(sizeof(float),
            {tensor.values<float>().data() + side * gates * units * depth, units * depth},
            {result.data(), padded * depth}, gates, units * depth);
  return result;
}

PackedWeights packed_transpose(const Tensor& matrix) {
  return {{matrix.data(), 1, matrix.shape()[1]}, matrix.shape()[1], matrix.shape()[0]};
}

struct DirectionWeights {
  PackedWeights input;
  PackedWeights state;
  Tensor biases;  // Of the input product, then of the state product.
  Tensor peepholes;
  std::vector<GateFunction> functions;
};

struct RecurrentLayer {
  explicit RecurrentLayer(const Node& node)
      : op(*node.as<Recurrent>()),
        units(node.operand(Recurrent::kStateWeights)->shape()[2].constant()),
        padded(round_up(units, kVectorFloats)),
        width(padded * gate_count(op.cell)) {
    for (int side = 0; side < op.directions(); ++side) {
      const auto gates = [&](int operand) {
        return padded_gates(node.operand(operand), side, units, padded);
      };
      directions.push_back(
          {packed_transpose(gates(Recurrent::kInputWeights)),
           packed_transpose(gates(Recurrent::kStateWeights)), gates(Recurrent::kBias),
           op.has_peepholes ? gates(Recurrent::kPeepholes) : Tensor(), op.functions_of(side)});
    }
  }

  const Recurrent& op;
  std::int64_t units;
  std::int64_t padded;
  std::int64_t width;  // Of a row of sums.
  std::vector<DirectionWeights> directions;
};

struct RecurrentPlan {
  RecurrentPlan(const RecurrentLayer& layer, std::int64_t step_count, std::int64_t batch_size,
                int available)
      : steps(step_count), batch(batch_size) {
    const int sides = layer.op.directions();
    const std::int64_t depth = layer.units + layer.directions[0].input.depth();
    const std::int64_t loads = std::max<std::int64_t>(batch, 4) * layer.width;
    threads = threads_for(static_cast<double>(loads * depth) * sides * steps, available);
    batch_shares = std::clamp<std::int64_t>(batch / kFewestSequences, 1, ceil_div(threads, sides));
    const std::int64_t team = std::min({std::int64_t{threads}, layer.padded / kUnitsPerShare,
                                        loads * layer.units / kWorkPerBarrier});
    shares_units = team > sides * batch_shares;
    if (shares_units) batch_shares = 1;
    threads = static_cast<int>(
        shares_units ? team : std::min<std::int64_t>(threads, sides * batch_shares));

    const std::int64_t rows = ceil_div(batch, batch_shares);
    // A share of the batch is not dense from one step to the next.
    hoisted_steps = batch_shares > 1 ? 1 : std::min(steps, ceil_div(kHoistedRows, batch));
    ScratchLayout layout;
    layout.add_floats(hoisted_steps * rows * layer.width);
    state_sums_at = layout.add_floats(rows * layer.width);
    for (std::int64_t& at : states_at) at = layout.add_floats(rows * layer.padded);
    sweep_bytes = layout.bytes();
  }

  std::int64_t steps;
  std::int64_t batch;
  int threads;
  std::int64_t batch_shares;
  bool shares_units;
  std::int64_t hoisted_steps;
  // A sweep's scratch starts with the input sums.
  std::int64_t state_sums_at;
  std::array<std::int64_t, 4> states_at;
  std::int64_t sweep_bytes;
};

struct IndexRange {
  std::int64_t first;
  std::int64_t last;

  [[nodiscard]] std::int64_t size() const { return last - first; }
};

// One thread's walk through time, for one direction, some sequences and some units.
class Sweep {
 public:
  Sweep(const RecurrentLayer& layer, const RecurrentPlan& plan, const Frame& frame,
        std::byte* scratch, int side, IndexRange rows, IndexRange units)
      : layer_(layer),
        op_(layer.op),
        weights_(layer.directions[side]),
        plan_(plan),
        frame_(frame),
        side_(side),
        rows_(rows),
        units_(units),
        real_units_(std::min(units.last, layer.units) - units.first),
        input_sums_(floats_at(scratch, 0)),
        state_sums_(floats_at(scratch, plan.state_sums_at)),
        hidden_(floats_at(scratch, plan.states_at[0])),
        next_(floats_at(scratch, plan.states_at[1])),
        reset_(floats_at(scratch, plan.states_at[2])),
        cell_state_(floats_at(scratch, plan.states_at[3])) {}

  void run() {
    const FlushDenormals flush;
    load_state(0, hidden_);
    if (op_.cell == Cell::kLstm) load_state(1, cell_state_);
    meet();
    const bool is_reversed = op_.is_reversed(side_);
    for (std::int64_t done = 0; done < plan_.steps; done += plan_.hoisted_steps) {
      const std::int64_t count = std::min(plan_.hoisted_steps, plan_.steps - done);
      const std::int64_t earliest = is_reversed ? plan_.steps - done - count : done;
      multiply_inputs(earliest, count);
      for (std::int64_t i = 0; i < count; ++i) {
        const std::int64_t offset = is_reversed ? count - 1 - i : i;
        step(earliest + offset, input_sums_ + offset * rows_.size() * layer_.width);
      }
    }
    store_state(0, hidden_);
    if (op_.cell == Cell::kLstm) store_state(1, cell_state_);
    meet();
  }

 private:
  void meet() const {
    if (plan_.shares_units) {
#pragma omp barrier
    }
  }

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

  void multiply_gates(const PackedWeights& weights, IndexRange gates, Rows<const float> lhs,
                      std::int64_t rows, const float* bias, float* sums) const {
    const std::int64_t at_once = units_.size() == layer_.padded ? gates.size() : 1;
    for (std::int64_t gate = gates.first; gate < gates.last; gate += at_once) {
      weights.multiply_columns(lhs, rows, {bias, 0}, {sums, layer_.width},
                               gate * layer_.padded + units_.first,
                               (gate + at_once - 1) * layer_.padded + units_.last);
    }
  }

  void multiply_inputs(std::int64_t time, std::int64_t count) const {
    const std::int64_t depth = weights_.input.depth();
    const float* x = frame_.operand<float>(Recurrent::kInput);
    multiply_gates(weights_.input, {0, gate_count(op_.cell)},
                   {x + (time * plan_.batch + rows_.first) * depth, depth}, count * rows_.size(),
                   static_cast<const float*>(weights_.biases.data()), input_sums_);
  }

  void multiply_state(IndexRange gates, const float* state) const {
    multiply_gates(weights_.state, gates, {state, layer_.padded}, rows_.size(),
                   static_cast<const float*>(weights_.biases.data()) + layer_.width, state_sums_);
  }

  [[nodiscard]] CellStep cell_of(std::int64_t row, const float* input_sums, float* result) const {
    const std::int64_t sums_at = row * layer_.width + units_.first;
    const auto* peepholes = static_cast<const float*>(weights_.peepholes.data());
    return {.op = op_,
            .functions = weights_.functions,
            .units = real_units_,
            .gate_stride = layer_.padded,
            .input_sums = input_sums + sums_at,
            .state_sums = state_sums_ + sums_at,
            .peepholes = op_.has_peepholes ? peepholes + units_.first : nullptr,
            .hidden = hidden_ + inner_at(row),
            .cell_state = cell_state_ + inner_at(row),
            .result = result + inner_at(row)};
  }

  void step(std::int64_t time, const float* input_sums) {
    if (op_.cell == Cell::kGru && !op_.linear_before_reset) {
      multiply_state({0, 2}, hidden_);
      for (std::int64_t row = 0; row < rows_.size(); ++row) {
        reset_hidden(cell_of(row, input_sums, reset_));
      }
      meet();
      multiply_state({2, 3}, reset_);
    } else {
      multiply_state({0, gate_count(op_.cell)}, hidden_);
    }
    for (std::int64_t row = 0; row < rows_.size(); ++row) {
      const std::int64_t frame = time * plan_.batch + rows_.first + row;
      float* sequence = frame_.result<float>(Recurrent::kSequence) +
                        (frame * op_.directions() + side_) * layer_.units + units_.first;
      if (time < length_of(row)) {
        advance_cell(cell_of(row, input_sums, next_));
        std::copy_n(next_ + inner_at(row), real_units_, sequence);
      } else {
        std::copy_n(hidden_ + inner_at(row), units_.size(), next_ + inner_at(row));
        std::fill_n(sequence, real_units_, 0);
      }
    }
    std::swap(hidden_, next_);
    meet();
  }

  const RecurrentLayer& layer_;
  const Recurrent& op_;
  const DirectionWeights& weights_;
  const RecurrentPlan& plan_;
  const Frame& frame_;
  int side_;
  IndexRange rows_;
  IndexRange units_;
  std::int64_t real_units_;  // Less the padding.
  float* input_sums_;
  float* state_sums_;
  float* hidden_;
  float* next_;
  float* reset_;
  float* cell_state_;
};

void run_sharing_units(const RecurrentLayer& layer, const RecurrentPlan& plan, const Frame& frame) {
#pragma omp parallel num_threads(plan.threads)
  {
    const std::int64_t shares = ceil_div(layer.padded, kUnitsPerShare);
    const auto boundary = [&](int thread) {
      return std::min(layer.padded, shares * thread / omp_get_num_threads() * kUnitsPerShare);
    };
    const IndexRange units = {boundary(omp_get_thread_num()), boundary(omp_get_thread_num() + 1)};
    for (int side = 0; side < layer.op.directions(); ++side) {
      Sweep(layer, plan, frame, frame.scratch, side, {0, plan.batch}, units).run();
    }
  }
}

void run_apart(const RecurrentLayer& layer, const RecurrentPlan& plan, const Frame& frame) {
  const std::int64_t shares = plan.batch_shares;
  parallel_for(plan.threads, layer.op.directions() * shares,
               [&](int thread, std::int64_t first, std::int64_t last) {
                 for (std::int64_t task = first; task < last; ++task) {
                   const IndexRange rows = {plan.batch * (task % shares) / shares,
                                            plan.batch * (task % shares + 1) / shares};
                   Sweep(layer, plan, frame, frame.scratch + thread * plan.sweep_bytes,
                         static_cast<int>(task / shares), rows, {0, layer.padded})
                       .run();
                 }
               });
}

}  // namespace

Lowering lower_recurrent(const Node& node, int threads) {
  const auto is_known = [&](int operand) {
    const Tensor* constant = constant_of(node.operand(operand));
    return constant != nullptr && constant->size() > 0;
  };
  if (!is_known(Recurrent::kInputWeights) || !is_known(Recurrent::kStateWeights) ||
      !is_known(Recurrent::kBias) ||
      (node.as<Recurrent>()->has_peepholes && !is_known(Recurrent::kPeepholes))) {
    return {};
  }
  return [&node, layer = std::make_shared<const RecurrentLayer>(node),
          threads](const Sizes& sizes) {
    const Extents x = evaluate(node.operand(Recurrent::kInput)->shape(), sizes);
    const RecurrentPlan plan(*layer, x[0], x[1], threads);
    const auto run = plan.shares_units ? run_sharing_units : run_apart;
    return Step{"recurrent",
                absl::StrCat(plan.steps, " steps of ", plan.batch, "x", layer->units,
                             " threads=", plan.threads, plan.shares_units ? " sharing units" : ""),
                plan.sweep_bytes * (plan.shares_units ? 1 : plan.threads),
                [layer, plan, run](const Frame& frame) { run(*layer, plan, frame); }};
  };
}

}  // namespace fuseline::cpu
