#include "python/native/dlpack.h"

#include <array>
#include <memory>

namespace fuseline::python {

namespace nb = nanobind;

std::optional<ElementType> element_type_from(nb::dlpack::dtype dtype) {
  using enum ElementType;
  using enum nb::dlpack::dtype_code;
  constexpr auto kCodes =
      std::to_array<std::pair<ElementType, nb::dlpack::dtype_code>>({{kFloat32, Float},
                                                                     {kFloat16, Float},
                                                                     {kBFloat16, Bfloat},
                                                                     {kFloat64, Float},
                                                                     {kBool, Bool},
                                                                     {kInt64, Int},
                                                                     {kInt32, Int},
                                                                     {kInt16, Int},
                                                                     {kInt8, Int},
                                                                     {kUInt64, UInt},
                                                                     {kUInt32, UInt},
                                                                     {kUInt16, UInt},
                                                                     {kUInt8, UInt}});
  for (const auto& [type, code] : kCodes) {
    if (dtype.code == static_cast<int>(code) && dtype.bits == 8 * size_of(type) &&
        dtype.lanes == 1) {
      return type;
    }
  }
  return std::nullopt;
}

std::optional<Device> device_from(int device_type) {
  switch (device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return Device::kCpu;
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return Device::kCuda;
    default:
      return std::nullopt;
  }
}

Tensor borrow_array(nb::handle array, bool as_bfloat16) {
  // It takes the GIL itself when it is released.
  const auto view = std::make_shared<nb::ndarray<nb::ro, nb::c_contig>>();
  const bool is_array = nb::try_cast(array, *view, /*convert=*/false);
  const std::optional<ElementType> type =
      is_array ? element_type_from(view->dtype()) : std::nullopt;
  if (!type) throw nb::type_error("its elements are not bools, integers or reals of 16 to 64 bits");
  const std::optional<Device> device = device_from(view->device_type());
  if (!device) throw nb::type_error("it is neither on the host nor on a CUDA device");
  void* data = const_cast<void*>(view->data());  // NOLINT(*-const-cast): inputs are only read.
  return Tensor::borrow(as_bfloat16 && size_of(*type) == 2 ? ElementType::kBFloat16 : *type,
                        {view->shape_ptr(), view->shape_ptr() + view->ndim()}, data, *device, view);
}

}  // namespace fuseline::python
