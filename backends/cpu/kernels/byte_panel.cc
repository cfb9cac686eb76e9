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

// Its sums wrap.
using BlockRow = std::array<std::uint32_t, kBytePanelColumns>;

#if HWY_TARGET == HWY_SCALAR
constexpr int kBlockRows = 1;

// A vector of one lane cannot hold a pair.
template <int kRows>
void sum_block(const std::int16_t* lhs, const std::int8_t* rhs, std::int64_t pairs, BlockRow* to) {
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
void sum_block(const std::int16_t* lhs, const std::int8_t* rhs, std::int64_t pairs, BlockRow* to) {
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

template <int... kIndex>
constexpr auto sum_table(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{&sum_block<kIndex + 1>...};
}

HWY_INLINE void store_row(const BlockRow& sums, std::int32_t* to, std::int64_t columns, bool adds) {
  for (std::int64_t i = 0; i < columns; ++i) {
    to[i] = static_cast<std::int32_t>(adds ? sums[i] + to[i] : sums[i]);
  }
}

}  // namespace

void multiply_bytes(const BytePanelMatmul& p) {
  static constexpr auto kBlocks = sum_table(std::make_integer_sequence<int, kBlockRows>());
  for (std::int64_t row = 0; row < p.rows; row += kBlockRows) {
    const std::int64_t rows = std::min<std::int64_t>(kBlockRows, p.rows - row);
    std::array<BlockRow, kBlockRows> sums;  // NOLINT(*-member-init): only written rows are read.
    kBlocks[rows - 1](p.lhs + 2 * p.pairs * row, p.rhs, p.pairs, sums.data());
    for (std::int64_t r = 0; r < rows; ++r) {
      std::int32_t* to = p.result + (row + r) * p.result_stride;
      if (p.columns == kBytePanelColumns) {
        store_row(sums[r], to, kBytePanelColumns, p.adds);
      } else {
        store_row(sums[r], to, p.columns, p.adds);
      }
    }
  }
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(multiply_bytes);

void multiply_byte_panel(const BytePanelMatmul& matmul) {
  HWY_DYNAMIC_DISPATCH(multiply_bytes)(matmul);
}

}  // namespace fuseline::cpu
#endif
