#include "graph/host_tensor.h"

#include <sys/mman.h>

#include <cmath>
#include <cstdlib>
#include <limits>

namespace fuseline {
namespace {

constexpr std::int64_t kCacheLine = 64;
constexpr std::int64_t kHugePage = 2 << 20;

struct Float16 {
  std::uint16_t bits;
  explicit Float16(double value) : bits(float_to_float16(static_cast<float>(value))) {}
  explicit operator double() const { return float16_to_float(bits); }
};

struct BFloat16 {
  std::uint16_t bits;
  explicit BFloat16(double value) : bits(float_to_bfloat16(static_cast<float>(value))) {}
  explicit operator double() const { return bfloat16_to_float(bits); }
};

// Calls `visit` with a pointer to the tensor's data, typed as stored.
template <class Visit>
auto with_elements(const Tensor& tensor, Visit visit) {
  void* data = tensor.data();
  switch (tensor.type()) {
    case ElementType::kBool:
    case ElementType::kUInt8:
      return visit(static_cast<std::uint8_t*>(data));
    case ElementType::kInt8:
      return visit(static_cast<std::int8_t*>(data));
    case ElementType::kInt16:
      return visit(static_cast<std::int16_t*>(data));
    case ElementType::kInt32:
      return visit(static_cast<std::int32_t*>(data));
    case ElementType::kInt64:
      return visit(static_cast<std::int64_t*>(data));
    case ElementType::kUInt16:
      return visit(static_cast<std::uint16_t*>(data));
    case ElementType::kUInt32:
      return visit(static_cast<std::uint32_t*>(data));
    case ElementType::kUInt64:
      return visit(static_cast<std::uint64_t*>(data));
    case ElementType::kFloat16:
      return visit(static_cast<Float16*>(data));
    case ElementType::kBFloat16:
      return visit(static_cast<BFloat16*>(data));
    case ElementType::kFloat32:
      return visit(static_cast<float*>(data));
    case ElementType::kFloat64:
      return visit(static_cast<double*>(data));
  }
  internal_error("a tensor has no valid element type");
}

template <class To>
To from_real(double value) {
  if constexpr (std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<double>(Limits::min())) return Limits::min();
    if (value >= static_cast<double>(Limits::max())) return Limits::max();
  }
  return static_cast<To>(value);
}

}  // namespace

Tensor Tensor::borrow(ElementType type, std::vector<std::int64_t> shape, void* data, Device device,
                      std::shared_ptr<void> owner) {
  Tensor tensor;
  tensor.type_ = type;
  tensor.device_ = device;
  tensor.shape_ = std::move(shape);
  tensor.data_ = data;
  tensor.owner_ = std::move(owner);
  return tensor;
}

std::int64_t Tensor::size() const {
  std::uint64_t count = 1;
  for (const std::int64_t extent : shape_) count *= extent;
  return static_cast<std::int64_t>(count);
}

Tensor host_tensor(ElementType type, Extents shape) {
  const std::int64_t bytes =
      round_up(Dim(element_count(shape)) * size_of(type) + 1, kCacheLine).constant();
  void* data = std::aligned_alloc(kCacheLine, bytes);
  if (data == nullptr) {
    exhausted("out of host memory: ", name_of(type), to_string(shape), " needs ", bytes, " bytes");
  }
  // Small pages would cost a new output more in faults than it takes to compute.
  if (bytes >= 2 * kHugePage) {
    const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(data) % kHugePage;
    madvise(static_cast<std::byte*>(data) + skipped, (bytes - skipped) / kHugePage * kHugePage,
            MADV_HUGEPAGE);
  }
  return Tensor::borrow(type, std::move(shape), data, Device::kCpu, {data, std::free});
}

Tensor reshaped(const Tensor& tensor, Extents shape) {
  if (element_count(shape) != tensor.size()) {
    invalid("cannot reshape ", to_string(tensor.shape()), " to ", to_string(shape));
  }
  return Tensor::borrow(tensor.type(), std::move(shape), tensor.data(), tensor.device(),
                        std::make_shared<Tensor>(tensor));
}

double real_at(const Tensor& tensor, std::int64_t index) {
  return with_elements(tensor, [&](auto* data) { return static_cast<double>(data[index]); });
}

std::int64_t integer_at(const Tensor& tensor, std::int64_t index) {
  return with_elements(tensor, [&]<class T>(T* data) {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<std::int64_t>(data[index]);
    } else {
      return from_real<std::int64_t>(static_cast<double>(data[index]));
    }
  });
}

void set_real(const Tensor& tensor, std::int64_t index, double value) {
  if (tensor.type() == ElementType::kBool) value = value != 0 ? 1 : 0;
  with_elements(tensor, [&]<class T>(T* data) { data[index] = from_real<T>(value); });
}

void set_integer(const Tensor& tensor, std::int64_t index, std::int64_t value) {
  if (tensor.type() == ElementType::kBool) value = value != 0 ? 1 : 0;
  with_elements(tensor, [&]<class T>(T* data) { data[index] = static_cast<T>(value); });
}

void copy_element(const Tensor& from, std::int64_t from_index, const Tensor& to,
                  std::int64_t to_index) {
  with_elements(to, [&]<class T>(T* data) {
    data[to_index] = static_cast<const T*>(from.data())[from_index];
  });
}

std::vector<double> reals_of(const Tensor& tensor) {
  std::vector<double> values(tensor.size());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = real_at(tensor, i);
  return values;
}

std::vector<std::int64_t> integers_of(const Tensor& tensor) {
  std::vector<std::int64_t> values(tensor.size());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = integer_at(tensor, i);
  return values;
}

Tensor tensor_of_reals(ElementType type, Extents shape, std::span<const double> values) {
  Tensor tensor = host_tensor(type, {std::ssize(values)});
  for (std::int64_t i = 0; i < std::ssize(values); ++i) set_real(tensor, i, values[i]);
  return reshaped(tensor, std::move(shape));
}

Tensor tensor_of_integers(ElementType type, Extents shape, std::span<const std::int64_t> values) {
  Tensor tensor = host_tensor(type, {std::ssize(values)});
  for (std::int64_t i = 0; i < std::ssize(values); ++i) set_integer(tensor, i, values[i]);
  return reshaped(tensor, std::move(shape));
}

std::vector<std::int64_t> strided_offsets(const Extents& extents, const Extents& strides,
                                          std::int64_t start) {
  std::vector<std::int64_t> offsets(element_count(extents));
  Extents coordinates(extents.size());
  for (std::int64_t& offset : offsets) {
    offset = start;
    for (int axis = static_cast<int>(extents.size()) - 1; axis >= 0; --axis) {
      start += strides[axis];
      if (++coordinates[axis] < extents[axis]) break;
      start -= strides[axis] * extents[axis];
      coordinates[axis] = 0;
    }
  }
  return offsets;
}

Extents broadcast_strides(const Extents& extents) {
  Extents strides = dense_strides(extents);
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    if (extents[axis] == 1) strides[axis] = 0;
  }
  return strides;
}

}  // namespace fuseline
