// The inline PTX of the copy engine, which needs sm_90. A load counts its bytes on `barrier`.
#pragma once

#include "backends/cuda/kernels/ptx.cuh"

namespace fuseline::ptx {

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

FUSELINE_PTX void bulk_load(SharedAddress to, const void* from, unsigned bytes,
                            SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

FUSELINE_PTX void load_box(SharedAddress to, const TensorMap& map, int x, int y,
                           SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(barrier)
      : "memory");
}

// The same into both blocks of a cluster, each of which counts the bytes on its own barrier.
FUSELINE_PTX void load_box_for_pair(SharedAddress to, const TensorMap& map, int x, int y,
                                    SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"(short{3})
      : "memory");
}

// Has L2 fetch a box.
FUSELINE_PTX void prefetch_box(const TensorMap& map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x),
               "r"(y));
}

FUSELINE_PTX void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Starts a store, as a group of its own for `wait_for_stores`.
FUSELINE_PTX void store_box(const TensorMap& map, int x, int y, SharedAddress from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(x), "r"(y), "r"(from)
      : "memory");
}

// The same two for five axes.
FUSELINE_PTX void load_box(SharedAddress to, const TensorMap& map, const int (&at)[5],
                           SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier)
      : "memory");
}

FUSELINE_PTX void store_box(const TensorMap& map, const int (&at)[5], SharedAddress from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(from)
      : "memory");
}

// These two load to the same place in each of a cluster's blocks, and count on each one's barrier.
template <int kBlocks>
FUSELINE_PTX void bulk_load_for_all(SharedAddress to, const void* from, unsigned bytes,
                                    SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "h"(static_cast<unsigned short>((1 << kBlocks) - 1))
      : "memory");
}

template <int kBlocks>
FUSELINE_PTX void load_box_for_all(SharedAddress to, const TensorMap& map, const int (&at)[5],
                                   SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier),
      "h"(static_cast<unsigned short>((1 << kBlocks) - 1))
      : "memory");
}

// Waits until at most `kPending` of this thread's stores have yet to read their shared memory.
template <int kPending>
FUSELINE_PTX void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Orders this thread's writes to shared memory before later reads by the copy engine or by wgmma.
FUSELINE_PTX void fence_for_async_reads() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace fuseline::ptx
