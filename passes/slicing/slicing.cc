#include "passes/slicing/slicing.h"

#include <bit>

#include "absl/strings/str_join.h"

namespace fuseline {

std::optional<Slicing> Slicing::finer(const Sizes& sizes) const {
  constexpr int kMostSlices = 32;
  if (count >= kMostSlices) return std::nullopt;
  Slicing next = {2 * count};
  for (const auto& [symbol, size] : sizes) {
    next.typical_sizes[symbol] = std::bit_floor(static_cast<std::uint64_t>(size));
  }
  return next;
}

std::string Slicing::key() const {
  return absl::StrCat(count, ";", absl::StrJoin(typical_sizes, ",", absl::PairFormatter("=")), ";");
}

}  // namespace fuseline
