// The warps of the wavefront kernel that carry the recurrence. The time of a step is the time from
// `wait_phase` to the last send plus the state's journey, so all else is done outside that stretch.
#pragma once

#include "backends/cuda/kernels/cluster.cuh"
#include "backends/cuda/kernels/recurrent/wavefront_job.cuh"

namespace fuseline::cuda::recurrent {

template <class Config>
class StateWarps {
 public:
  using Element = typename Config::Element;

  __device__ explicit StateWarps(const Job<Config>& job)
      : job_(job),
        batch_(job.batch),
        shared_(job.shared),
        weights_(job.arguments.state_weights.fragments, job.matrix_index(),
                 job.shared.state_weights, job.warp),
        weight_scale_(job.arguments.state_weights.scales[job.scale_index()]) {
    // Each block starts with its neighbour, so that no block is sent to by all at once.
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) receivers_[i] = ptx::opaque((job.block + i + 1) % kBlocks);
  }

  __device__ __forceinline__ void run(const States<Element>& states) const {
    for (int tile = 0; tile < job_.tiles; ++tile) load_states(states, tile);
    ptx::sync_threads(kStateWarps, kRoleThreads);
    take_turns();
    // The last state shows that every block has read the initial one, which the final one may
    // overwrite, and that nothing more is on its way to this block.
    for (int tile = 0; tile < job_.tiles; ++tile) {
      if (batch_.steps > 0) ptx::wait_phase(arrived({batch_.steps, tile}), phase_of(batch_.steps));
      store_states(states, tile);
      if (Config::kHeadWidth > 0 && is_last_layer()) apply_head(tile);
    }
  }

 private:
  static constexpr Cell kCell = Config::kCell;
  static constexpr int kHidden = Config::kHidden;
  static constexpr int kUnits = Config::kUnits;
  static constexpr int kParts = Config::kParts;
  static constexpr int kBlocks = Job<Config>::kBlocks;
  static constexpr unsigned kPartBytes = kUnits * sizeof(uint4);

  // What a turn makes: the thread's two new hidden states, and their parts as they were sent.
  struct Outcome {
    float hidden[2];
    uint32_t sent[kParts];
  };

  // Where the thread's word of a state goes in each block of the cluster.
  struct Destinations {
    ptx::SharedAddress words[kBlocks];
    ptx::SharedAddress barriers[kBlocks];
  };

  __device__ bool is_last_layer() const { return job_.layer == Config::kLayers - 1; }

  // The buffer of the state that `turn` starts from, its barrier, and that barrier's phase.
  __device__ ptx::SharedAddress buffer(Turn turn) const {
    return ptx::shared_address(shared_.states[turn.tile][turn.step & 1]);
  }
  __device__ ptx::SharedAddress arrived(Turn turn) const {
    return ptx::shared_address(&shared_.arrived[turn.tile][turn.step & 1]);
  }
  // Step 0 gets the phase that a new barrier counts as ended.
  static __device__ unsigned phase_of(int step) { return (step - 1) >> 1 & 1; }

  __device__ Scale state_scale(const Row<kCell>& row, int step) const {
    return row.scale_before(step, batch_, job_.is_reversed());
  }

  __device__ void load_states(const States<Element>& states, int tile) const {
    const auto initial = [&](const Element* state, int column) {
      return InitialState(state, batch_, job_.side, job_.row_of(tile, column), kHidden);
    };
    const auto own = [&](const Element* state, int i) {
      return initial(state, job_.column + i)[job_.unit];
    };
    const float4 carried = {own(states.initial_hidden, 0), own(states.initial_cell, 0),
                            own(states.initial_hidden, 1), own(states.initial_cell, 1)};

    const int column = job_.thread / 16;
    const auto whole = initial(states.initial_hidden, column);
    float hidden[kUnits / 16];
    Row<kCell> row = {0, batch_.length(job_.row_of(tile, column))};
#pragma unroll
    for (int i = 0; i < kUnits / 16; ++i) {
      hidden[i] = whole[16 * i + job_.thread % 16];
      row.peak = fmaxf(row.peak, fabsf(hidden[i]));
    }
    row.peak = max_over_lanes<16>(row.peak);
#pragma unroll
    for (int i = 0; i < kParts * kUnits / 16; ++i) {
      uint4& unit = shared_.states[tile][0][i % kParts][16 * (i / kParts) + job_.thread % 16];
      reinterpret_cast<uint16_t*>(&unit)[column] =
          pack_part(i % kParts, hidden[i / kParts] * Scale(row.peak).up, 0);
    }
    shared_.carried[tile][job_.thread] = carried;
    if (job_.thread % 16 != 0) return;
    shared_.rows[tile][column] = row;
    if (!is_last_layer() && job_.block == 0) {
      float* to = job_.handed_scales(job_.layer) + tile * kTileRows + column;
      ptx::store_relaxed(reinterpret_cast<uint32_t*>(to),
                         __float_as_uint(row.running_scale().down));
    }
  }

  __device__ __forceinline__ void take_turns() const {
    constexpr int kWidth = Config::kDirections * kHidden;
    constexpr bool kBatchMajor = Config::kBatchMajorOutput;
    auto handed =
        job_.template walk_handed<uint32_t>(job_.layer, job_.block * kRoleThreads + job_.thread);
    auto output = job_.template walk_frames<kBatchMajor>(
        job_.arguments.output + job_.side * kHidden + job_.unit, kWidth, job_.column);
    const int64_t next_row = batch_.frame<kBatchMajor>(0, 1) * kWidth;
    const bool has_output =
        is_last_layer() && job_.arguments.output != nullptr && job_.unit < kHidden;
    const int output_rows = has_output ? batch_.rows : 0;

    for (Turn turn; turn.step < batch_.steps;) {
      const Outcome outcome = take_turn(turn);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (is_last_layer()) break;
        ptx::store_relaxed(handed.get() + part * 4 * kUnits, outcome.sent[part]);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (job_.row_of(turn.tile, job_.column + i) < output_rows) {
          output.get()[i * next_row] = narrow<Element>(outcome.hidden[i]);
        }
      }
      turn = job_.after(turn);
      handed.move_to(turn);
      output.move_to(turn);
    }
  }

  __device__ __forceinline__ Outcome take_turn(Turn turn) const {
    const Turn next = {turn.step + 1, turn.tile};
    if (job_.thread == 0) ptx::arrive_expecting(arrived(next), kParts * kPartBytes);
    float4& carried = shared_.carried[turn.tile][job_.thread];
    UnitState states[2] = {{carried.x, carried.y}, {carried.z, carried.w}};
    float4 down[2];
    float up[2];
    bool is_live[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Row<kCell> row = shared_.rows[turn.tile][job_.column + i];
      down[i] = weight_scale_ * state_scale(row, turn.step).down;
      up[i] = state_scale(row, next.step).up;
      is_live[i] =
          job_.time_of(turn.step) < row.length && (kHidden == kUnits || job_.unit < kHidden);
    }
    const Destinations destinations = destinations_of(next);
    const ptx::SharedAddress from = buffer(turn) + job_.lane * 16;

    ptx::wait_phase(job_.sums_full(), (turn.step * job_.tiles + turn.tile) & 1);
    const float4 inputs[2] = {shared_.sums[0][job_.thread], shared_.sums[1][job_.thread]};

    ptx::wait_phase(arrived(turn), phase_of(turn.step));
    float sums[4][2];
    weights_.multiply(
        [&](int pair, int part, uint32_t (&words)[4]) {
          ptx::load_matrices_transposed(words, from + part * kPartBytes + pair * 512);
        },
        sums);
    // Released only now, the input warp uses the tensor core while the new state travels.
    ptx::arrive(job_.sums_empty());

    Outcome outcome;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const UnitState moved = advance<kCell, kParts == 2>(
          states[i], inputs[i], {sums[0][i], sums[1][i], sums[2][i], sums[3][i]}, down[i]);
      states[i].hidden = is_live[i] ? moved.hidden : states[i].hidden;
      states[i].cell = is_live[i] ? moved.cell : states[i].cell;
      outcome.hidden[i] = is_live[i] ? moved.hidden : 0;
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      outcome.sent[part] = pack_part(part, states[0].hidden * up[0], states[1].hidden * up[1]);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        ptx::send_in_cluster(destinations.words[i] + part * kPartBytes, outcome.sent[part],
                             destinations.barriers[i]);
      }
    }
    carried = {states[0].hidden, states[0].cell, states[1].hidden, states[1].cell};
    return outcome;
  }

  __device__ __forceinline__ Destinations destinations_of(Turn turn) const {
    const ptx::SharedAddress word = buffer(turn) + 4 * (job_.block * kRoleThreads + job_.thread);
    Destinations all;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      all.words[i] = ptx::opaque(ptx::in_block(word, receivers_[i]));
      all.barriers[i] = ptx::opaque(ptx::in_block(arrived(turn), receivers_[i]));
    }
    return all;
  }

  __device__ void store_states(const States<Element>& states, int tile) const {
    const float4 carried = shared_.carried[tile][job_.thread];
    const int row = job_.row_of(tile, job_.column);
    store_final_state<kHidden>(states, batch_, job_.side, row, job_.unit, {carried.x, carried.y});
    store_final_state<kHidden>(states, batch_, job_.side, row + 1, job_.unit,
                               {carried.z, carried.w});
  }

  // A warp makes one column of the head from the last state sent, with four lanes for a sequence.
  __device__ void apply_head(int tile) const {
    const auto& state = shared_.states[tile][batch_.steps & 1];
    const int column = job_.lane / 4;
    const int64_t row = job_.row_of(tile, column);
    for (int index = 4 * job_.block + job_.warp; index < Config::kHeadWidth; index += 4 * kBlocks) {
      const float* weights = job_.arguments.head_weights + index * (kUnits + 1);
      const float bias = __ldg(weights + kUnits);
      float sum = 0;
#pragma unroll 64
      for (int i = 0; i < kUnits / 4; ++i) {
        const int unit = 4 * i + job_.lane % 4;
        const auto part = [&](int which) {
          return widen(reinterpret_cast<const Half*>(&state[which][unit])[column]);
        };
        sum = fmaf(__ldg(weights + unit),
                   kParts == 1 ? part(0) : join_parts(part(0), part(kParts - 1)), sum);
      }
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (job_.lane % 4 == 0 && row < batch_.rows) {
        job_.arguments.head[row * Config::kHeadWidth + index] =
            narrow<Element>(fmaf(sum, shared_.rows[tile][column].running_scale().down, bias));
      }
    }
  }

  const Job<Config>& job_;
  const Batch& batch_;
  typename Job<Config>::Shared& shared_;
  const typename Job<Config>::SquareWeights weights_;
  const float4 weight_scale_;
  unsigned receivers_[kBlocks];
};

}  // namespace fuseline::cuda::recurrent
