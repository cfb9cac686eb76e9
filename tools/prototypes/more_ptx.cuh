// Inline PTX that the prototypes need beyond backends/cuda/kernels/ptx.cuh. All of it needs sm_90a.
#pragma once

#include "backends/cuda/kernels/ptx.cuh"

namespace fuseline::ptx {

// ---- Arithmetic

// a * b + c, clamped to [0, 1]. NaN gives 0.
FUSELINE_PTX float saturated_fma(float a, float b, float c) {
  float y;
  asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(y) : "f"(a), "f"(b), "f"(c));
  return y;
}

// These two work on pairs of float16, subnormal ones included.
FUSELINE_PTX unsigned fma_halves(unsigned a, unsigned b, unsigned c) {
  unsigned y;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(y) : "r"(a), "r"(b), "r"(c));
  return y;
}

FUSELINE_PTX unsigned multiply_halves(unsigned a, unsigned b) {
  unsigned y;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
  return y;
}

// The bits of `set` where `mask` is set, and those of `clear` elsewhere, in one instruction.
FUSELINE_PTX unsigned select_bits(unsigned mask, unsigned set, unsigned clear) {
  unsigned y;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(y) : "r"(set), "r"(mask), "r"(clear));
  return y;
}

// ---- Shared memory

FUSELINE_PTX float2 load_shared_pair(SharedAddress from) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(from) : "memory");
  return v;
}

// ---- The copy engine

FUSELINE_PTX void load_box(SharedAddress to, const TensorMap& map, const int (&at)[5],
                           SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier)
      : "memory");
}

// Starts a store, as a group of its own for `wait_for_stores`.
FUSELINE_PTX void store_box(const TensorMap& map, const int (&at)[5], SharedAddress from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(from)
      : "memory");
}

// ---- Warpgroups

// True in one lane of the warp, always the same.
FUSELINE_PTX bool is_elected() {
  unsigned elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, ~0; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
FUSELINE_PTX void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FUSELINE_PTX void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

FUSELINE_PTX void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class Value, int kCount>
FUSELINE_PTX void pin(Value (&values)[kCount]) {
#pragma unroll
  for (Value& value : values) pin(value);
}

// Describes an operand in swizzled lines of 32, 64 or 128 bytes. The low half of `place` is its
// address over 16. If the lines run along n, the high half is the way to the next panel, over 16.
template <int kLineBytes>
FUSELINE_PTX unsigned long long operand_in_lines(unsigned place) {
  constexpr unsigned long long kSwizzle = kLineBytes == 128 ? 1 : kLineBytes == 64 ? 2 : 3;
  constexpr unsigned long long kEightLines = 8 * kLineBytes / 16;
  return kSwizzle << 62 | kEightLines << 32 | place;
}

// clang-format off
#define FUSELINE_FIRST12 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11"
#define FUSELINE_A_AND_B "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(1)

// Starts d += a * b like `warpgroup_mma`, where the lines of `b` run along n.
template <bool kBFloat16, int kSums>
FUSELINE_PTX void warpgroup_product_by_rows(float* d, const unsigned* a, unsigned long long b) {
  if constexpr (kSums == 12) {
    FUSELINE_TYPED_WGMMA("m64n24k16", "%17",
        "{" FUSELINE_FIRST12 "}, {%12, %13, %14, %15}, %16, keep, 1, 1, 1",
        FUSELINE_SUMS4(0), FUSELINE_SUMS4(4), FUSELINE_SUMS4(8) : FUSELINE_A_AND_B)
  } else if constexpr (kSums == 20) {
    FUSELINE_TYPED_WGMMA("m64n40k16", "%25",
        "{" FUSELINE_FIRST16 ", %16, %17, %18, %19}, {%20, %21, %22, %23}, %24, keep, 1, 1, 1",
        FUSELINE_SUMS16(0), FUSELINE_SUMS4(16) : FUSELINE_A_AND_B)
  } else if constexpr (kSums == 32) {
    FUSELINE_TYPED_WGMMA("m64n64k16", "%37",
        "{" FUSELINE_FIRST32 "}, {%32, %33, %34, %35}, %36, keep, 1, 1, 1",
        FUSELINE_SUMS16(0), FUSELINE_SUMS16(16) : FUSELINE_A_AND_B)
  } else {
    static_assert(kSums == 36);
    FUSELINE_TYPED_WGMMA("m64n72k16", "%41",
        "{" FUSELINE_FIRST32 ", %32, %33, %34, %35}, {%36, %37, %38, %39}, %40, keep, 1, 1, 1",
        FUSELINE_SUMS16(0), FUSELINE_SUMS16(16), FUSELINE_SUMS4(32) : FUSELINE_A_AND_B)
  }
}
// clang-format on

}  // namespace fuseline::ptx
