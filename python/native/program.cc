#include "python/native/program.h"

#include <algorithm>
#include <utility>

#include "backends/device.h"
#include "python/native/dlpack.h"
#include "python/native/interruptible.h"

namespace fuseline::python {

namespace nb = nanobind;

// All that follows from the values of the symbols.
struct Program::Layout {
  struct Output {
    ElementType element;
    Extents extents;
    nb::tuple shape;
    nb::tuple strides;
    nb::object dtype;
  };

  Extents symbol_values;
  Sizes sizes;
  std::vector<Extents> inputs;
  std::vector<Output> outputs;
  mutable const ProgramVariant* variant;  // The last that the framework had room for.
  // From the last `run_if_alike`. Most stay as they are, and making one allocates.
  mutable std::vector<Tensor> spare_inputs;
};

namespace {

// Reports each step to the framework's profiler.
class ScopeOpener final : public StepObserver {
 public:
  ScopeOpener(const Graph& graph, nb::handle open_scope) : graph_(graph), open_scope_(open_scope) {}

  void begin(const Node* node) override {
    auto found = std::ranges::find(graph_.nodes(), node);
    if (found == graph_.nodes().end() && node != nullptr) {  // It runs a slice of some node.
      found = std::ranges::find_if(graph_.nodes(), [&](const Node* whole) {
        return whole->name() == node->name() && whole->op().attributes() == node->op().attributes();
      });
    }
    const nb::gil_scoped_acquire acquire;
    scopes_.push_back(found == graph_.nodes().end() ? open_scope_(nb::none())
                                                    : open_scope_(found - graph_.nodes().begin()));
    scopes_.back().attr("__enter__")();
  }

  void end() override {
    const nb::gil_scoped_acquire acquire;
    scopes_.back().attr("__exit__")(nb::none(), nb::none(), nb::none());
    scopes_.pop_back();
  }

 private:
  const Graph& graph_;
  nb::handle open_scope_;
  std::vector<nb::object> scopes_;
};

// A call's workspace, from the framework's allocator. It is taken and given back under the GIL.
class LentMemory {
 public:
  explicit LentMemory(const Host& host) : host_(host) {}
  LentMemory(const LentMemory&) = delete;
  LentMemory& operator=(const LentMemory&) = delete;
  ~LentMemory() { give_back(); }

  void* take(std::int64_t bytes, Stream stream) {
    give_back();
    if (host_.allocate.is_none()) {
      held_ = host_.empty(nb::make_tuple(bytes), nb::make_tuple(1), host_.byte_dtype);
      return data_of(host_.api.view_of(held_).value());
    }
    held_ = host_.allocate(bytes, reinterpret_cast<std::uintptr_t>(stream.handle()));
    return PyLong_AsVoidPtr(held_.ptr());
  }

 private:
  void give_back() noexcept {
    const nb::object held = std::exchange(held_, {});
    if (!held.is_valid() || host_.free.is_none()) return;
    PyObject* none = PyObject_CallFunctionObjArgs(host_.free.ptr(), held.ptr(), nullptr);
    if (!nb::steal(none).is_valid()) PyErr_WriteUnraisable(host_.free.ptr());
  }

  const Host& host_;
  nb::object held_;  // An address, or an array.
};

bool has_extents(const nb::dlpack::dltensor& view, const AxisOrder& order, const Extents& extents) {
  if (view.ndim != std::ssize(order)) return false;
  for (std::size_t i = 0; i < order.size(); ++i) {
    const bool is_broadcast = extents[i] == 1 && view.strides[order[i]] == 0;
    if (view.shape[order[i]] != extents[i] && !is_broadcast) return false;
  }
  return true;
}

bool is_dense_in(const nb::dlpack::dltensor& view, const AxisOrder& order, const Extents& extents) {
  std::int64_t dense = 1;
  for (std::size_t i = order.size(); i-- > 0; dense *= extents[i]) {
    if (extents[i] != 1 && view.strides[order[i]] != dense) return false;
  }
  return true;
}

// Null if it is not there. Runs no Python of the container's.
nb::handle item_of(nb::handle container, nb::handle key) {
  PyObject* item = nullptr;
  if (PyDict_Check(container.ptr())) {
    item = PyDict_GetItemWithError(container.ptr(), key.ptr());
  } else if (PyTuple_Check(container.ptr())) {
    item = PyTuple_GetItem(container.ptr(), PyLong_AsSsize_t(key.ptr()));
  } else if (PyList_Check(container.ptr())) {
    item = PyList_GetItem(container.ptr(), PyLong_AsSsize_t(key.ptr()));
  }
  if (item == nullptr) PyErr_Clear();
  return item;
}

nb::handle end_of_path(const nb::tuple& path, nb::handle variables) {
  nb::handle value = path[0];
  if (value.is_none()) value = variables;
  for (std::size_t i = 1; i < path.size() && value.is_valid(); ++i) value = item_of(value, path[i]);
  return value;
}

// `values` of the graph's axes, in the framework's order.
nb::tuple in_array_order(const Extents& values, const AxisOrder& order) {
  Extents ordered(values.size());
  for (std::size_t i = 0; i < order.size(); ++i) ordered[order[i]] = values[i];
  return tuple_of(ordered);
}

}  // namespace

Host::Host(const nb::object& host)
    : array_type(host.attr("array_type")),
      weight_type(host.attr("weight_type")),
      api(array_type),
      dtypes(host.attr("dtypes")),
      byte_dtype(dtypes["uint8"]),
      empty(host.attr("empty")),
      allocate(host.attr("allocate")),
      free(host.attr("free")),
      make_dense(host.attr("make_dense")),
      threads(host.attr("threads")),
      is_profiling(host.attr("is_profiling")),
      is_capturing(host.attr("is_capturing")),
      out_of_memory(host.attr("out_of_memory")) {}

Program::Program(const Graph& graph, const PassOptions& options, Host host, Signature signature,
                 nb::callable open_scope)
    : host_(std::move(host)),
      signature_(std::move(signature)),
      open_scope_(std::move(open_scope)),
      device_(options.target.device),
      gpu_index_(options.target.index),
      variants_(graph, options) {}

nb::tuple Program::run(const nb::args& arguments) {
  const std::shared_ptr<const Layout> layout = layout_for(arguments);
  std::vector<nb::object> copies;
  std::vector<Tensor> inputs;
  inputs.reserve(layout->inputs.size());
  for (const Extents& extents : layout->inputs) {
    inputs.push_back(borrow_input(inputs.size(), arguments[inputs.size()], extents, copies));
  }
  nb::tuple results = run_on(*layout, inputs);
  if (layout != last_run_layout_) {
    Executable& executable = *layout->variant->executable;
    const bool takes_any_data = [&] {
      const nb::gil_scoped_release release;
      return executable.enqueues_any_data(layout->sizes);
    }();
    last_run_layout_ = layout;
    last_run_took_any_data_ = takes_any_data;
  }
  return results;
}

nb::object Program::run_if_alike(const nb::tuple& paths, nb::handle variables) {
  const std::shared_ptr<const Layout> layout = last_run_layout_;
  if (!last_run_took_any_data_ || paths.size() != layout->inputs.size() ||
      nb::cast<bool>(host_.is_capturing())) {
    return nb::none();
  }
  std::vector<Tensor> inputs = std::exchange(layout->spare_inputs, {});
  inputs.resize(layout->inputs.size());
  const auto arrays = nb::steal<nb::tuple>(PyTuple_New(std::ssize(inputs)));
  if (!arrays.is_valid()) nb::raise_python_error();
  for (std::size_t position = 0; position < inputs.size(); ++position) {
    const Extents& extents = layout->inputs[position];
    const nb::handle array = end_of_path(nb::cast<nb::tuple>(paths[position]), variables);
    const bool is_plain = array.is_valid() &&
                          (array.type().is(host_.array_type) || array.type().is(host_.weight_type));
    const auto view = is_plain ? host_.api.view_of(array) : std::nullopt;
    if (!view || view->data == nullptr || !fits(position, *view, extents) ||
        !is_dense_in(*view, signature_.inputs[position], extents)) {
      return nb::none();
    }
    PyTuple_SetItem(arrays.ptr(), static_cast<Py_ssize_t>(position), array.inc_ref().ptr());
    if (inputs[position].data() == data_of(*view)) continue;
    inputs[position] =
        Tensor::borrow(graph().inputs()[position]->element(), extents, data_of(*view), device_);
  }
  const nb::tuple results = run_on(*layout, inputs);
  layout->spare_inputs = std::move(inputs);
  return nb::make_tuple(nb::find(*this), arrays, tuple_of(layout->symbol_values), results);
}

nb::tuple Program::run_on(const Layout& layout, std::span<const Tensor> inputs) {
  nb::list results;
  std::vector<Tensor> outputs;
  outputs.reserve(layout.outputs.size());
  nb::dlpack::device place;
  for (const Layout::Output& output : layout.outputs) {
    const nb::object array = host_.empty(output.shape, output.strides, output.dtype);
    const nb::dlpack::dltensor view = view_of(array);
    place = view.device;
    outputs.push_back(Tensor::borrow(output.element, output.extents, data_of(view), device_));
    results.append(array);
  }

  LentMemory workspace(host_);
  Call call = {layout.sizes, inputs, outputs};
  call.allocate = [&](std::int64_t bytes) {
    const nb::gil_scoped_acquire acquire;
    return workspace.take(bytes, call.stream.value_or(Stream()));
  };
  if (device_ == Device::kCuda) {
    call.stream = host_.api.current_stream(place);
  } else {
    call.threads = nb::cast<int>(host_.threads());
  }
  ScopeOpener scopes(graph(), open_scope_);
  if (nb::cast<bool>(host_.is_profiling())) call.observer = &scopes;
  run_within_memory(layout, call);
  return nb::tuple(results);
}

void Program::run_within_memory(const Layout& layout, const Call& call) {
  for (const ProgramVariant* variant = layout.variant;;) {
    try {
      const Interruptible interruptible;
      variant->executable->run(call);
      return;
    } catch (const nb::python_error& error) {
      if (!error.matches(host_.out_of_memory)) throw;
      variant = variants_.smaller_than(*variant, layout.sizes);
      if (variant == nullptr) throw;
      layout.variant = variant;
    }
  }
}

std::shared_ptr<const Program::Layout> Program::layout_for(const nb::args& arguments) {
  const std::size_t arrays = signature_.inputs.size();
  if (arguments.size() != arrays + signature_.symbols.size()) {
    throw nb::type_error("a program takes an array for each input and a value for each symbol");
  }
  Extents values;
  for (std::size_t i = arrays; i < arguments.size(); ++i) {
    values.push_back(nb::cast<std::int64_t>(arguments[i]));
  }
  if (last_layout_ != nullptr && last_layout_->symbol_values == values) return last_layout_;

  auto layout = std::make_shared<Layout>();
  for (std::size_t i = 0; i < values.size(); ++i) layout->sizes[signature_.symbols[i]] = values[i];
  layout->symbol_values = std::move(values);
  layout->variant = &variants_.whole();
  // Not all of the framework's shape rules check their arguments.
  for (const Dim& size : graph().assumptions()) {
    if (size.evaluate(layout->sizes) < 0) invalid("the sizes of the tensors do not fit together");
  }
  for (const Value* input : graph().inputs()) {
    layout->inputs.push_back(evaluate(input->shape(), layout->sizes));
  }
  for (const Value* output : graph().outputs()) {
    const AxisOrder& order = signature_.outputs[layout->outputs.size()];
    const Extents extents = evaluate(output->shape(), layout->sizes);
    layout->outputs.push_back({output->element(), extents, in_array_order(extents, order),
                               in_array_order(library_strides(extents), order),
                               host_.dtypes[name_of(output->element())]});
  }
  last_layout_ = layout;
  return layout;
}

nb::dlpack::dltensor Program::view_of(nb::handle array) const {
  // `isinstance` would ask the metaclass, which takes longer than all the rest.
  auto* type = reinterpret_cast<PyTypeObject*>(host_.array_type.ptr());
  const auto view = PyObject_TypeCheck(array.ptr(), type) ? host_.api.view_of(array) : std::nullopt;
  if (!view) throw nb::type_error("a program takes only its framework's strided arrays");
  return *view;
}

bool Program::fits(std::size_t position, const nb::dlpack::dltensor& view,
                   const Extents& extents) const {
  // Page-locked host memory counts as the host's.
  return element_type_from(view.dtype) == graph().inputs()[position]->element() &&
         device_from(view.device.device_type) == device_ &&
         (device_ == Device::kCpu || view.device.device_id == gpu_index_) &&
         has_extents(view, signature_.inputs[position], extents);
}

Tensor Program::borrow_input(std::size_t position, nb::handle array, const Extents& extents,
                             std::vector<nb::object>& copies) const {
  const ElementType element = graph().inputs()[position]->element();
  const AxisOrder& order = signature_.inputs[position];
  nb::dlpack::dltensor view = view_of(array);
  if (!fits(position, view, extents)) {
    invalid("'", graph().input_names()[position], "' is no longer the ", name_of(element),
            to_string(extents), " that was traced");
  }
  if (!is_dense_in(view, order, extents)) {
    const Extents axes(order.begin(), order.end());
    view = view_of(copies.emplace_back(host_.make_dense(array, tuple_of(axes), tuple_of(extents))));
  }
  return Tensor::borrow(element, extents, data_of(view), device_);
}

}  // namespace fuseline::python
