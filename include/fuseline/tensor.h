#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace fuseline {

enum class ElementType : std::uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

/// The bytes that one element takes.
int size_of(ElementType type);

/// The element type of the arithmetic type `T`.
template <class T>
  requires std::is_arithmetic_v<T> && (sizeof(T) <= 8)
constexpr ElementType element_type_of() {
  using enum ElementType;
  if constexpr (std::is_same_v<std::remove_cv_t<T>, bool>) {
    return kBool;
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? kFloat32 : kFloat64;
  } else if constexpr (sizeof(T) == 1) {
    return std::is_signed_v<T> ? kInt8 : kUInt8;
  } else if constexpr (sizeof(T) == 2) {
    return std::is_signed_v<T> ? kInt16 : kUInt16;
  } else if constexpr (sizeof(T) == 4) {
    return std::is_signed_v<T> ? kInt32 : kUInt32;
  } else {
    return std::is_signed_v<T> ? kInt64 : kUInt64;
  }
}

/// Where a tensor's data lives, or where a session runs.
enum class Device : std::uint8_t { kCpu, kCuda };

/// In place of a GPU's CUDA ordinal: the GPU that was current in the thread that first needed one,
/// or else the first.
constexpr int kDefaultGpu = -1;

/// A handle to dense row-major data. Copies of the handle share the data.
class Tensor {
 public:
  /// An empty float32 vector.
  Tensor() = default;

  /// New, uninitialised memory that lives as long as any copy of the handle.
  static absl::StatusOr<Tensor> allocate(ElementType type, std::vector<std::int64_t> shape,
                                         Device device = Device::kCpu, int gpu_index = kDefaultGpu);

  /// Wraps the caller's memory. `owner`, if given, is released with the last copy of the handle.
  static Tensor borrow(ElementType type, std::vector<std::int64_t> shape, void* data,
                       Device device = Device::kCpu, std::shared_ptr<void> owner = nullptr);

  /// Wraps the caller's array, whose element type follows from the pointer.
  template <class T>
  static Tensor borrow(T* data, std::vector<std::int64_t> shape, Device device = Device::kCpu) {
    return borrow(element_type_of<T>(), std::move(shape), data, device);
  }

  /// A new copy of the data on `device`, complete when the call returns.
  [[nodiscard]] absl::StatusOr<Tensor> copy_to(Device device, int gpu_index = kDefaultGpu) const;

  [[nodiscard]] ElementType type() const { return type_; }
  [[nodiscard]] const std::vector<std::int64_t>& shape() const { return shape_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] void* data() const { return data_; }

  /// The number of elements.
  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] std::int64_t size_bytes() const { return size() * size_of(type_); }

  /// The elements. Empty unless the tensor is on the host and holds `T`.
  template <class T>
  [[nodiscard]] std::span<T> values() const {
    if (device_ != Device::kCpu || type_ != element_type_of<T>()) return {};
    return {static_cast<T*>(data_), static_cast<std::size_t>(size())};
  }

 private:
  ElementType type_ = ElementType::kFloat32;
  Device device_ = Device::kCpu;
  std::vector<std::int64_t> shape_ = {0};
  void* data_ = nullptr;
  std::shared_ptr<void> owner_;
};

/// Tensors by the names that the model gives them.
using Tensors = std::map<std::string, Tensor>;

}  // namespace fuseline
