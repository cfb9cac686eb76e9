#include "python/native/exchange.h"

#include <nanobind/stl/string.h>

#include <utility>

#include "python/native/dlpack.h"
#include "python/native/interruptible.h"

namespace fuseline::python {

namespace nb = nanobind;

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

}  // namespace

Exchange::Exchange(nb::type_object array_type, nb::callable empty_on_host,
                   nb::callable empty_on_gpu, nb::dict dtypes)
    : array_type_(std::move(array_type)),
      empty_on_host_(std::move(empty_on_host)),
      empty_on_gpu_(std::move(empty_on_gpu)),
      dtypes_(std::move(dtypes)),
      is_negated_(array_type_.attr("is_neg")),
      api_(array_type_) {}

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
  const Stream stream = api_.current_stream(first->place);

  // The inputs' GPU is not the current one.
  struct OtherGpu : std::exception {};
  nb::dict outputs;
  const auto allocate_outputs = [&](const Binding& binding) {
    const nb::gil_scoped_acquire gil;
    const Graph& graph = *binding.variant->graph;
    Tensors targets;
    for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
      const std::string& name = graph.output_names()[i];
      if (targets.contains(name)) continue;
      const nb::object array =
          allocate(graph.outputs()[i]->element(), binding.output_shapes[i], device);
      std::optional<View> view = view_of(array);
      if (!is_beside_first(view)) throw OtherGpu();
      targets.emplace(name, std::move(view->tensor));
      outputs[nb::cast(name)] = array;
    }
    return targets;
  };
  try {
    const Interruptible interruptible;
    engine.run_into_new(sources, allocate_outputs, stream);
  } catch (const OtherGpu&) {
    return std::nullopt;
  }
  return outputs;
}

std::optional<Exchange::View> Exchange::view_of(nb::handle array) const {
  // DLPack has no word for PyTorch's lazy negation.
  if (!array.type().is(array_type_) || nb::cast<bool>(is_negated_(array))) return std::nullopt;
  const std::optional<nb::dlpack::dltensor> exported = api_.view_of(array);
  if (!exported) return std::nullopt;  // The long way has the better message.
  const nb::dlpack::dltensor& view = *exported;
  const std::optional<ElementType> type = element_type_from(view.dtype);
  const std::optional<Device> device = device_from(view.device.device_type);
  if (!type || !device || !has_dense_strides(view)) return std::nullopt;
  return View{Tensor::borrow(*type, {view.shape, view.shape + view.ndim}, data_of(view), *device),
              view.device};
}

nb::object Exchange::allocate(ElementType type, const Extents& shape, Device device) const {
  const nb::callable& empty = device == Device::kCuda ? empty_on_gpu_ : empty_on_host_;
  return empty(tuple_of(shape), tuple_of(library_strides(shape)), dtypes_[name_of(type)]);
}

}  // namespace fuseline::python
