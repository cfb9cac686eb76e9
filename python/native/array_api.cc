#include "python/native/array_api.h"

#include <algorithm>

#include "python/native/dlpack.h"

namespace fuseline::python {

namespace nb = nanobind;

// DLPackExchangeAPI of DLPack 1.3. A function returns 0, or sets a Python exception.
struct ArrayApi::Functions {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older_api;
  const void* allocate;
  const void* export_owned;
  const void* import_owned;
  int (*export_view)(void* array, nb::dlpack::dltensor* view);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** stream);
};

ArrayApi::ArrayApi(const nb::type_object& array_type)
    : functions_(static_cast<const Functions*>(PyCapsule_GetPointer(
          array_type.attr("__dlpack_c_exchange_api__").ptr(), "dlpack_exchange_api"))) {
  if (functions_ == nullptr) nb::raise_python_error();
  if (functions_->major_version != 1 || functions_->export_view == nullptr) {
    throw nb::value_error("the library offers another version of DLPack's exchange API");
  }
}

std::optional<nb::dlpack::dltensor> ArrayApi::view_of(nb::handle array) const {
  nb::dlpack::dltensor view;
  if (functions_->export_view(array.ptr(), &view) == 0) return view;
  PyErr_Clear();
  return std::nullopt;
}

Stream ArrayApi::current_stream(nb::dlpack::device place) const {
  void* handle = reinterpret_cast<void*>(kThreadStream);  // NOLINT(performance-no-int-to-ptr)
  if (device_from(place.device_type) == Device::kCuda &&
      functions_->current_stream(place.device_type, place.device_id, &handle) != 0) {
    nb::raise_python_error();
  }
  return static_cast<CUstream_st*>(handle);
}

nb::tuple tuple_of(const Extents& values) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(values)));
  if (!tuple.is_valid()) nb::raise_python_error();
  for (Py_ssize_t i = 0; i < std::ssize(values); ++i) {
    PyTuple_SetItem(tuple.ptr(), i, nb::int_(values[i]).release().ptr());
  }
  return tuple;
}

Extents library_strides(const Extents& shape) {
  Extents strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<std::int64_t>(shape[axis - 1], 1);
  }
  return strides;
}

}  // namespace fuseline::python
