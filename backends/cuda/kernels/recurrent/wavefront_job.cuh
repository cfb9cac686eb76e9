// What both roles of the wavefront kernel know: its arguments, its shared memory, and which layer
// and sequences the cluster has.
#pragma once

#include "backends/cuda/kernels/recurrent/persistent.cuh"

namespace fuseline::cuda::recurrent {

constexpr int kRoleThreads = 128;
constexpr int kRoleWarps = kRoleThreads / 32;
constexpr int kMaxTiles = 4;

enum NamedBarrier { kStateWarps = 1, kInputWarps };

// One tile at one step.
struct Turn {
  int step = 0;
  int tile = 0;
};

// A pointer that follows the turns by one addition each, which keeps 64-bit matmuls out of loops
// whose every instruction is on the clock.
template <class T>
class Walk {
 public:
  __device__ Walk(T* start, int64_t step_stride, int64_t tile_stride, int tiles)
      : at_(start),
        to_next_tile_(tile_stride),
        to_next_step_(step_stride - (tiles - 1) * tile_stride) {}

  __device__ T* get() const { return at_; }
  // `turn` is the one after the last that the walk was at.
  __device__ void move_to(Turn turn) { at_ += turn.tile == 0 ? to_next_step_ : to_next_tile_; }

 private:
  T* at_;
  int64_t to_next_tile_;
  int64_t to_next_step_;
};

// `Config` gives Element, kCell, kLayers, kDirections, kReversed, kInputs, kHidden, kParts,
// kBatchMajorInput, kBatchMajorOutput, kHeadWidth, kSharedBytes, and
//   kUnits      the hidden size, padded to a multiple of 32;
//   kProjected  whether the first layer's input comes already multiplied;
//   kDepth      if it does not, its width, padded to a multiple of 32.
template <class Config>
struct Job {
  using Element = typename Config::Element;
  static constexpr int kUnits = Config::kUnits;
  static constexpr int kParts = Config::kParts;
  static constexpr int kBlocks = kUnits / 32;
  using SquareWeights = ResidentWeights<2, kUnits / 16, kParts>;
  using FirstWeights = ResidentWeights<2, Config::kDepth / 8, kParts, true>;

  // A tile's hidden state: for each unit, its 8 sequences in scaled float16.
  using State = uint4[kParts][kUnits];

  struct Arguments {
    const void* input;  // Elements, or with kProjected float [directions,gates,hidden] a frame.
    PackedWeights state_weights;
    const uint4* first_weights;   // For the input of the first layer,
    PackedWeights upper_weights;  // and of the others.
    const float4* biases;         // [layer,direction,unit]
    const float* head_weights;    // [kHeadWidth,kUnits + 1], the bias last.
    Element* head;
    // These three start as kAwaited.
    uint32_t* ticket;
    float* handed_scales;  // [layer,tile,8]
    State* handed;         // [layer,step,tile]
    int tiles;             // For each cluster.
    Element* output;       // May be null.
    Batch batch;
  };

  struct Shared {
    State states[kMaxTiles][2];
    union {
      State handed[2];
      uint4 first[2][kParts][kTileRows][Config::kDepth / 4 + 1];  // Padded against bank conflicts.
    } inputs;
    float4 sums[2][kRoleThreads];
    float4 carried[kMaxTiles][kRoleThreads];  // Each thread's two UnitStates.
    Row<Config::kCell> rows[kMaxTiles][kTileRows];
    float input_scales[kMaxTiles][kTileRows];
    uint64_t arrived[kMaxTiles][2];
    uint64_t sums_full[kRoleWarps];
    uint64_t sums_empty[kRoleWarps];
    uint32_t ticket;
    uint4 state_weights[4 * 32 * SquareWeights::kInShared + 1];
    union {
      uint4 first[4 * 32 * FirstWeights::kInShared + 1];
      uint4 upper[4 * 32 * SquareWeights::kInShared + 1];
    } input_weights;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);

  __device__ Job(const Arguments& arguments, Shared& shared, int ticket)
      : arguments(arguments),
        shared(shared),
        layer(ticket % Config::kLayers),
        side(ticket / Config::kLayers % Config::kDirections),
        first_tile(ticket / (Config::kLayers * Config::kDirections) * arguments.tiles) {}

  __device__ Turn after(Turn turn) const {
    return turn.tile + 1 < tiles ? Turn{turn.step, turn.tile + 1} : Turn{turn.step + 1, 0};
  }
  // The barriers of the warp's slot of sums. Each has a phase for every turn.
  __device__ ptx::SharedAddress sums_full() const {
    return ptx::shared_address(&shared.sums_full[warp]);
  }
  __device__ ptx::SharedAddress sums_empty() const {
    return ptx::shared_address(&shared.sums_empty[warp]);
  }
  __device__ bool is_reversed() const { return Config::kReversed || side == 1; }
  __device__ int time_of(int step) const { return is_reversed() ? batch.steps - 1 - step : step; }
  __device__ int row_of(int tile, int column) const {
    return (first_tile + tile) * kTileRows + column;
  }
  // Which of a PackedWeights' scales, and which of its matrices, counting layers from
  // `first_layer`.
  __device__ int scale_index(int first_layer = 0) const {
    return ((layer - first_layer) * Config::kDirections + side) * kUnits + unit;
  }
  __device__ int matrix_index(int first_layer = 0) const { return scale_index(first_layer) / 8; }

  // Through a sequence of `width` elements a frame, from the cluster's sequence `column`.
  template <bool kBatchMajor, class T>
  __device__ Walk<T> walk_frames(T* start, int width, int column) const {
    const int64_t step_stride = batch.frame<kBatchMajor>(is_reversed() ? -1 : 1, 0);
    return {start + batch.frame<kBatchMajor>(time_of(0), row_of(0, column)) * width,
            step_stride * width, batch.frame<kBatchMajor>(0, kTileRows) * width, tiles};
  }

  // Through element `index` of the states that layer `producer` hands on.
  template <class T>
  __device__ Walk<T> walk_handed(int producer, int index) const {
    constexpr int64_t kSize = sizeof(State) / sizeof(T);
    const int64_t first = int64_t{producer} * batch.steps * all_tiles + first_tile;
    return {reinterpret_cast<T*>(arguments.handed + first) + index, all_tiles * kSize, kSize,
            tiles};
  }
  __device__ float* handed_scales(int producer) const {
    return arguments.handed_scales + (int64_t{producer} * all_tiles + first_tile) * kTileRows;
  }

  const Arguments& arguments;
  Shared& shared;
  const int layer;
  const int side;
  const int first_tile;
  const Batch batch = arguments.batch;
  const int all_tiles = (batch.rows + kTileRows - 1) / kTileRows;
  const int tiles = min(arguments.tiles, all_tiles - first_tile);
  const unsigned block = blockIdx.x % kBlocks;
  const unsigned thread = threadIdx.x % kRoleThreads;  // This and the warp count within the role.
  const unsigned warp = thread / 32;
  const unsigned lane = thread % 32;
  const int unit = 32 * block + thread / 4;
  const int column = 2 * (thread % 4);  // The first of the thread's two sequences in a tile.
};

}  // namespace fuseline::cuda::recurrent
