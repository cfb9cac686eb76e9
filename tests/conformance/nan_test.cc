// What ops make of a NaN where ONNX does not say. The results are spelled out, since the reference
// back end shares any fault of import.
#include <limits>

#include "fuseline/graph_builder.h"
#include "graph/host_tensor.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

using enum ElementType;
using Reals = std::vector<double>;

constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();
constexpr double kUnbounded = std::numeric_limits<double>::infinity();

// A model of one row, `x`, with the values that each of its outputs must have.
class RowCase {
 public:
  RowCase(ElementType type, const Reals& row)
      : x(graph.input("x", type, {1, 1, std::ssize(row)})),
        data_{.inputs = {{"x", tensor_of_reals(type, {1, 1, std::ssize(row)}, row)}}} {
    data_.name = name_of(type);
  }

  void expect(const std::string& name, const GraphBuilder::Value& value, ElementType type,
              const Reals& row) {
    graph.output(name, value);
    data_.stored[name] = tensor_of_reals(type, {1, 1, std::ssize(row)}, row);
  }

  void check() const {
    expect_passed(check_case(source_of(value_or_throw(graph.build())), {&data_, 1},
                             configurations_of_test(), {.allow_nan = true}));
  }

  GraphBuilder graph;
  const GraphBuilder::Value x;

 private:
  DataSet data_;
};

CONFORMANCE_TEST(Nan, PassesThroughEveryMaximumAndMinimum) {
  for (const ElementType type : {kFloat32, kFloat16}) {
    RowCase row(type, {-2, kNotANumber, 3, 5});
    GraphBuilder& graph = row.graph;
    const auto one = graph.constant(tensor_of_reals(type, {}, Reals{1}));
    const auto last_axis = graph.integers({2});
    row.expect("relu", graph.node("Relu", {row.x}), type, {0, kNotANumber, 3, 5});
    row.expect("clip", graph.node("Clip", {row.x, {}, one}), type, {-2, kNotANumber, 1, 1});
    row.expect("max", graph.node("Max", {one, row.x}), type, {1, kNotANumber, 3, 5});
    row.expect("min", graph.node("Min", {row.x, one}), type, {-2, kNotANumber, 1, 1});
    row.expect("largest", graph.node("ReduceMax", {row.x, last_axis}), type, {kNotANumber});
    row.expect("least", graph.node("ReduceMin", {row.x, last_axis}), type, {kNotANumber});
    row.expect("pooled", graph.node("MaxPool", {row.x}, {{"kernel_shape", {2}}}), type,
               {kNotANumber, kNotANumber, 5});
    row.check();
  }
}

CONFORMANCE_TEST(Nan, IsWhatArgMaxAndArgMinFind) {
  for (const ElementType type : {kFloat32, kFloat16, kBFloat16, kFloat64}) {
    RowCase row(type, {-kUnbounded, kNotANumber, 2, kNotANumber, kUnbounded});
    for (const std::string op : {"ArgMax", "ArgMin"}) {
      const auto found = [&](int is_last) {
        return row.graph.node(op, {row.x}, {{"axis", 2}, {"select_last_index", is_last}});
      };
      row.expect("first " + op, found(0), kInt64, {1});
      row.expect("last " + op, found(1), kInt64, {3});
    }
    row.check();
  }
}

CONFORMANCE_TEST(Nan, SortsAboveEveryNumberInTopK) {
  RowCase row(kFloat32, {2, kNotANumber, kUnbounded, -1});
  const auto positions = [&](int is_largest) {
    return row.graph.node_with_outputs(2, "TopK", {row.x, row.graph.integers({3})},
                                       {{"largest", is_largest}})[1];
  };
  row.expect("largest", positions(1), kInt64, {1, 2, 0});
  row.expect("least", positions(0), kInt64, {3, 0, 2});
  row.check();
}

CONFORMANCE_TEST(Nan, BecomesZeroAsAnInteger) {
  constexpr int kOnnxInt32 = 6;
  using Limits = std::numeric_limits<std::int32_t>;
  RowCase row(kFloat32, {kNotANumber, kUnbounded, -1e30});
  row.expect("integers", row.graph.node("Cast", {row.x}, {{"to", kOnnxInt32}}), kInt32,
             {0, Limits::max(), Limits::min()});
  row.check();
}

}  // namespace
}  // namespace fuseline
