#include "ops/fused/scaled.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "graph/host_tensor.h"

namespace fuseline {
namespace {

constexpr int kInfiniteExponent = 255;

Types scaled_type(const Types& operands, ElementType to) {
  require_operand_count(operands, 2);
  const Type& x = operands[0];
  const Type& exponents = operands[1];
  require_real(x);
  if (x.rank() == 0 || exponents.element != ElementType::kUInt8 || exponents.rank() != x.rank() ||
      !std::equal(x.shape.begin(), x.shape.end() - 1, exponents.shape.begin())) {
    invalid(exponents.to_string(), " is not the exponents of ", x.to_string());
  }
  return {{to, x.shape}};
}

void shift_blocks(const Evaluation& evaluation, int least, int direction) {
  const Tensor& x = evaluation.operands[0];
  const Tensor& exponents = evaluation.operands[1];
  const std::int64_t block = x.shape().back() / exponents.shape().back();
  for (std::int64_t i = 0, count = x.size(); i < count; ++i) {
    const int shift = block_shift(static_cast<int>(integer_at(exponents, i / block)), least);
    set_real(evaluation.results[0], i, std::ldexp(real_at(x, i), direction * shift));
  }
}

// One operand of a ScaledContract, whose lines are numbered through the batch.
class ScaledLines {
 public:
  ScaledLines(const ScaledContract& op, const Evaluation& evaluation, int side)
      : planes_(evaluation.operands[std::size_t{2} * side]),
        exponents_(evaluation.operands[std::size_t{2} * side + 1]),
        is_by_rows_(op.line_axis(side) < op.summed_axis(side)),
        lines_(exponents_.shape()[op.line_axis(side)]),
        length_(exponents_.shape()[op.summed_axis(side)]),
        blocks_(exponents_.shape().back()) {}

  [[nodiscard]] std::int64_t lines() const { return lines_; }
  [[nodiscard]] std::int64_t length() const { return length_; }

  [[nodiscard]] bool is_odd(std::int64_t line) const {
    std::int64_t faint = 0;
    std::int64_t filled = 0;
    double energy = 0;
    for (std::int64_t k = 0; k < length_; ++k) {
      const std::span<const std::uint8_t> row = exponents(line, k);
      const int highest = highest_finite(row) - kExponentBias;
      if (highest > kTopExponent) return true;
      energy += std::ldexp(1, 2 * (highest + 1 - ScaledContract::kLoudExponent));
      filled += std::ranges::max(row) > 0;
      faint += std::ranges::any_of(row, [](int exponent) {
        return exponent > 0 && exponent < kExponentBias + ScaledContract::kFaintExponent;
      });
    }
    return energy > static_cast<double>(length_) ||
           faint * ScaledContract::kRowsPerFaintRow > filled;
  }

  // These two are over 2^kTypicalExponent.
  [[nodiscard]] double bound(std::int64_t line, std::int64_t k) const {
    const int highest = highest_finite(exponents(line, k));
    return highest == 0
               ? 0
               : std::ldexp(1, highest + 1 - kExponentBias - ScaledContract::kTypicalExponent);
  }
  [[nodiscard]] double value(std::int64_t line, std::int64_t k, std::int64_t channel) const {
    const Extents& shape = planes_.shape();
    const std::int64_t plane = shape[shape.size() - 2] * shape.back();
    const std::int64_t within =
        is_by_rows_ ? line % lines_ * shape.back() + k : k * shape.back() + line % lines_;
    const int shift =
        block_shift(exponents(line, k)[channel / kScaledBlock], ScaledContract::kLeastExponent);
    return std::ldexp(
        real_at(planes_, channel * (planes_.size() / shape[0]) + line / lines_ * plane + within),
        -shift - ScaledContract::kTypicalExponent);
  }

 private:
  static int highest_finite(std::span<const std::uint8_t> row) {
    int highest = 0;
    for (const int exponent : row) {
      if (exponent != kInfiniteExponent) highest = std::max(highest, exponent);
    }
    return highest;
  }

  [[nodiscard]] std::span<const std::uint8_t> exponents(std::int64_t line, std::int64_t k) const {
    const std::int64_t row =
        is_by_rows_ ? line * length_ + k : (line / lines_ * length_ + k) * lines_ + line % lines_;
    return exponents_.values<std::uint8_t>().subspan(row * blocks_, blocks_);
  }

  const Tensor& planes_;
  const Tensor& exponents_;
  bool is_by_rows_;
  std::int64_t lines_;
  std::int64_t length_;
  std::int64_t blocks_;
};

}  // namespace

int block_shift(int exponent, int least) {
  if (exponent == kInfiniteExponent) return 0;
  const int power = exponent - kExponentBias;
  return std::min(std::clamp(power, least, kTopExponent) - power, kMostShift);
}

Types PeakExponents::infer(const Types& operands) const {
  require_operand_count(operands, 1);
  Shape shape = operands[0].shape;
  if (operands[0].element != ElementType::kFloat32 || shape.empty() ||
      !shape.back().is_multiple_of(block)) {
    invalid(operands[0].to_string(), " is not float32 in blocks of ", block);
  }
  shape.back() = shape.back().constant() / block;
  return {{ElementType::kUInt8, shape}};
}

void PeakExponents::evaluate(const Evaluation& evaluation) const {
  const std::span<const float> x = evaluation.operands[0].values<float>();
  for (std::int64_t i = 0; std::uint8_t& exponent : evaluation.results[0].values<std::uint8_t>()) {
    float peak = 0;
    for (const float value : x.subspan(block * i++, block)) peak = std::fmax(peak, std::abs(value));
    exponent = static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(peak) >> 23);
  }
}

Types ScaleToHalf::infer(const Types& operands) {
  return scaled_type(operands, ElementType::kFloat16);
}

void ScaleToHalf::evaluate(const Evaluation& evaluation) const {
  shift_blocks(evaluation, least, 1);
}

Types Unscale::infer(const Types& operands) { return scaled_type(operands, ElementType::kFloat32); }

void Unscale::evaluate(const Evaluation& evaluation) const { shift_blocks(evaluation, least, -1); }

Contract ScaledContract::ordinary_matmul(const Dim& length) const {
  static_assert(kUnitPerTerm * (1 << (2 * kTypicalExponent)) * (2 << kTopExponent) ==
                1 << (2 * kLoudExponent));
  Contract op = matmul;
  op.scale = std::ldexp(1 / kUnitPerTerm, -2 * kTypicalExponent);
  op.divisor = length;
  return op;
}

// The planes' letters start with the channels', which the exponents have last.
int ScaledContract::summed_axis(int side) const {
  return static_cast<int>((side == 0 ? matmul.lhs : matmul.rhs).find(matmul.summed())) - 1;
}

int ScaledContract::line_axis(int side) const {
  return 2 * static_cast<int>(matmul.lhs.size()) - 5 - summed_axis(side);
}

int ScaledContract::result_axis(int side) const {
  const std::string letter = side == 0 ? matmul.lhs_free() : matmul.rhs_free();
  return static_cast<int>(matmul.result.find(letter)) - 1;
}

Types ScaledContract::infer(const Types& operands) const {
  require_operand_count(operands, 4);
  Shape pairs = operands[1].shape;
  pairs.back() = 1;
  std::array<Shape, 2> lines = {pairs, pairs};
  for (const int side : {0, 1}) {
    const int axis = result_axis(side);
    pairs[axis] = lines[side][axis] = operands[2 * side + 1].shape[line_axis(side)];
    lines[1 - side][axis] = 1;
  }
  return {matmul.infer({operands[0], operands[2]})[0],
          {ElementType::kFloat32, pairs},
          {ElementType::kBool, lines[0]},
          {ElementType::kBool, lines[1]}};
}

void ScaledContract::evaluate(const Evaluation& evaluation) const {
  const auto& [operands, results, sizes] = evaluation;
  const std::array sides = {ScaledLines(*this, evaluation, 0), ScaledLines(*this, evaluation, 1)};
  const std::int64_t length = sides[0].length();
  ordinary_matmul(length).evaluate({std::array{operands[0], operands[2]}, results.first(1), sizes});
  for (const int side : {0, 1}) {
    for (std::int64_t line = 0; line < results[kOddLhs + side].size(); ++line) {
      set_integer(results[kOddLhs + side], line, sides[side].is_odd(line) ? 1 : 0);
    }
  }

  const Extents& pairs = results[kUnits].shape();
  const Extents pair_strides = dense_strides(pairs);
  Extents plane_strides = dense_strides(results[kSums].shape());
  std::ranges::rotate(plane_strides, plane_strides.begin() + 1);
  const Extents places = strided_offsets(pairs, plane_strides);
  for (std::int64_t pair = 0; pair < std::ssize(places); ++pair) {
    const auto line_of = [&](int side) {
      return pair / (sides[0].lines() * sides[1].lines()) * sides[side].lines() +
             pair / pair_strides[result_axis(side)] % sides[side].lines();
    };
    const std::int64_t i = line_of(0);
    const std::int64_t j = line_of(1);
    const auto summed = [&](const auto& term) {
      double sum = 0;
      for (std::int64_t k = 0; k < length; ++k) sum += term(k);
      return sum;
    };
    set_real(results[kUnits], pair, NAN);
    if (integer_at(results[kOddLhs], i) + integer_at(results[kOddRhs], j) == 0) continue;
    const double bound =
        summed([&](std::int64_t k) { return sides[0].bound(i, k) * sides[1].bound(j, k); });
    const double unit = std::max(std::ldexp(bound, -kTopExponent - 1), 0x1p-126);
    set_real(results[kUnits], pair, unit);
    for (std::int64_t c = 0; c < results[kSums].shape()[0]; ++c) {
      const double sum =
          summed([&](std::int64_t k) { return sides[0].value(i, k, c) * sides[1].value(j, k, c); });
      set_real(results[kSums], places[pair] + c * plane_strides.back(), sum / unit);
    }
  }
}

}  // namespace fuseline
