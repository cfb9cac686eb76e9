// Float32 values held in float16, under a power of two for each block of channels. The power
// follows from the block's own largest element, so any finite magnitude keeps its precision.
#pragma once

#include <cstdint>
#include <string>

#include "ops/contract.h"

namespace fuseline {

// Values that are stored have blocks of this many channels.
constexpr std::int64_t kScaledBlock = 32;
// Scaling leaves a block's peak under 2^(kTopExponent + 1), which is half of float16's limit.
constexpr int kTopExponent = 14;
constexpr int kExponentBias = 127;
constexpr int kMostShift = 100;

// The binary places by which a block is scaled up, given its biased exponent. That brings the
// exponent within [least, kTopExponent]. A block with an infinity is left alone.
int block_shift(int exponent, int least);

// float32 [..., C] -> uint8 [..., C / block]: the biased exponent of each block's largest
// magnitude. NaN does not count.
struct PeakExponents {
  std::int64_t block;

  static std::string name() { return "PeakExponents"; }
  [[nodiscard]] std::string attributes() const { return absl::StrCat("block=", block); }
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
  Values expand(Builder& builder, const Values& operands) const;
};

// (x, its PeakExponents) -> x scaled up, in float16.
struct ScaleToHalf {
  int least = kTopExponent;

  static std::string name() { return "ScaleToHalf"; }
  [[nodiscard]] std::string attributes() const { return absl::StrCat("least=", least); }
  static Types infer(const Types& operands);
  void evaluate(const Evaluation& evaluation) const;
  Values expand(Builder& builder, const Values& operands) const;
};

// (y, exponents) -> y scaled back, in float32. y is the result of ScaleToHalf or, where a block is
// a whole row, a matmul of that.
struct Unscale {
  int least = kTopExponent;

  static std::string name() { return "Unscale"; }
  [[nodiscard]] std::string attributes() const { return absl::StrCat("least=", least); }
  static Types infer(const Types& operands);
  void evaluate(const Evaluation& evaluation) const;
  Values expand(Builder& builder, const Values& operands) const;
};

// A pairwise contraction of scaled planes, whose sums are stored in float16.
//
// A library cannot apply a scale to each term, so most blocks must need none: the caller brings the
// values to about 2^kTypicalExponent, and scales them with kLeastExponent. Each line that is summed
// is then judged by its exponents. An ordinary line has no block that was scaled down, cannot
// overflow a sum, and has few rows that are faint. Two such lines are multiplied as they are
// stored. Any other pair is summed again from the true values, and gets a unit of its own.
//
//   operands  the planes of lhs and its exponents, and the same for rhs.
//   results   the planes of the sums; the unit of each pair, [..., R, S, 1], which is set only
//   where
//             one of its lines is odd; whether each line of lhs is odd, and each of rhs, as bools
//             that broadcast to the units.
//
// A stored sum times its unit is the true sum over 4^kTypicalExponent.
struct ScaledContract {
  enum Result : std::uint8_t { kSums, kUnits, kOddLhs, kOddRhs };

  static constexpr int kTypicalExponent = 9;
  static constexpr int kLeastExponent = -6;
  // A row is faint if a block that is not zero has an exponent under this.
  static constexpr int kFaintExponent = 3;
  static constexpr int kRowsPerFaintRow = 8;
  // The root mean square of an ordinary line's peaks is at most 2 to this power.
  static constexpr int kLoudExponent = 13;
  // The unit of two ordinary lines, over their length.
  static constexpr double kUnitPerTerm = 0x1p-7;

  Contract matmul;  // Of the planes, without a scale.

  // What is stored for two ordinary lines of this length.
  [[nodiscard]] Contract ordinary_matmul(const Dim& length) const;
  // The axis of a side's exponents along which a line runs, and the one that counts its lines.
  [[nodiscard]] int summed_axis(int side) const;
  [[nodiscard]] int line_axis(int side) const;
  // The axis of the units that counts a side's lines.
  [[nodiscard]] int result_axis(int side) const;

  static std::string name() { return "ScaledContract"; }
  [[nodiscard]] std::string attributes() const { return matmul.attributes(); }
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
  Values expand(Builder& builder, const Values& operands) const;
};

}  // namespace fuseline
