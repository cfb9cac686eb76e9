// The inline PTX of clusters of blocks, which needs sm_90.
#pragma once

#include "backends/cuda/kernels/ptx.cuh"

namespace fuseline::ptx {

FUSELINE_PTX unsigned cluster_rank() {
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

FUSELINE_PTX void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The two halves of such a barrier. They order nothing but what `publish_barriers` has published.
FUSELINE_PTX void signal_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
FUSELINE_PTX void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of the cluster's block `rank`.
FUSELINE_PTX SharedAddress in_block(SharedAddress address, unsigned rank) {
  SharedAddress mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

FUSELINE_PTX unsigned load_in_cluster(SharedAddress from) {
  unsigned word;
  asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

FUSELINE_PTX void arrive_in_cluster(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

FUSELINE_PTX void store_in_cluster(SharedAddress to, float first, float second) {
  asm volatile("st.shared::cluster.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(first), "f"(second)
               : "memory");
}

// Stores in a block of the cluster, and counts the 4 bytes on a barrier of that block.
FUSELINE_PTX void send_in_cluster(SharedAddress to, unsigned word, SharedAddress barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to),
      "r"(word), "r"(barrier)
      : "memory");
}

}  // namespace fuseline::ptx
