#include "backends/cpu/kernels/byte_panel.h"

#include <algorithm>
#include <array>

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/byte_panel.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using BlockRow = std::array<std::uint32_t, kBytePanelColumns>;

#if HWY_TARGET == HWY_SCALAR
constexpr int kBlockRows = 1;

// A vector of one lane cannot hold a pair.
template <int kRows>
void sum_block(const void* terms, const std::int8_t* rhs, std::int64_t pairs, BlockRow* to) {
  const auto* lhs = static_cast<const std::int16_t*>(terms);
  to->fill(0);
  for (std::int64_t pair = 0; pair < pairs; ++pair, lhs += 2) {
    for (std::uint32_t& sum : *to) {
      sum += lhs[0] * rhs[0] + lhs[1] * rhs[1];
      rhs += 2;
    }
  }
}
#else
// NEON keeps two vectors for each vector of sums.
constexpr int kBlockRows = HWY_ARCH_X86 ? 6 : 3;

template <int kRows>
void sum_block(const void* terms, const std::int8_t* rhs, std::int64_t pairs, BlockRow* to) {
  const auto* lhs = static_cast<const std::int16_t*>(terms);
  constexpr hn::CappedTag<std::int32_t, kBytePanelColumns> kSums;
  constexpr hn::Repartition<std::int16_t, decltype(kSums)> kTerms;
  constexpr hn::Rebind<std::int8_t, decltype(kTerms)> kBytes;
  constexpr std::int64_t kWidth = hn::MaxLanes(kSums);
  constexpr int kVectors = kBytePanelColumns / kWidth;
  decltype(hn::Zero(kSums)) sums[kRows][kVectors];
  decltype(hn::Zero(kSums)) others[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) sums[r][v] = others[r][v] = hn::Zero(kSums);
  }
  for (std::int64_t pair = 0; pair < pairs; ++pair, lhs += 2) {
    decltype(hn::Zero(kTerms)) weights[kVectors];
    for (int v = 0; v < kVectors; ++v, rhs += 2 * kWidth) {
      weights[v] = hn::PromoteTo(kTerms, hn::LoadU(kBytes, rhs));
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      std::int32_t both = 0;
      hwy::CopyBytes<sizeof(both)>(lhs + 2 * pairs * r, &both);
      const auto factors = hn::BitCast(kTerms, hn::Set(kSums, both));
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] =
            hn::ReorderWidenMulAccumulate(kSums, factors, weights[v], sums[r][v], others[r][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) {
      hn::StoreU(hn::RearrangeToOddPlusEven(sums[r][v], others[r][v]), kSums,
                 reinterpret_cast<std::int32_t*>(to[r].data()) + v * kWidth);
    }
  }
}
#endif

// Highway has no name for the multiplication of bytes.
#if HWY_TARGET == HWY_AVX2
template <int kRows>
void sum_unsigned_block(const void* terms, const std::int8_t* rhs, std::int64_t quads,
                        BlockRow* to) {
  const auto* lhs = static_cast<const std::int32_t*>(terms);
  const __m256i ones = _mm256_set1_epi16(1);
  __m256i sums[kRows][2] = {};
  for (std::int64_t quad = 0; quad < quads; ++quad, rhs += 4 * kBytePanelColumns) {
    __builtin_prefetch(rhs + 4 * kBytePanelColumns * quads, 0, 2);
    const auto* weights = reinterpret_cast<const __m256i_u*>(rhs);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const __m256i factors = _mm256_set1_epi32(lhs[r * quads + quad]);
      for (int v = 0; v < 2; ++v) {
        const __m256i pairs = _mm256_maddubs_epi16(factors, weights[v]);
        sums[r][v] = _mm256_add_epi32(sums[r][v], _mm256_madd_epi16(pairs, ones));
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < 2; ++v) reinterpret_cast<__m256i_u*>(to[r].data())[v] = sums[r][v];
  }
}
#endif

HWY_INLINE void store_row(const BlockRow& sums, const std::int32_t* start, std::int32_t* to,
                          std::int64_t columns) {
#pragma omp simd
  for (std::int64_t i = 0; i < columns; ++i) to[i] = static_cast<std::int32_t>(sums[i] + start[i]);
}

// `kBlocks` has a kernel for each count of rows.
template <auto... kBlocks>
void multiply_in_blocks(const BytePanelMatmul p) {
  constexpr std::array kTable = {kBlocks...};
  static constexpr std::array<std::int32_t, kBytePanelColumns> kZeros = {};
  for (std::int64_t row = 0; row < p.rows; row += std::ssize(kTable)) {
    const std::int64_t rows = std::min(std::ssize(kTable), p.rows - row);
    std::array<BlockRow, kTable.size()> sums;  // NOLINT(*-member-init): only written rows are read.
    kTable[rows - 1](static_cast<const std::int32_t*>(p.lhs) + p.groups * row, p.rhs, p.groups,
                     sums.data());
    for (std::int64_t r = 0; r < rows; ++r) {
      const std::int32_t* start =
          p.start != nullptr ? p.start + (row + r) * p.start_stride : kZeros.data();
      std::int32_t* to = p.result + (row + r) * p.result_stride;
      if (p.columns == kBytePanelColumns) {
        store_row(sums[r], start, to, kBytePanelColumns);
      } else {
        store_row(sums[r], start, to, p.columns);
      }
    }
  }
}

template <int... kIndex>
void multiply_widened(const BytePanelMatmul& p, std::integer_sequence<int, kIndex...> /*indices*/) {
  multiply_in_blocks<sum_block<kIndex + 1>...>(p);
}

}  // namespace

bool has_unsigned_blocks() { return HWY_TARGET == HWY_AVX2; }

void multiply_bytes(const BytePanelMatmul& p) {
#if HWY_TARGET == HWY_AVX2
  if (p.is_unsigned) {
    multiply_in_blocks<sum_unsigned_block<1>, sum_unsigned_block<2>, sum_unsigned_block<3>,
                       sum_unsigned_block<4>>(p);
    return;
  }
#endif
  multiply_widened(p, std::make_integer_sequence<int, kBlockRows>());
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(has_unsigned_blocks);
HWY_EXPORT(multiply_bytes);

bool multiplies_unsigned_bytes() { return HWY_DYNAMIC_DISPATCH(has_unsigned_blocks)(); }

void multiply_byte_panel(const BytePanelMatmul& matmul) {
  HWY_DYNAMIC_DISPATCH(multiply_bytes)(matmul);
}

}  // namespace fuseline::cpu
#endif
