#include "ops/fourier.h"

#include <complex>
#include <numbers>

#include "graph/host_tensor.h"
#include "graph/interrupt.h"
#include "ops/builder.h"

namespace fuseline {
namespace {

// The transform as a real matrix, from the parts of the samples to those of the results.
class FourierMatrix {
 public:
  FourierMatrix(const Fourier& op, std::int64_t parts) : op_(op), parts_(parts), roots_(op.points) {
    const double turn = (op.is_inverse ? 2 : -2) * std::numbers::pi;
    for (std::int64_t i = 0; i < op.points; ++i) {
      roots_[i] = std::polar(1.0, turn * static_cast<double>(i) / static_cast<double>(op.points));
    }
  }

  [[nodiscard]] double at(std::int64_t row, std::int64_t column) const {
    const std::int64_t sample = row / parts_;
    std::complex<double> term = roots_[sample * (column / op_.result_parts()) % op_.points];
    if (row % parts_ == 1) term = {-term.imag(), term.real()};
    return weight(sample) * (column % op_.result_parts() == 0 ? term.real() : term.imag());
  }

 private:
  [[nodiscard]] double weight(std::int64_t sample) const {
    if (!op_.is_inverse) return 1;
    const bool has_mirror = op_.is_onesided && sample != 0 && 2 * sample != op_.points;
    return (has_mirror ? 2.0 : 1.0) / static_cast<double>(op_.points);
  }

  Fourier op_;
  std::int64_t parts_;
  std::vector<std::complex<double>> roots_;
};

}  // namespace

Extents Fourier::matrix_shape(const Type& operand) const {
  return {element_count(std::span(operand.shape).last(2)).constant(),
          result_size() * result_parts()};
}

std::string Fourier::attributes() const {
  return absl::StrCat(points, is_inverse ? " inverse" : "", is_onesided ? " onesided" : "");
}

Types Fourier::infer(const Types& operands) const {
  require_operand_count(operands, 1);
  require_axis(1, operands[0].rank());
  Type result = operands[0];
  const std::span<Dim> signal = std::span(result.shape).last(2);
  if (!is_real(result.element) || is_half(result.element) || (signal[1] != 1 && signal[1] != 2) ||
      signal[0].constant() > source_size()) {
    invalid(result.to_string(), " is no signal for a transform of ", points, " points");
  }
  signal[0] = result_size();
  signal[1] = result_parts();
  return {result};
}

void Fourier::evaluate(const Evaluation& evaluation) const {
  const Tensor& signals = evaluation.operands[0];
  const Tensor& result = evaluation.results[0];
  const FourierMatrix matrix(*this, signals.shape().back());
  const std::vector<double> values = reals_of(signals);
  const std::int64_t depth = element_count(std::span(signals.shape()).last(2));
  const std::int64_t width = result_size() * result_parts();
  for (std::int64_t i = 0, count = result.size(); i < count; ++i) {
    poll_interrupt();
    double sum = 0;
    for (std::int64_t k = 0; k < depth; ++k) {
      sum += values[i / width * depth + k] * matrix.at(k, i % width);
    }
    set_real(result, i, sum);
  }
}

Values Fourier::expand(Builder& builder, const Values& operands) const {
  Value* x = operands[0];
  const Extents sides = matrix_shape(x->type());
  const FourierMatrix matrix(*this, x->shape().back().constant());
  const Tensor stored = host_tensor(x->element(), sides);
  for (std::int64_t row = 0; row < sides[0]; ++row) {
    for (std::int64_t column = 0; column < sides[1]; ++column) {
      set_real(stored, row * sides[1] + column, matrix.at(row, column));
    }
  }
  Shape rows(x->shape().begin(), x->shape().end() - 1);
  rows.back() = sides[0];
  return {builder.reshape(builder.project(builder.reshape(x, rows), builder.constant(stored)),
                          infer({x->type()})[0].shape)};
}

}  // namespace fuseline
