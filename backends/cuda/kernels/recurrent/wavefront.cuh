// A stack of recurrent layers as a wavefront, on Hopper.
//
// Tiles    A cluster runs one direction of one layer for up to 4 tiles of 8 sequences, which take
//          turns. Each block owns 32 hidden units and keeps their weights on chip.
// Warps    0-3 (wavefront_states.cuh) multiply the state, run the cell, and send the new state to
//          every block of the cluster. 4-7 (wavefront_inputs.cuh) run ahead of them: they fetch the
//          layer's input and multiply it.
// Barriers Each of a tile's two state buffers has an mbarrier that counts the bytes sent to it. A
//          buffer is free again without saying so: whoever has all of step t knows that every warp
//          has read step t - 1. Input warp w hands its sums to state warp w through one slot, with
//          an mbarrier for each of full and empty.
//
// A layer's output reaches the next layer through L2, and has room for every step, so a producer
// never waits for its consumer. Clusters take their jobs by ticket, producers first, so a cluster
// waits only for one that has started, however few fit on the GPU at once.
#pragma once

#include "backends/cuda/kernels/cluster.cuh"
#include "backends/cuda/kernels/recurrent/wavefront_inputs.cuh"
#include "backends/cuda/kernels/recurrent/wavefront_states.cuh"

namespace fuseline::cuda::recurrent {

// Argument `index` of the others. An array indexed at run time would live in local memory.
template <class T, class... Rest>
__device__ __forceinline__ T pick(int index, T first, Rest... rest) {
  ((first = --index == 0 ? rest : first), ...);
  return first;
}

// Returns the cluster's ticket, once every block of it can be sent to.
template <class Config>
__device__ __forceinline__ int join_cluster(uint32_t* counter,
                                            typename Job<Config>::Shared& shared) {
  if (threadIdx.x < 2 * kMaxTiles) {
    ptx::init_barrier(ptx::shared_address(&shared.arrived[threadIdx.x / 2][threadIdx.x % 2]), 1);
    ptx::publish_barriers();
  }
  if (threadIdx.x < kRoleWarps) {
    ptx::init_barrier(ptx::shared_address(&shared.sums_full[threadIdx.x]), 32);
    ptx::init_barrier(ptx::shared_address(&shared.sums_empty[threadIdx.x]), 32);
  }
  constexpr bool kTakesTicket = Config::kLayers > 1;
  if (kTakesTicket && threadIdx.x == 32 && ptx::cluster_rank() == 0) {
    shared.ticket = atomicAdd(counter, 1) - kAwaited;
  }
  ptx::sync_cluster();
  return kTakesTicket ? ptx::load_in_cluster(ptx::in_block(ptx::shared_address(&shared.ticket), 0))
                      : blockIdx.x / Job<Config>::kBlocks;
}

// `states_of(layer)` gives a layer's States.
template <class Config, class StatesOf>
__device__ __forceinline__ void run_wavefront(const typename Job<Config>::Arguments& arguments,
                                              StatesOf states_of) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<typename Job<Config>::Shared*>(memory);
  const Job<Config> job(arguments, shared, join_cluster<Config>(arguments.ticket, shared));
  if (threadIdx.x < kRoleThreads) {
    StateWarps<Config>(job).run(states_of(job.layer));
  } else {
    InputWarps<Config>(job).run();
  }
  // No block may leave before the others have read its ticket.
  ptx::signal_cluster();
  ptx::wait_for_cluster();
}

}  // namespace fuseline::cuda::recurrent
