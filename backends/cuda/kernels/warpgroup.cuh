// The inline PTX of warpgroups, which needs sm_90a.
#pragma once

#include "backends/cuda/kernels/copy_engine.cuh"

namespace fuseline::ptx {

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

FUSELINE_PTX void begin_mma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FUSELINE_PTX void commit_mma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
FUSELINE_PTX void wait_for_mma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of `value`, which wgmma writes, ahead of the wait for it.
FUSELINE_PTX void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

FUSELINE_PTX void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class Value, int kCount>
FUSELINE_PTX void pin(Value (&values)[kCount]) {
#pragma unroll
  for (Value& value : values) pin(value);
}

// Describes an operand whose rows or columns are 128-byte lines of k, under the 128-byte swizzle.
FUSELINE_PTX unsigned long long swizzled_operand(SharedAddress address) {
  constexpr unsigned long long kEightLines = 1024 >> 4;
  return 1ULL << 62 | kEightLines << 32 | 1U << 16 | (address & 0x3FFFF) >> 4;
}

// What a step of 16 values of k adds to such a descriptor. A panel of lines holds four steps.
FUSELINE_PTX constexpr int step_offset(int step, int panel_bytes) {
  return (step / 4 * panel_bytes + step % 4 * 32) / 16;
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
#define FUSELINE_SUMS4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FUSELINE_SUMS16(i) \
  FUSELINE_SUMS4(i), FUSELINE_SUMS4(i + 4), FUSELINE_SUMS4(i + 8), FUSELINE_SUMS4(i + 12)
#define FUSELINE_FIRST16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FUSELINE_FIRST32 FUSELINE_FIRST16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FUSELINE_FIRST48 FUSELINE_FIRST32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FUSELINE_FIRST64 FUSELINE_FIRST48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FUSELINE_WGMMA(shape, type, keep, operands, ...)                                       \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " keep ", 0;\n"                           \
               "wgmma.mma_async.sync.aligned." shape ".f32." type "." type " " operands "; }"  \
               : __VA_ARGS__)
#define FUSELINE_TYPED_WGMMA(shape, ...)                           \
  if constexpr (kBFloat16) {                                       \
    FUSELINE_WGMMA(shape, "bf16", __VA_ARGS__);                    \
  } else {                                                         \
    FUSELINE_WGMMA(shape, "f16", __VA_ARGS__);                     \
  }

// Starts d (+)= a * b for 64 rows, 16 values of k, and 2 * kSums columns, with `a` in registers.
template <bool kBFloat16, int kSums>
FUSELINE_PTX void warpgroup_mma(float (&d)[kSums], const unsigned* a, unsigned long long b,
                                    int accumulate) {
  if constexpr (kSums == 16) {
    FUSELINE_TYPED_WGMMA("m64n32k16", "%21",
        "{" FUSELINE_FIRST16 "}, {%16, %17, %18, %19}, %20, keep, 1, 1, 0", FUSELINE_SUMS16(0)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulate))
  } else {
    static_assert(kSums == 32);
    FUSELINE_TYPED_WGMMA("m64n64k16", "%37",
        "{" FUSELINE_FIRST32 "}, {%32, %33, %34, %35}, %36, keep, 1, 1, 0",
        FUSELINE_SUMS16(0), FUSELINE_SUMS16(16)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulate))
  }
}

// The same, with `a` in shared memory.
template <bool kBFloat16, int kSums>
FUSELINE_PTX void warpgroup_mma(float (&d)[kSums], unsigned long long a, unsigned long long b,
                                    int accumulate) {
  if constexpr (kSums == 16) {
    FUSELINE_TYPED_WGMMA("m64n32k16", "%18", "{" FUSELINE_FIRST16 "}, %16, %17, keep, 1, 1, 0, 0",
        FUSELINE_SUMS16(0) : "l"(a), "l"(b), "r"(accumulate))
  } else if constexpr (kSums == 32) {
    FUSELINE_TYPED_WGMMA("m64n64k16", "%34", "{" FUSELINE_FIRST32 "}, %32, %33, keep, 1, 1, 0, 0",
        FUSELINE_SUMS16(0), FUSELINE_SUMS16(16) : "l"(a), "l"(b), "r"(accumulate))
  } else {
    static_assert(kSums == 64);
    FUSELINE_TYPED_WGMMA("m64n128k16", "%66", "{" FUSELINE_FIRST64 "}, %64, %65, keep, 1, 1, 0, 0",
        FUSELINE_SUMS16(0), FUSELINE_SUMS16(16), FUSELINE_SUMS16(32), FUSELINE_SUMS16(48)
        : "l"(a), "l"(b), "r"(accumulate))
  }
}

#define FUSELINE_FIRST12 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11"
#define FUSELINE_A_AND_B "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(1)

// Starts d += a * b like `warpgroup_mma`, where the lines of `b` run along n.
template <bool kBFloat16, int kSums>
FUSELINE_PTX void warpgroup_mma_by_rows(float* d, const unsigned* a, unsigned long long b) {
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

// Starts d += a * b for 256 columns, where both lie in shared memory with a line for each k.
template <bool kBFloat16>
FUSELINE_PTX void warpgroup_mma_across_lines(float (&d)[128], unsigned long long a,
                                             unsigned long long b) {
  FUSELINE_TYPED_WGMMA("m64n256k16", "%130", "{" FUSELINE_FIRST32
      ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43"
      ", %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55"
      ", %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67"
      ", %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
      ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91"
      ", %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103"
      ", %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115"
      ", %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
      "}, %128, %129, keep, 1, 1, 1, 1",
      FUSELINE_SUMS16(0), FUSELINE_SUMS16(16), FUSELINE_SUMS16(32), FUSELINE_SUMS16(48),
      FUSELINE_SUMS16(64), FUSELINE_SUMS16(80), FUSELINE_SUMS16(96), FUSELINE_SUMS16(112)
      : "l"(a), "l"(b), "r"(1))
}
// clang-format on

}  // namespace fuseline::ptx
