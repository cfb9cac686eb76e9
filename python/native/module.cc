// fuseline._native, which python/fuseline/_native.pyi declares. It binds Engine and not Session,
// because the caller's library allocates the outputs, so their types must be known before the run.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "absl/strings/numbers.h"
#include "backends/device.h"
#include "ops/fused/fusion.h"
#include "ops/weights.h"
#include "python/native/dlpack.h"
#include "python/native/exchange.h"
#include "python/native/graph.h"
#include "python/native/interruptible.h"
#include "python/native/program.h"
#include "runtime/engine.h"
#include "serialization/model_source.h"

namespace fuseline::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

PyObject* exception_type_for(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
      return PyExc_ValueError;
    case absl::StatusCode::kNotFound:
      return PyExc_FileNotFoundError;
    case absl::StatusCode::kUnimplemented:
      return PyExc_NotImplementedError;
    case absl::StatusCode::kResourceExhausted:
      return PyExc_MemoryError;
    default:
      return PyExc_RuntimeError;
  }
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A message may quote a path, or a name from a corrupt file, that is not UTF-8.
    const nb::object message = nb::steal(
        PyUnicode_DecodeUTF8(error.what(), std::strlen(error.what()), "backslashreplace"));
    PyErr_SetObject(exception_type_for(error.code()), message.ptr());
  }
}

Model model_from_bytes(const nb::bytes& bytes) {
  const std::span view(static_cast<const std::byte*>(bytes.data()), bytes.size());
  const nb::gil_scoped_release release;
  return value_or_throw(Model::from_bytes(view));
}

nb::bytes model_to_bytes(const Model& model) {
  const std::string bytes = serialize_model(ModelAccess::source(model).onnx);
  return nb::bytes(bytes.data(), bytes.size());
}

std::map<std::string, std::string> input_dtypes(const Model& model) {
  std::map<std::string, std::string> dtypes;
  for (const auto* inputs : {&declared_inputs(model), &optional_inputs(model)}) {
    for (const DeclaredInput& input : *inputs) dtypes[input.name] = name_of(input.element);
  }
  return dtypes;
}

void define_model(nb::module_& module) {
  nb::class_<Model>(module, "Model")
      .def_static(
          "load",
          [](const std::filesystem::path& path) { return value_or_throw(Model::load(path)); },
          WithoutGil())
      .def_static("from_bytes", &model_from_bytes)
      .def("to_bytes", &model_to_bytes)
      .def("input_names", &Model::input_names)
      .def("optional_input_names", &Model::optional_input_names)
      .def("input_dtypes", &input_dtypes)
      .def("output_names", &Model::output_names);
}

Target target_named(const std::string& name, int threads = 0) {
  if (name == "auto") return find_target(std::nullopt, threads);
  if (name == "cpu") return find_target(Device::kCpu, threads);
  if (name == "cuda") return find_target(Device::kCuda, threads);
  if (int index = 0;
      name.starts_with("cuda:") && absl::SimpleAtoi(name.substr(5), &index) && index >= 0) {
    return find_target(Device::kCuda, threads, index);
  }
  invalid("device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not '", name, "'");
}

Precision precision_named(const std::string& name) {
  if (name == "fast") return Precision::kFast;
  if (name == "strict") return Precision::kStrict;
  invalid("precision must be 'fast' or 'strict', not '", name, "'");
}

void construct_engine(Engine* place, const Model& model, const std::string& device,
                      const std::string& precision, bool fusion, int threads,
                      std::int64_t memory_limit, std::vector<std::string> outputs,
                      std::optional<std::uint64_t> seed) {
  const SessionOptions options = {.precision = precision_named(precision),
                                  .fusion = fusion,
                                  .memory_limit = memory_limit,
                                  .outputs = std::move(outputs),
                                  .seed = seed};
  new (place) Engine(source_of(model), engine_options(options, target_named(device, threads)));
}

Stream stream_at(std::uintptr_t handle) {
  return reinterpret_cast<CUstream_st*>(handle);  // NOLINT(performance-no-int-to-ptr)
}

// `allocate` takes an output's name, shape and element type, and gives its buffer.
void run_into_new(Engine& engine, const Tensors& inputs, const nb::callable& allocate,
                  std::uintptr_t stream) {
  const auto allocate_outputs = [&](const Binding& binding) {
    const nb::gil_scoped_acquire gil;
    const Graph& graph = *binding.variant->graph;
    Tensors outputs;
    for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
      const std::string& name = graph.output_names()[i];
      outputs[name] = nb::cast<Tensor>(
          allocate(name, binding.output_shapes[i], name_of(graph.outputs()[i]->element())));
    }
    return outputs;
  };
  const Interruptible interruptible;
  engine.run_into_new(inputs, allocate_outputs, stream_at(stream));
}

void define_engine(nb::module_& module) {
  nb::class_<Engine>(module, "Engine")
      .def("__init__", &construct_engine, "model"_a, "device"_a, "precision"_a, "fusion"_a,
           "threads"_a, "memory_limit"_a, "outputs"_a, "seed"_a.none(), WithoutGil())
      .def("is_on_gpu", [](const Engine& engine) { return engine.device() == Device::kCuda; })
      .def("run_into_new", &run_into_new)
      .def(
          "run",
          [](Engine& engine, const Tensors& inputs, const Tensors& outputs, std::uintptr_t stream) {
            engine.run(inputs, outputs, stream_at(stream));
          },
          nb::call_guard<Interruptible>());
}

void construct_program(Program* place, const OpenGraph& open, const std::string& device,
                       const std::string& precision, const nb::object& host,
                       std::vector<AxisOrder> inputs, std::vector<std::string> symbols,
                       std::vector<AxisOrder> outputs, nb::callable open_scope) {
  // An H100 can be planned for without having one, as by graph-dump.
  const Target target = device == "h100" ? Target::h100() : target_named(device);
  const PassOptions options = {.target = target, .precision = precision_named(precision)};
  new (place)
      Program(open.graph, options, Host(host),
              {std::move(inputs), std::move(symbols), std::move(outputs)}, std::move(open_scope));
}

using TextPairs = std::vector<std::pair<std::string, std::string>>;

// For each node: its kind of fusion or "", and the op and name of each node that it stands for.
// The formulas of a fusion's weights are left out.
std::vector<std::pair<std::string, TextPairs>> describe_nodes(const Program& program) {
  std::vector<std::pair<std::string, TextPairs>> nodes;
  for (const Node* node : program.graph().nodes()) {
    const auto* fusion = node->as<Fusion>();
    auto& [kind, members] = nodes.emplace_back();
    if (fusion == nullptr) {
      members.emplace_back(node->op().name(), node->name());
      continue;
    }
    kind = fusion->attributes();
    for (const Node* member : fusion->body->nodes()) {
      if (!is_weight(member->result())) members.emplace_back(member->op().name(), member->name());
    }
  }
  return nodes;
}

TextPairs describe_remarks(const Program& program) {
  TextPairs remarks;
  for (const Remark& remark : program.remarks()) remarks.emplace_back(remark.node, remark.text);
  return remarks;
}

void define_program(nb::module_& module) {
  nb::class_<Program>(module, "Program")
      .def("__init__", &construct_program)
      .def("run", &Program::run)
      .def("run_if_alike", &Program::run_if_alike)
      .def("nodes", &describe_nodes)
      .def("remarks", &describe_remarks);
}

void define_module(nb::module_& module) {
  // A session that a global variable still holds at exit is no leak worth a report.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(&translate_error);
  module.attr("VERSION") = FUSELINE_VERSION;
  module.attr("THREAD_STREAM") = kThreadStream;
  const nb::class_<Tensor> tensor(module, "Tensor");
  module.def("borrow", &borrow_array, "array"_a, "as_bfloat16"_a = false);
  module.def("why_no_gpu", &why_no_gpu, WithoutGil());
  define_model(module);
  define_engine(module);
  define_graph(module);
  define_program(module);
  nb::class_<Exchange>(module, "Exchange")
      .def(nb::init<nb::type_object, nb::callable, nb::callable, nb::dict>())
      .def("run", &Exchange::run);
}

}  // namespace
}  // namespace fuseline::python

NB_MODULE(_native, module) { fuseline::python::define_module(module); }
