#include "tools/conformance/compare.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_format.h"
#include "graph/host_tensor.h"

namespace fuseline {
namespace {

constexpr double kMismatch = std::numeric_limits<double>::infinity();

double element_error(const Tensor& actual, const Tensor& expected, std::int64_t i, bool allow_nan) {
  if (!is_real(expected.type())) {
    return integer_at(actual, i) == integer_at(expected, i) ? 0 : kMismatch;
  }
  const double a = real_at(actual, i);
  const double e = real_at(expected, i);
  if (a == e || (allow_nan && std::isnan(a) && std::isnan(e))) return 0;
  return std::isfinite(a) && std::isfinite(e) ? std::abs(a - e) : kMismatch;
}

double largest_finite_magnitude(const Tensor& tensor) {
  double largest = 0;
  for (std::int64_t i = 0, size = tensor.size(); i < size; ++i) {
    if (const double value = real_at(tensor, i); std::isfinite(value)) {
      largest = std::max(largest, std::abs(value));
    }
  }
  return largest;
}

std::string describe_element(const Tensor& tensor, std::int64_t i) {
  return is_real(tensor.type()) ? absl::StrFormat("%.7g", real_at(tensor, i))
                                : absl::StrCat(integer_at(tensor, i));
}

Extents coordinates_at(std::int64_t index, const Extents& shape) {
  Extents coordinates = dense_strides(shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    coordinates[axis] = index / coordinates[axis] % shape[axis];
  }
  return coordinates;
}

Comparison compare_tensor(const Tensor& actual, const Tensor& expected,
                          const Tolerance& tolerance) {
  if (type_of(actual) != type_of(expected)) {
    return {kMismatch, absl::StrCat("is ", type_of(actual).to_string(), ", expected ",
                                    type_of(expected).to_string())};
  }
  const double scale = largest_finite_magnitude(expected);
  const double share = tolerance.share(expected.type());
  double worst = 0;
  std::int64_t worst_at = 0;
  std::int64_t wrong = 0;
  for (std::int64_t i = 0, size = expected.size(); i < size; ++i) {
    const double error = element_error(actual, expected, i, tolerance.allow_nan);
    if (error > share * scale) ++wrong;
    if (error > worst) std::tie(worst, worst_at) = std::pair(error, i);
  }
  Comparison result = {.error = worst == 0 ? 0 : worst / scale};
  if (wrong == 0) return result;
  result.fault = absl::StrCat("has ", describe_element(actual, worst_at), " at ",
                              to_string(coordinates_at(worst_at, expected.shape())), ", expected ",
                              describe_element(expected, worst_at), "; ", wrong, " of ",
                              expected.size(), " elements are wrong");
  if (std::isnan(real_at(expected, worst_at))) result.fault += " (NaN never passes)";
  if (std::isfinite(result.error)) {
    absl::StrAppendFormat(&result.fault, " (error %.2e, tolerance %.0e)", result.error, share);
  }
  return result;
}

}  // namespace

double Tolerance::share(ElementType type) const {
  const double general = fast ? 1e-2 : 1e-4;
  if (type == ElementType::kFloat16) return std::max(general, 2e-3);
  return type == ElementType::kBFloat16 ? 2e-2 : general;
}

Comparison compare(const Tensors& actual, const Tensors& expected, const Tolerance& tolerance) {
  Comparison all;
  for (const auto& [name, tensor] : expected) {
    const auto found = actual.find(name);
    const Comparison one = found == actual.end() ? Comparison{kMismatch, "is missing"}
                                                 : compare_tensor(found->second, tensor, tolerance);
    all.error = std::max(all.error, one.error);
    if (all.fault.empty() && !one.fault.empty()) {
      all.fault = absl::StrCat("output '", name, "' ", one.fault);
    }
  }
  return all;
}

bool has_nan(const Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    for (std::int64_t i = 0, size = tensor.size(); i < size; ++i) {
      if (std::isnan(real_at(tensor, i))) return true;
    }
  }
  return false;
}

}  // namespace fuseline
