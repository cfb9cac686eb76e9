// The instruction sets that the kernels are compiled for: AVX-512, AVX2, NEON, and SSE2 or plain
// C++. Comes before any header of Highway's.
#pragma once

// The kernels keep arrays of vectors, which SVE's sizeless types forbid. They are C arrays, because
// std::array's constructor is compiled for another target and cannot construct a NEON vector.
// The bits below HWY_AVX3 are its variants, of which each version of Highway has more.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | (HWY_AVX3 - 1) | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
