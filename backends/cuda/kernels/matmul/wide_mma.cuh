// wgmma for any width in steps of 32, with both operands in shared memory.
#pragma once

#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/warpgroup.cuh"

namespace fuseline::ptx {

// clang-format off
#define FUSELINE_FIRST80 FUSELINE_FIRST64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define FUSELINE_FIRST96 FUSELINE_FIRST80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FUSELINE_FIRST112 FUSELINE_FIRST96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define FUSELINE_FIRST128 FUSELINE_FIRST112 \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FUSELINE_SUMS_TO16 FUSELINE_SUMS16(0)
#define FUSELINE_SUMS_TO32 FUSELINE_SUMS_TO16, FUSELINE_SUMS16(16)
#define FUSELINE_SUMS_TO48 FUSELINE_SUMS_TO32, FUSELINE_SUMS16(32)
#define FUSELINE_SUMS_TO64 FUSELINE_SUMS_TO48, FUSELINE_SUMS16(48)
#define FUSELINE_SUMS_TO80 FUSELINE_SUMS_TO64, FUSELINE_SUMS16(64)
#define FUSELINE_SUMS_TO96 FUSELINE_SUMS_TO80, FUSELINE_SUMS16(80)
#define FUSELINE_SUMS_TO112 FUSELINE_SUMS_TO96, FUSELINE_SUMS16(96)
#define FUSELINE_SUMS_TO128 FUSELINE_SUMS_TO112, FUSELINE_SUMS16(112)
// The last four arguments number the operands that follow the sums.
#define FUSELINE_WIDE_MMA(width, sums, a_at, b_at, keep_at, by_rows_at)                           \
  if constexpr (kWidth == width && cuda::kIsSame<Element, float>) {                               \
    FUSELINE_WGMMA("m64n" #width "k8", "tf32", "%" #keep_at,                                      \
        "{" FUSELINE_FIRST##sums "}, %" #a_at ", %" #b_at ", keep, 1, 1",                         \
        FUSELINE_SUMS_TO##sums : "l"(a), "l"(b), "r"(accumulate));                                \
  } else if constexpr (kWidth == width) {                                                         \
    FUSELINE_TYPED_WGMMA("m64n" #width "k16", "%" #keep_at,                                       \
        "{" FUSELINE_FIRST##sums "}, %" #a_at ", %" #b_at ", keep, 1, 1, 0, %" #by_rows_at,       \
        FUSELINE_SUMS_TO##sums : "l"(a), "l"(b), "r"(accumulate), "n"(int{kByRows}))              \
  }

// Starts d (+)= a * b for 64 rows, 32 bytes of depth, and kWidth columns. Under kByRows, which only
// 16-bit elements may have, the lines of `b` run along the columns. A float counts as TF32.
template <class Element, int kWidth, bool kByRows>
FUSELINE_PTX void wide_mma(float* d, unsigned long long a, unsigned long long b, int accumulate) {
  constexpr bool kBFloat16 = cuda::kIsSame<Element, cuda::BFloat16>;
  FUSELINE_WIDE_MMA(32, 16, 16, 17, 18, 19)
  FUSELINE_WIDE_MMA(64, 32, 32, 33, 34, 35)
  FUSELINE_WIDE_MMA(96, 48, 48, 49, 50, 51)
  FUSELINE_WIDE_MMA(128, 64, 64, 65, 66, 67)
  FUSELINE_WIDE_MMA(160, 80, 80, 81, 82, 83)
  FUSELINE_WIDE_MMA(192, 96, 96, 97, 98, 99)
  FUSELINE_WIDE_MMA(224, 112, 112, 113, 114, 115)
  FUSELINE_WIDE_MMA(256, 128, 128, 129, 130, 131)
}
// clang-format on

}  // namespace fuseline::ptx
