#include "python/native/graph.h"

#include <nanobind/operators.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "backends/device.h"
#include "ops/contract.h"
#include "ops/formulas.h"
#include "ops/indexing.h"
#include "ops/recurrent.h"
#include "ops/source.h"
#include "ops/window.h"
#include "passes/passes.h"

namespace fuseline::python {
namespace {

namespace nb = nanobind;

using Dims = std::vector<Dim>;
using Operands = std::vector<Value*>;

// The enumerator whose name, as `name_of_kind` gives it, is `name`.
template <class Kind, class Naming>
Kind kind_named(std::string_view name, Kind last, const Naming& name_of_kind) {
  for (int i = 0; i <= static_cast<int>(last); ++i) {
    if (name_of_kind(static_cast<Kind>(i)) == name) return static_cast<Kind>(i);
  }
  unsupported("there is no '", std::string(name), "'");
}

// `names` are in the order of the enumerators.
template <class Kind>
Kind kind_named(std::string_view name, std::initializer_list<std::string_view> names) {
  return kind_named(name, static_cast<Kind>(names.size() - 1),
                    [&](Kind kind) { return names.begin()[static_cast<int>(kind)]; });
}

ElementType element_named(std::string_view name) {
  return kind_named(name, ElementType::kFloat64, name_of);
}

Shape shape_from(const Dims& dims) { return {dims.begin(), dims.end()}; }
Values values_from(const Operands& operands) { return {operands.begin(), operands.end()}; }

Value* emit(OpenGraph& open, const Op& op, const Operands& operands) {
  return open.builder().emit(op, values_from(operands));
}

Operands emit_all(OpenGraph& open, const Op& op, const Operands& operands) {
  const Values results = open.builder().emit_all(op, values_from(operands));
  return {results.begin(), results.end()};
}

void define_dim(nb::module_& module) {
  nb::class_<Dim>(module, "Dim")
      .def(nb::init_implicit<std::int64_t>())
      .def_static("symbol", &Dim::symbol)
      .def_prop_ro("constant",
                   [](const Dim& size) {
                     return size.is_constant() ? std::optional(size.constant()) : std::nullopt;
                   })
      .def("__add__", [](const Dim& a, const Dim& b) { return a + b; })
      .def("__sub__", [](const Dim& a, const Dim& b) { return a - b; })
      .def("__mul__", [](const Dim& a, const Dim& b) { return a * b; })
      .def("__floordiv__", [](const Dim& a, const Dim& b) { return floor_div(a, b); })
      .def("min", [](const Dim& a, const Dim& b) { return min(a, b); })
      .def("max", [](const Dim& a, const Dim& b) { return max(a, b); })
      .def(
          "__eq__", [](const Dim& a, const Dim& b) { return a == b; }, nb::is_operator())
      .def("__repr__", &Dim::to_string);
}

void define_value(nb::module_& module) {
  nb::class_<Value>(module, "Value")
      .def_prop_ro("element", [](const Value& value) { return name_of(value.element()); })
      .def_prop_ro("shape", [](const Value& value) {
        return Dims(value.shape().begin(), value.shape().end());
      });
  nb::class_<Window>(module, "Window")
      .def(nb::init<std::int64_t, std::int64_t, std::int64_t, std::int64_t, std::int64_t>());
}

// Defines methods that return values of the graph, which Python must not own.
class GraphMethods {
 public:
  explicit GraphMethods(nb::class_<OpenGraph>& type) : type_(type) {}

  template <class Function>
  void add(const char* name, Function function) {
    type_.def(name, function, nb::rv_policy::reference);
  }

 private:
  nb::class_<OpenGraph>& type_;
};

void define_sources(GraphMethods methods) {
  methods.add("add_input", [](OpenGraph& open, const std::string& name, std::string_view element,
                              const Dims& shape, bool is_weight) {
    const Type type = {element_named(element), shape_from(shape)};
    return is_weight ? open.graph.add_weight(name, type) : open.graph.add_input(name, type);
  });
  methods.add("add_output", [](OpenGraph& open, Value* value) {
    open.graph.add_output(absl::StrCat("result ", open.graph.outputs().size()), value);
  });
  methods.add("constant", [](OpenGraph& open, const Tensor& data) {
    return open.builder().constant(copy_of(data, Device::kCpu));
  });
  methods.add("real", [](OpenGraph& open, std::string_view element, double number) {
    return open.builder().scalar(element_named(element), number);
  });
  methods.add("size", [](OpenGraph& open, const Dim& size) { return open.builder().size(size); });
  methods.add("iota", [](OpenGraph& open, const Dim& size) { return emit(open, Iota{size}, {}); });
}

void define_elementwise(GraphMethods methods) {
  methods.add("pointwise", [](OpenGraph& open, std::string_view name, const Operands& operands) {
    const auto name_of_kind = [](PointwiseKind kind) { return Pointwise{kind}.name(); };
    return open.builder().pointwise(kind_named(name, PointwiseKind::kSelect, name_of_kind),
                                    values_from(operands));
  });
  methods.add("cast", [](OpenGraph& open, Value* x, std::string_view element) {
    return open.builder().cast(x, element_named(element));
  });
  methods.add("expm1", [](OpenGraph& open, Value* x) {
    Builder builder = open.builder();
    return build_expm1(builder, x);
  });
  methods.add("log1p", [](OpenGraph& open, Value* x) {
    Builder builder = open.builder();
    return build_log1p(builder, x);
  });
}

void define_movement(GraphMethods methods) {
  methods.add("reshape", [](OpenGraph& open, Value* x, const Dims& shape) {
    return open.builder().reshape(x, shape_from(shape));
  });
  methods.add("broadcast", [](OpenGraph& open, Value* x, const Dims& shape) {
    return open.builder().broadcast(x, shape_from(shape));
  });
  methods.add("transpose", [](OpenGraph& open, Value* x, const std::vector<int>& permutation) {
    return open.builder().transpose(x, permutation);
  });
  methods.add("slice",
              [](OpenGraph& open, Value* x, int axis, const Dim& start, const Dim& size,
                 std::int64_t step) { return open.builder().slice(x, axis, start, size, step); });
  methods.add("concat", [](OpenGraph& open, const Operands& parts, int axis) {
    return open.builder().concat(values_from(parts), axis);
  });
  methods.add("gather", [](OpenGraph& open, Value* data, Value* indices, int axis) {
    return emit(open, Gather{axis}, {data, indices});
  });
  methods.add("scatter", [](OpenGraph& open, Value* data, Value* indices, Value* updates, int axis,
                            std::string_view name) {
    const auto kind = kind_named<ScatterKind>(name, {"replace", "add", "mul", "min", "max"});
    return emit(open, Scatter{axis, kind}, {data, indices, updates});
  });
}

void define_reductions(GraphMethods methods) {
  methods.add(
      "reduce", [](OpenGraph& open, std::string_view name, Value* x, const std::vector<int>& axes) {
        const auto kind =
            kind_named<ReduceKind>(name, {"sum", "mean", "variance", "product", "min", "max"});
        return open.builder().reduce(kind, x, axes);
      });
  methods.add("normalize", [](OpenGraph& open, Value* x, double epsilon, bool centered) {
    return emit(open, Normalize{epsilon, centered}, {x});
  });
  methods.add("softmax", [](OpenGraph& open, Value* x, bool logarithm) {
    return emit(open, Softmax{logarithm}, {x});
  });
  methods.add("top_k", [](OpenGraph& open, Value* x, const Dim& count, bool largest) {
    return emit_all(open, TopK{count, largest}, {x});
  });
  methods.add("cumulative_sum",
              [](OpenGraph& open, Value* x) { return emit(open, CumSum{}, {x}); });
}

void define_layers(GraphMethods methods) {
  methods.add("project",
              [](OpenGraph& open, Value* x, Value* w) { return open.builder().project(x, w); });
  methods.add("contract", [](OpenGraph& open, Value* lhs, Value* rhs,
                             const std::array<std::string, 3>& letters, std::string_view element) {
    Contract op = {letters[0], letters[1], letters[2]};
    if (element_named(element) != lhs->element()) op.result_type = element_named(element);
    return emit(open, op, {lhs, rhs});
  });
  methods.add("convolve", [](OpenGraph& open, Value* x, Value* weights,
                             const std::vector<Window>& windows, int groups, bool transposed) {
    return emit(open, Convolution{windows, groups, transposed}, {x, weights});
  });
  methods.add("pool", [](OpenGraph& open, std::string_view name, Value* x,
                         const std::vector<Window>& windows) {
    const auto kind = kind_named<PoolKind>(name, {"max", "mean", "padded mean"});
    return emit(open, Pool{kind, windows}, {x});
  });
  methods.add("recurrent", [](OpenGraph& open, std::string_view cell, bool is_bidirectional,
                              const Operands& operands) {
    Recurrent op = {cell == "relu" ? Cell::kRnn : kind_named<Cell>(cell, {"tanh", "gru", "lstm"}),
                    is_bidirectional ? Direction::kBoth : Direction::kForward};
    op.linear_before_reset = op.cell == Cell::kGru;
    if (cell == "relu") op.functions.assign(op.directions(), {GateFunction::Kind::kRelu});
    return emit_all(open, op, operands);
  });
}

// It frees nodes, so the graph must be complete.
bool joins_away(OpenGraph& open, const std::string& name) {
  PassContext context;
  join_chunks(open.graph, context);
  return std::ranges::count(open.graph.nodes(), name, &Node::name) == 0;
}

}  // namespace

void define_graph(nb::module_& module) {
  define_dim(module);
  define_value(module);
  nb::class_<OpenGraph> type(module, "Graph");
  type.def(nb::init<>()).def_rw("node_name", &OpenGraph::node_name).def("joins_away", &joins_away);
  for (const auto define :
       {define_sources, define_elementwise, define_movement, define_reductions, define_layers}) {
    define(GraphMethods(type));
  }
}

}  // namespace fuseline::python
