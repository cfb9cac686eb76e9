#include "backends/cpu/window/byte_convolution.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "graph/host_tensor.h"
#include "ops/contract.h"
#include "ops/movement.h"
#include "ops/shared_copy.h"
#include "ops/source.h"
#include "ops/window.h"
#include "passes/rewrite.h"
#include "passes/windows/integer_convolution.h"

namespace fuseline::cpu {
namespace {

constexpr std::int64_t kFewestByteFilters = 64;
constexpr std::int64_t kFewestByteChannels = 32;
constexpr std::int64_t kFewestByteTerms = 128;
constexpr std::int64_t kMostByteTerms = 1 << 15;  // No sum of so many leaves int32.
constexpr std::int64_t kMostByteTaps = 25;

// steps - zero_point, before their casts to float64.
struct Centered {
  explicit Centered(Value* value) : steps(value) {
    if (is_pointwise(value, PointwiseKind::kSub)) {
      steps = value->source(0);
      zero_point = value->source(1);
      while (zero_point->defined_by<Reshape>() != nullptr) zero_point = zero_point->source();
      if (zero_point->defined_by<Cast>() != nullptr) zero_point = zero_point->source();
    }
    if (steps->defined_by<Cast>() != nullptr) steps = steps->source();
  }

  // Whether they are bytes, with one zero point of the same range.
  [[nodiscard]] bool is_of_bytes() const {
    const ElementType type = steps->element();
    if (type != ElementType::kUInt8 && type != ElementType::kInt8) return false;
    if (zero_point == nullptr) return true;
    const std::optional<double> known = scalar_of(zero_point);
    if (!known) return zero_point->element() == type && element_count(zero_point->shape()) == 1;
    const double middle = type == ElementType::kUInt8 ? 128 : 0;
    return *known == std::round(*known) && *known >= middle - 128 && *known < middle + 128;
  }

  Value* steps;
  Value* zero_point = nullptr;
};

// A filter is a column of `matrix` plus its shift. If any has one, a last column of ones sums the
// patches.
struct ByteFilters {
  Tensor matrix;  // [taps x channels, filters]
  Extents shifts;
  Extents totals;
};

// Nothing unless each filter is constant whole numbers of a byte's range.
std::optional<ByteFilters> byte_filters(Value* weights) {
  const Centered parts(weights);
  const Tensor* steps = constant_of(parts.steps);
  const Tensor* zeros = parts.zero_point != nullptr ? constant_of(weights->source(1)) : nullptr;
  if (steps == nullptr || (zeros == nullptr && parts.zero_point != nullptr) ||
      parts.steps->shape() != weights->shape() ||
      (zeros != nullptr && zeros->size() != zeros->shape()[0])) {
    return std::nullopt;
  }
  const std::int64_t filters = steps->shape()[0];
  const std::int64_t channels = steps->shape()[1];
  const std::int64_t terms = steps->size() / filters;
  ByteFilters result;
  std::vector<std::int8_t> bytes;
  for (std::int64_t filter = 0; filter < filters; ++filter) {
    const double zero = zeros != nullptr ? real_at(*zeros, filter % zeros->size()) : 0;
    Extents values;
    for (std::int64_t i = 0; i < terms; ++i) {
      const double value = real_at(*steps, filter * terms + i) - zero;
      if (value != std::round(value) || std::abs(value) > 255) return std::nullopt;
      values.push_back(static_cast<std::int64_t>(value));
    }
    const auto [lowest, highest] = std::ranges::minmax(values);
    if (highest - lowest > 255) return std::nullopt;
    const std::int64_t shift = std::clamp<std::int64_t>(0, highest - 127, lowest + 128);
    result.shifts.push_back(shift);
    result.totals.push_back(std::reduce(values.begin(), values.end()));
    for (const std::int64_t value : values)
      bytes.push_back(static_cast<std::int8_t>(value - shift));
  }

  const std::int64_t columns = filters + (std::ranges::count(result.shifts, 0) < filters ? 1 : 0);
  bytes.resize(columns * terms, 1);
  const Tensor matrix = host_tensor(ElementType::kInt8, {terms, columns});
  const std::int64_t taps = terms / channels;
  std::ranges::transform(strided_offsets({taps, channels, columns}, {1, taps, terms}),
                         matrix.values<std::int8_t>().begin(),
                         [&](std::int64_t offset) { return bytes[offset]; });
  result.matrix = shared_copy(matrix);
  return result;
}

// The same range as int8.
Value* as_signed_bytes(Builder& builder, Value* x) {
  if (x->element() == ElementType::kInt8) return x;
  return builder.cast(builder.sub(x, builder.scalar(x->element(), 128)), ElementType::kInt8);
}

// [batch, spatial..., channels] -> [batch, windows..., taps x channels]
Value* gather_patches(Builder& builder, const Convolution& op, Value* x, Value* padding) {
  const int last = x->rank() - 1;
  Shape counts;
  for (int axis = 1; const Window& window : op.windows) {
    counts.push_back(window.count(x->shape()[axis]));
    const auto margin = [&](std::int64_t size) {
      Shape shape = x->shape();
      shape[axis] = size;
      return builder.broadcast(builder.with_rank(padding, x->rank()), shape);
    };
    Values parts = {x};
    if (window.pad_before > 0) parts.insert(parts.begin(), margin(window.pad_before));
    if (window.pad_after > 0) parts.push_back(margin(window.pad_after));
    x = builder.concat(std::move(parts), axis++);
  }
  std::vector<Value*> taps = {x};
  for (int axis = 1; axis < last; ++axis) {
    const Window& window = op.windows[axis - 1];
    for (Value* part : std::exchange(taps, {})) {
      for (std::int64_t tap = 0; tap < window.size; ++tap) {
        taps.push_back(
            builder.slice(part, axis, tap * window.dilation, counts[axis - 1], window.stride));
      }
    }
  }
  return builder.concat({taps.begin(), taps.end()}, last);
}

// The int32 sums, or null.
Value* convolve_as_byte_matmul(Builder& builder, const Value* sums) {
  constexpr ElementType kSum = ElementType::kInt32;
  const Convolution& op = *sums->defined_by<Convolution>();
  const Centered x(sums->source(0));
  const Tensor* known = constant_of(Centered(sums->source(1)).steps);
  if (op.groups != 1 || known == nullptr || !x.is_of_bytes() ||
      x.steps->shape() != sums->source(0)->shape()) {
    return nullptr;
  }
  const std::int64_t count = known->shape()[0];
  const std::int64_t channels = known->shape()[1];
  const std::int64_t taps = element_count(std::span(known->shape()).subspan(2));
  if (count < kFewestByteFilters || channels < kFewestByteChannels || taps > kMostByteTaps ||
      channels * taps < kFewestByteTerms || channels * taps > kMostByteTerms) {
    return nullptr;
  }
  const std::optional<ByteFilters> filters = byte_filters(sums->source(1));
  if (!filters) return nullptr;

  const ElementType type = x.steps->element();
  Value* zero = as_signed_bytes(builder, x.zero_point != nullptr
                                             ? builder.cast(builder.reshape(x.zero_point, {}), type)
                                             : builder.scalar(type, 0));
  const int last = sums->rank() - 1;
  std::vector<int> order(sums->rank());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  Value* patches = gather_patches(
      builder, op, builder.transpose(as_signed_bytes(builder, x.steps), order), zero);

  const std::string places = std::string("nxyz").substr(0, last);
  Contract product = {places + "k", "kf", places + "f"};
  product.result_type = kSum;
  Value* products = builder.emit(product, {patches, builder.constant(filters->matrix)});
  const auto by_filter = [&](const Extents& values) {
    return builder.constant(tensor_of_integers(kSum, {count}, values));
  };
  Value* result = builder.sub(builder.slice(products, last, 0, count),
                              builder.mul(builder.cast(zero, kSum), by_filter(filters->totals)));
  if (products->shape().back() != count) {
    result = builder.add(
        result, builder.mul(builder.slice(products, last, count, 1), by_filter(filters->shifts)));
  }
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, order.end() - 1, order.end());
  return builder.transpose(result, order);
}

Value* multiply_patches_at(Value* root, Builder& builder, PassContext& /*context*/) {
  const Value* sums = wide_convolution_at(root);
  Value* exact = sums != nullptr ? convolve_as_byte_matmul(builder, sums) : nullptr;
  return exact != nullptr ? builder.cast(exact, root->element()) : nullptr;
}

}  // namespace

void multiply_byte_patches(Graph& graph, PassContext& context) {
  apply_rules(std::array<Rule, 1>{multiply_patches_at}, graph, context);
}

}  // namespace fuseline::cpu
