// Each IR op in standard ONNX ops.
#include <algorithm>
#include <array>
#include <cmath>

#include "ops/builder.h"
#include "ops/contract.h"
#include "ops/control_flow.h"
#include "ops/determinant.h"
#include "ops/division.h"
#include "ops/fused/fusion.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "ops/random.h"
#include "ops/recurrent.h"
#include "ops/reduction.h"
#include "ops/regions.h"
#include "ops/source.h"
#include "ops/window.h"
#include "serialization/export/body_writer.h"

namespace fuseline {
namespace {

// One node on its way out.
struct Outgoing {
  BodyWriter& out;
  const Node& node;
  ValueNames x;         // The operands.
  ElementType element;  // That the last of them is given in.

  [[nodiscard]] const Shape& operand_shape() const { return node.operand(0)->shape(); }
  [[nodiscard]] const Shape& result_shape() const { return node.result()->shape(); }
};

OnnxAttribute integer_attribute(std::int64_t value) { return value; }
OnnxAttribute truth_attribute(bool value) { return integer_attribute(value ? 1 : 0); }

ValueName write_transpose(BodyWriter& out, const ValueName& x, const std::vector<int>& order) {
  return out.add("Transpose", {x}, {{"perm", Extents(order.begin(), order.end())}});
}

ValueNames write_op(const Constant& op, const Outgoing& n) { return {n.out.constant(op.value)}; }
ValueNames write_op(const SizeValue& op, const Outgoing& n) { return {n.out.size(op.size)}; }
ValueNames write_op(const CheckedDivisor& /*op*/, const Outgoing& n) { return {n.x[0]}; }
ValueNames write_op(const Reshape& op, const Outgoing& n) {
  return {n.out.reshape(n.x[0], op.shape)};
}

// ONNX leaves a real outside an integer's range undefined, but quantization needs it to saturate.
ValueNames write_op(const Cast& op, const Outgoing& n) {
  BodyWriter& out = n.out;
  if (!is_real(n.node.operand(0)->element()) || !is_integer(op.to) || size_of(op.to) == 8) {
    return {out.cast(n.x[0], op.to)};
  }
  const double count = std::exp2(8 * size_of(op.to));
  const double least = is_signed_integer(op.to) ? -count / 2 : 0;
  constexpr ElementType kWide = ElementType::kFloat64;
  const ValueName inside = out.add("Clip", {out.cast(n.x[0], kWide), out.scalar(kWide, least),
                                            out.scalar(kWide, least + count - 1)});
  return {out.cast(inside, op.to)};
}

ValueNames write_op(const Iota& op, const Outgoing& n) {
  return {n.out.add("Range", {n.out.size(0), n.out.size(op.size), n.out.size(1)})};
}

// The call's number comes from a seeded generator, so that a node with a seed still repeats.
ValueNames write_op(const RandomKey& /*op*/, const Outgoing& n) {
  OnnxAttributes attributes = {{"dtype", integer_attribute(onnx_code_of(ElementType::kFloat64))},
                               {"high", 0x1p53F},
                               {"shape", Extents{1}}};
  const ValueName seed = n.out.add("RandomUniform", {}, attributes);
  attributes["seed"] = 1.0F;
  const ValueName both = n.out.add("Concat", {seed, n.out.add("RandomUniform", {}, attributes)},
                                   {{"axis", integer_attribute(0)}});
  return {n.out.cast(both, ElementType::kUInt64)};
}

ValueNames write_op(const Transpose& op, const Outgoing& n) {
  return {write_transpose(n.out, n.x[0], op.permutation)};
}

// Going backward, ONNX's Slice would take an end of -1 as the last element.
ValueNames write_op(const Slice& op, const Outgoing& n) {
  BodyWriter& out = n.out;
  const Dim end = op.start + op.size * op.step;
  if (op.step > 0) {
    return {out.add("Slice", {n.x[0], out.sizes({op.start}), out.sizes({end}), out.sizes({op.axis}),
                              out.sizes({op.step})})};
  }
  const ValueName places = out.add("Range", {out.size(op.start), out.size(end), out.size(op.step)});
  return {out.add("Gather", {n.x[0], places}, {{"axis", integer_attribute(op.axis)}})};
}

ValueNames write_op(const Broadcast& op, const Outgoing& n) {
  return {n.out.add("Expand", {n.x[0], n.out.sizes(op.shape)})};
}

ValueNames write_op(const Concat& op, const Outgoing& n) {
  return {n.out.add("Concat", n.x, {{"axis", integer_attribute(op.axis)}})};
}

// For reals, this opset has only the remainder with the dividend's sign.
ValueName write_floored_remainder(BodyWriter& out, const ValueNames& x, ElementType type) {
  const ValueName rest = out.add("Mod", x, {{"fmod", truth_attribute(true)}});
  const ValueName signed_rest = out.add("Mul", {rest, out.add("Sign", {x[1]})});
  const ValueName has_wrong_sign = out.add("Less", {signed_rest, out.scalar(type, 0)});
  return out.add("Where", {has_wrong_sign, out.add("Add", {rest, x[1]}), rest});
}

// This opset shifts only unsigned types. A negative number shifts right as its complement does.
ValueName write_shift(BodyWriter& out, const ValueNames& x, ElementType type, bool is_left) {
  const OnnxAttributes direction = {{"direction", is_left ? "LEFT" : "RIGHT"}};
  if (!is_signed_integer(type)) return out.add("BitShift", x, direction);
  constexpr std::array kUnsigned = {ElementType::kUInt8, ElementType::kUInt16, ElementType::kUInt32,
                                    ElementType::kUInt64};
  const ElementType bits = *std::ranges::find(kUnsigned, size_of(type), size_of);
  const auto shifted = [&](const ValueName& value) {
    return out.cast(out.add("BitShift", {out.cast(value, bits), out.cast(x[1], bits)}, direction),
                    type);
  };
  if (is_left) return shifted(x[0]);
  const ValueName signs =
      out.add("Neg", {out.cast(out.add("Less", {x[0], out.scalar(type, 0)}), type)});
  return out.add("BitwiseXor", {shifted(out.add("BitwiseXor", {x[0], signs})), signs});
}

// The functions that import makes of other ops, and that runtimes have only for float32. Empty for
// any other kind.
ValueName write_in_float64(BodyWriter& out, PointwiseKind kind, const ValueName& x) {
  const auto number = [&](double value) { return out.scalar(ElementType::kFloat64, value); };
  const auto halved = [&](const ValueName& y) { return out.add("Mul", {y, number(0.5)}); };
  // Near zero, it takes off what rounding has added to 1 + y.
  const auto log1p = [&](const ValueName& y) {
    const ValueName sum = out.add("Add", {y, number(1)});
    const ValueName added = out.add("Sub", {out.add("Sub", {sum, number(1)}), y});
    const ValueName is_small = out.add("Less", {out.add("Abs", {y}), number(0.5)});
    return out.add("Sub", {out.add("Log", {sum}),
                           out.add("Where", {is_small, out.add("Div", {added, sum}), number(0)})});
  };
  if (kind == PointwiseKind::kSoftplus) {
    const ValueName tail = out.add("Exp", {out.add("Neg", {out.add("Abs", {x})})});
    return out.add("Add", {out.add("Relu", {x}), log1p(tail)});
  }
  if (kind == PointwiseKind::kSinh) {  // tanh(x / 2) (cosh(x) + 1), in which nothing cancels.
    const ValueName cosh =
        halved(out.add("Add", {out.add("Exp", {x}), out.add("Exp", {out.add("Neg", {x})})}));
    return out.add("Mul", {out.add("Tanh", {halved(x)}), out.add("Add", {cosh, number(1)})});
  }
  if (kind != PointwiseKind::kAtanh) return {};
  return halved(out.add("Sub", {log1p(x), log1p(out.add("Neg", {x}))}));
}

// Most kinds have the name of their ONNX op.
ValueNames write_op(const Pointwise& op, const Outgoing& n) {
  using enum PointwiseKind;
  BodyWriter& out = n.out;
  const ValueNames& x = n.x;
  if (n.element == ElementType::kFloat64) {
    if (ValueName y = write_in_float64(out, op.kind, x[0]); !y.empty()) return {std::move(y)};
  }
  switch (op.kind) {
    case kRem:
      return {out.add("Mod", x, {{"fmod", truth_attribute(true)}})};
    case kMod:
      return {is_real(n.element) ? write_floored_remainder(out, x, n.element) : out.add("Mod", x)};
    case kSilu:
      return {out.add("Mul", {x[0], out.add("Sigmoid", x)})};
    case kAnd:
    case kOr:
    case kXor:
      return {out.add((n.element == ElementType::kBool ? "" : "Bitwise") + op.name(), x)};
    case kComplement:
      return {out.add("BitwiseNot", x)};
    case kShiftLeft:
    case kShiftRight:
      return {write_shift(out, x, n.element, op.kind == kShiftLeft)};
    case kRelu:
      return {is_real(n.element) ? out.add("Relu", x)
                                 : out.add("Max", {x[0], out.scalar(n.element, 0)})};
    case kSelect:
      return {out.add("Where", x)};
    default:
      return {out.add(op.name(), x)};
  }
}

ValueNames write_op(const Contract& op, const Outgoing& n) {
  BodyWriter& out = n.out;
  if (is_row_matmul(n.node)) return {out.add("MatMul", n.x)};
  if (element_count(n.operand_shape()) * element_count(n.node.operand(1)->shape()) == 0) {
    return {out.add("Expand", {out.scalar(n.element, 0), out.sizes(n.result_shape())})};
  }
  const std::string equation = absl::StrCat(op.lhs, ",", op.rhs, "->", op.result);
  ValueName y = out.add("Einsum", n.x, {{"equation", equation}});
  if (op.scale != 1) y = out.add("Mul", {y, out.scalar(n.element, op.scale)});
  if (op.divisor != 1) y = out.add("Div", {y, out.cast(out.size(max(op.divisor, 1)), n.element)});
  return {y};
}

ValueName write_reduction(BodyWriter& out, const std::string& op, const ValueName& x,
                          const std::vector<int>& axes) {
  return out.add(op, {x, out.sizes(Shape(axes.begin(), axes.end()))},
                 {{"noop_with_empty_axes", truth_attribute(true)}});
}

ValueName write_centered(BodyWriter& out, const ValueName& x, const std::vector<int>& axes) {
  return out.add("Sub", {x, write_reduction(out, "ReduceMean", x, axes)});
}

ValueName write_mean_square(BodyWriter& out, const ValueName& x, const std::vector<int>& axes) {
  return write_reduction(out, "ReduceMean", out.add("Mul", {x, x}), axes);
}

ValueNames write_op(const Reduce& op, const Outgoing& n) {
  if (op.kind != ReduceKind::kVariance) {
    const std::string name = op.kind == ReduceKind::kProduct ? "ReduceProd" : op.name();
    return {write_reduction(n.out, name, n.x[0], op.axes)};
  }
  return {write_mean_square(n.out, write_centered(n.out, n.x[0], op.axes), op.axes)};
}

// LayerNormalization's epsilon and statistics are float32, so a float64 one is spelled out.
ValueNames write_op(const Normalize& op, const Outgoing& n) {
  BodyWriter& out = n.out;
  if (op.centered && n.element == ElementType::kFloat32) {
    const ValueName ones =
        out.add("Expand", {out.scalar(n.element, 1), out.sizes({n.result_shape().back()})});
    return {out.add("LayerNormalization", {n.x[0], ones},
                    {{"epsilon", static_cast<float>(op.epsilon)}})};
  }
  const std::vector<int> last = {n.node.result()->rank() - 1};
  const ValueName x = op.centered ? write_centered(out, n.x[0], last) : n.x[0];
  const ValueName square =
      out.add("Add", {write_mean_square(out, x, last), out.scalar(n.element, op.epsilon)});
  return {out.add("Div", {x, out.add("Sqrt", {square})})};
}

ValueNames write_op(const Softmax& op, const Outgoing& n) { return {n.out.add(op.name(), n.x)}; }

ValueNames write_op(const Gather& op, const Outgoing& n) {
  const OnnxAttributes axis = {{"axis", integer_attribute(op.axis)}};
  const Shape& indices = n.node.operand(1)->shape();
  if (element_count(indices) == indices[op.axis]) {
    return {n.out.add("Gather", {n.x[0], n.out.reshape(n.x[1], {indices[op.axis]})}, axis)};
  }
  const ValueName all = n.out.add("Expand", {n.x[1], n.out.sizes(n.result_shape())});
  return {n.out.add("GatherElements", {n.x[0], all}, axis)};
}

ValueNames write_op(const Scatter& op, const Outgoing& n) {
  constexpr std::array kReductions = {"none", "add", "mul", "min", "max"};
  const ValueName all = n.out.add("Expand", {n.x[1], n.out.sizes(n.node.operand(2)->shape())});
  return {n.out.add("ScatterElements", {n.x[0], all, n.x[2]},
                    {{"axis", integer_attribute(op.axis)},
                     {"reduction", kReductions.at(static_cast<std::size_t>(op.kind))}})};
}

ValueNames write_op(const TopK& op, const Outgoing& n) {
  return n.out.add_with_outputs(2, "TopK", {n.x[0], n.out.sizes({op.count})},
                                {{"largest", truth_attribute(op.largest)}});
}

ValueNames write_op(const CumSum& /*op*/, const Outgoing& n) {
  return {n.out.add("CumSum", {n.x[0], n.out.size(-1)})};
}

ValueNames write_op(const Determinant& /*op*/, const Outgoing& n) {
  return {n.out.add("Det", {n.x[0]})};
}

ValueNames write_op(const AlignRegions& op, const Outgoing& n) {
  return {n.out.add(
      "RoiAlign", n.x,
      {{"coordinate_transformation_mode", op.is_half_pixel ? "half_pixel" : "output_half_pixel"},
       {"mode", op.takes_maximum ? "max" : "avg"},
       {"output_height", op.bins[0]},
       {"output_width", op.bins[1]},
       {"sampling_ratio", op.samples},
       {"spatial_scale", op.scale}})};
}

OnnxAttributes window_attributes(const std::vector<Window>& windows) {
  const auto each = [&](std::int64_t Window::* member) {
    Extents values;
    for (const Window& window : windows) {
      values.push_back(std::max<std::int64_t>(window.*member, 0));
    }
    return values;
  };
  Extents pads = each(&Window::pad_before);
  std::ranges::copy(each(&Window::pad_after), std::back_inserter(pads));
  return {{"kernel_shape", each(&Window::size)},
          {"strides", each(&Window::stride)},
          {"dilations", each(&Window::dilation)},
          {"pads", pads}};
}

// Runtimes lack a float64 Conv, which is how a convolution of integers is imported. So each spatial
// axis is gathered into [windows, taps], and the taps are contracted with the weights.
ValueName write_convolution_as_matmul(const Convolution& op, const Outgoing& n) {
  BodyWriter& out = n.out;
  const int spatial = static_cast<int>(op.windows.size());
  Shape pads(2 * n.operand_shape().size(), 0);
  for (int i = 0; i < spatial; ++i) {
    pads[2 + i] = op.windows[i].pad_before;
    pads[spatial + 4 + i] = op.windows[i].pad_after;
  }
  ValueName patches = out.add("Pad", {n.x[0], out.sizes(pads)});
  const auto steps = [&](const Dim& count, std::int64_t step, const Shape& shape) {
    return out.reshape(out.add("Range", {out.size(0), out.size(count * step), out.size(step)}),
                       shape);
  };
  const Shape& weights = n.node.operand(1)->shape();
  Shape grouped_patches = {n.operand_shape()[0], op.groups, weights[1]};
  for (int i = 0; i < spatial; ++i) {
    const Window& window = op.windows[i];
    const Dim& count = n.result_shape()[2 + i];
    const ValueName taps = out.add("Add", {steps(count, window.stride, {count, 1}),
                                           steps(window.size, window.dilation, {1, window.size})});
    patches = out.add("Gather", {patches, taps}, {{"axis", integer_attribute(2 + 2 * i)}});
    grouped_patches.insert(grouped_patches.end(), {count, window.size});
  }
  Shape grouped_weights = weights;
  grouped_weights[0] = floor_div(weights[0], op.groups);
  grouped_weights.insert(grouped_weights.begin(), op.groups);
  constexpr std::array kEquations = {"ngcxi,gmci->ngmx", "ngcxiyj,gmcij->ngmxy",
                                     "ngcxiyjzk,gmcijk->ngmxyz"};
  const ValueName product = out.add(
      "Einsum", {out.reshape(patches, grouped_patches), out.reshape(n.x[1], grouped_weights)},
      {{"equation", kEquations.at(spatial - 1)}});
  return out.reshape(product, n.result_shape());
}

ValueNames write_op(const Convolution& op, const Outgoing& n) {
  if (n.element == ElementType::kFloat64 && !op.transposed) {
    return {write_convolution_as_matmul(op, n)};
  }
  OnnxAttributes attributes = window_attributes(op.windows);
  attributes["group"] = op.groups;
  if (op.transposed) {
    Extents extra;
    for (const Window& window : op.windows) {
      extra.push_back(std::max<std::int64_t>(-window.pad_after, 0));
    }
    attributes["output_padding"] = extra;
  }
  return {n.out.add(op.name(), n.x, attributes)};
}

ValueNames write_op(const Pool& op, const Outgoing& n) {
  OnnxAttributes attributes = window_attributes(op.windows);
  if (op.kind == PoolKind::kPaddedMean) attributes["count_include_pad"] = truth_attribute(true);
  return {n.out.add(op.kind == PoolKind::kMax ? "MaxPool" : "AveragePool", n.x, attributes)};
}

// A function that takes an alpha or a beta has the next one of that list.
void add_gate_functions(const std::vector<GateFunction>& functions, OnnxAttributes& attributes) {
  using enum GateFunction::Kind;
  std::vector<std::string> names;
  std::vector<float> alphas;
  std::vector<float> betas;
  for (const auto& [kind, alpha, beta] : functions) {
    names.emplace_back(GateFunction::kNames.at(static_cast<std::size_t>(kind)));
    const bool has_beta = kind == kAffine || kind == kScaledTanh || kind == kHardSigmoid;
    if (has_beta || kind == kLeakyRelu || kind == kThresholdedRelu || kind == kElu) {
      alphas.push_back(alpha);
    }
    if (has_beta) betas.push_back(beta);
  }
  if (!names.empty()) attributes["activations"] = names;
  if (!alphas.empty()) attributes["activation_alpha"] = alphas;
  if (!betas.empty()) attributes["activation_beta"] = betas;
}

ValueNames write_op(const Recurrent& op, const Outgoing& n) {
  if (op.gate_positions != kOnnxGatePositions) unsupported("ONNX has only one order of gates");
  constexpr std::array kCells = {"RNN", "GRU", "LSTM"};
  constexpr std::array kDirections = {"forward", "reverse", "bidirectional"};
  OnnxAttributes attributes = {
      {"direction", kDirections.at(static_cast<std::size_t>(op.direction))},
      {"hidden_size", n.node.result(Recurrent::kFinalHidden)->shape().back().constant()}};
  add_gate_functions(op.functions, attributes);
  if (op.clip) attributes["clip"] = *op.clip;
  if (op.coupled_gates) attributes["input_forget"] = truth_attribute(true);
  if (op.linear_before_reset) attributes["linear_before_reset"] = truth_attribute(true);

  // ONNX has the lengths before the initial states.
  ValueNames inputs = n.x;
  if (op.has_lengths) inputs.pop_back();
  inputs.insert(inputs.begin() + Recurrent::kHidden, op.has_lengths ? n.x.back() : "");
  ValueNames results = n.out.add_with_outputs(
      1 + state_count(op.cell), kCells.at(static_cast<std::size_t>(op.cell)), inputs, attributes);
  results[0] = n.out.reshape(write_transpose(n.out, results[0], {0, 2, 1, 3}), n.result_shape());
  return results;
}

ValueNames write_op(const Fusion& op, const Outgoing& n) {
  return n.out.call(op.attributes() + "_fusion", *op.body, n.x);
}

ValueNames write_op(const If& op, const Outgoing& n) {
  const ValueNames arguments(n.x.begin() + 1, n.x.end());
  return n.out.add_with_outputs(static_cast<int>(n.node.results().size()), "If", {n.x[0]},
                                {{"then_branch", n.out.subgraph(*op.then_branch, {}, arguments)},
                                 {"else_branch", n.out.subgraph(*op.else_branch, {}, arguments)}});
}

// ONNX's body also takes the condition, and sees the invariant values by their names.
ValueNames write_op(const Loop& op, const Outgoing& n) {
  const ValueNames inputs(n.x.begin(), n.x.begin() + 2 + op.carried);
  ValueNames arguments = n.x;
  std::vector<OnnxPort> parameters;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    arguments[i] = n.out.new_name();
    parameters.push_back(port_of(arguments[i], n.node.operand(i)->type()));
  }
  arguments.erase(arguments.begin() + 1);
  return n.out.add_with_outputs(static_cast<int>(n.node.results().size()), "Loop", inputs,
                                {{"body", n.out.subgraph(*op.body, parameters, arguments)}});
}

// Nothing if the node's op is none of `Ops`.
template <class... Ops>
ValueNames write_one_of(const Outgoing& n) {
  ValueNames results;
  const auto write_if_set = [&](const auto* op) {
    if (op != nullptr) results = write_op(*op, n);
  };
  (write_if_set(n.node.as<Ops>()), ...);
  return results;
}

}  // namespace

ValueNames write_node(BodyWriter& writer, const Node& node, const ValueNames& operands) {
  if (node.op().has_expansion()) return writer.call(node.op().name(), expansion_of(node), operands);
  Outgoing outgoing = {writer, node, operands};
  ValueNames results = write_one_of<Constant, SizeValue, Iota, RandomKey, CheckedDivisor, Cast,
                                    Reshape, Transpose, Slice, Concat, Fusion, If, Loop>(outgoing);
  if (!results.empty()) return results;

  for (int i = 0; i < std::ssize(operands); ++i) {
    if (i == 0 && is_pointwise(node.result(), PointwiseKind::kSelect)) continue;
    const ElementType element = node.operand(i)->element();
    outgoing.element = working_type(node, element);
    if (outgoing.element != element) outgoing.x[i] = writer.cast(operands[i], outgoing.element);
  }
  results =
      write_one_of<Pointwise, Broadcast, Contract, Reduce, Normalize, Softmax, Gather, Scatter,
                   TopK, CumSum, Determinant, AlignRegions, Convolution, Pool, Recurrent>(outgoing);
  if (results.empty()) unsupported(node.op().name(), " has no form in ONNX");
  for (const Value* result : node.results()) {
    ValueName& name = results.at(result->index());
    const ElementType wanted = result->element();
    const bool is_other_real =
        is_real(wanted) && is_real(outgoing.element) && wanted != outgoing.element;
    if (working_type(node, wanted) != wanted || is_other_real) name = writer.cast(name, wanted);
  }
  return results;
}

}  // namespace fuseline
