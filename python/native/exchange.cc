#include "python/native/exchange.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <utility>

#include "python/native/dlpack.h"
#include "python/native/interruptible.h"

namespace fuseline::python {

namespace nb = nanobind;

// DLPackExchangeAPI of DLPack 1.3. A function returns 0, or sets a Python exception.
struct Exchange::Api {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older_api;
  const void* allocate;
  const void* export_owned;
  const void* import_owned;
  int (*export_view)(void* array, nb::dlpack::dltensor* view);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** stream);
};

struct Exchange::View {
  Tensor tensor;
  nb::dlpack::device place;
};

namespace {

bool has_dense_strides(const nb::dlpack::dltensor& view) {
  std::int64_t dense = 1;
  for (int axis = view.ndim - 1; axis >= 0 && view.strides != nullptr; --axis) {
    if (view.shape[axis] != 1 && view.strides[axis] != dense) return false;
    dense *= view.shape[axis];
  }
  return true;
}

nb::tuple tuple_of(const Extents& values) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(values)));
  if (!tuple.is_valid()) nb::raise_python_error();
  for (Py_ssize_t i = 0; i < std::ssize(values); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(values[i]).release().ptr());
  }
  return tuple;
}

}  // namespace

Exchange::Exchange(nb::type_object array_type, nb::callable empty_on_host,
                   nb::callable empty_on_gpu, nb::dict dtypes)
    : array_type_(std::move(array_type)),
      empty_on_host_(std::move(empty_on_host)),
      empty_on_gpu_(std::move(empty_on_gpu)),
      dtypes_(std::move(dtypes)),
      api_(static_cast<const Api*>(PyCapsule_GetPointer(
          array_type_.attr("__dlpack_c_exchange_api__").ptr(), "dlpack_exchange_api"))) {
  if (api_ == nullptr) nb::raise_python_error();
  if (api_->major_version != 1 || api_->export_view == nullptr) {
    throw nb::value_error("the library offers another version of DLPack's exchange API");
  }
}

std::optional<nb::dict> Exchange::run(Engine& engine, const nb::dict& inputs) const {
  // Another thread may change the caller's dict once the GIL is released.
  const auto held = nb::steal<nb::dict>(PyDict_Copy(inputs.ptr()));
  Tensors sources;
  std::optional<View> first;
  const auto is_beside_first = [&](const std::optional<View>& view) {
    return view && view->place.device_type == first->place.device_type &&
           view->place.device_id == first->place.device_id;
  };
  for (const auto [name, array] : held) {
    std::optional<View> view = view_of(array);
    if (!first) first = view;
    if (!is_beside_first(view) || !nb::isinstance<nb::str>(name)) return std::nullopt;
    sources.emplace(nb::cast<std::string>(name), std::move(view->tensor));
  }
  if (!first) return std::nullopt;

  const Device device = first->tensor.device();
  void* handle = reinterpret_cast<void*>(kThreadStream);  // NOLINT(performance-no-int-to-ptr)
  if (device == Device::kCuda &&
      api_->current_stream(first->place.device_type, first->place.device_id, &handle) != 0) {
    nb::raise_python_error();
  }
  const Stream stream(static_cast<CUstream_st*>(handle));

  const std::shared_ptr<const Binding> binding = [&] {
    const nb::gil_scoped_release release;
    return engine.bind(sources, stream);
  }();
  const Graph& graph = *binding->variant->graph;
  nb::dict outputs;
  Tensors targets;
  for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
    const std::string& name = graph.output_names()[i];
    if (targets.contains(name)) continue;
    const nb::object array =
        allocate(graph.outputs()[i]->element(), binding->output_shapes[i], device);
    std::optional<View> view = view_of(array);
    if (!is_beside_first(view)) return std::nullopt;  // The inputs' GPU is not the current one.
    targets.emplace(name, std::move(view->tensor));
    outputs[nb::cast(name)] = array;
  }
  {
    const Interruptible interruptible;
    engine.run(sources, targets, stream);
  }
  return outputs;
}

std::optional<Exchange::View> Exchange::view_of(nb::handle array) const {
  if (!array.type().is(array_type_)) return std::nullopt;
  nb::dlpack::dltensor view;
  if (api_->export_view(array.ptr(), &view) != 0) {
    PyErr_Clear();  // The long way has the better message.
    return std::nullopt;
  }
  const std::optional<ElementType> type = element_type_from(view.dtype);
  const std::optional<Device> device = device_from(view.device.device_type);
  if (!type || !device || !has_dense_strides(view)) return std::nullopt;
  void* data = static_cast<std::byte*>(view.data) + view.byte_offset;
  return View{Tensor::borrow(*type, {view.shape, view.shape + view.ndim}, data, *device),
              view.device};
}

nb::object Exchange::allocate(ElementType type, const Extents& shape, Device device) const {
  Extents strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<std::int64_t>(shape[axis - 1], 1);
  }
  const nb::callable& empty = device == Device::kCuda ? empty_on_gpu_ : empty_on_host_;
  return empty(tuple_of(shape), tuple_of(strides), dtypes_[name_of(type)]);
}

}  // namespace fuseline::python
