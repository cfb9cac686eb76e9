#include "serialization/export/body_writer.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "graph/host_tensor.h"
#include "serialization/export/export.h"
#include "serialization/onnx/onnx_format.h"

namespace fuseline {
namespace {

constexpr const char* kFusionDomain = "fuseline";

std::string unused_prefix(const Graph& graph) {
  std::string prefix = "%";
  const auto starts_so = [&](const std::string& name) { return name.starts_with(prefix); };
  while (std::ranges::any_of(graph.input_names(), starts_so) ||
         std::ranges::any_of(graph.output_names(), starts_so)) {
    prefix += '%';
  }
  return prefix;
}

}  // namespace

std::string export_onnx(const Graph& graph, const Tensors& values) {
  return serialize_model(BodyWriter::write_model(graph, values));
}

OnnxModel BodyWriter::write_model(const Graph& graph, const Tensors& values) {
  Shared shared = {.model = {.opsets = {{"", kOpset}}}, .prefix = unused_prefix(graph)};
  BodyWriter writer(shared, Kind::kModel, nullptr);
  for (const Value* input : graph.inputs()) {
    writer.body_.inputs.push_back(port_of(graph.input_names()[input->index()], input->type()));
  }
  if (graph.outputs().empty()) unsupported("the graph's structure depends on its data");
  writer.write(graph, graph.input_names(), graph.output_names(), values);
  shared.model.graph = std::move(writer.body_);
  return std::move(shared.model);
}

void BodyWriter::write(const Graph& graph, const ValueNames& arguments,
                       const ValueNames& output_names, const Tensors& values) {
  std::unordered_map<const Value*, ValueName> names;
  // A computed size is looked up only by nodes that come after its value.
  for (const auto& [symbol, value] : graph.computed_sizes()) {
    computed_sizes_[symbol] = &names[value];
  }
  for (const Value* input : graph.inputs()) names[input] = arguments.at(input->index());
  for (const Node* node : graph.nodes()) {
    ValueNames operands;
    for (const Value* operand : node->operands()) operands.push_back(names.at(operand));
    const ValueNames results = write_node(*this, *node, operands);
    for (const Value* result : node->results()) names[result] = results.at(result->index());
  }
  if (kind_ == Kind::kModel) broken_conditions_ = count_broken_conditions(graph, values);
  std::unordered_set<ValueName> defined(arguments.begin(), arguments.end());
  for (std::size_t i = 0; i < output_names.size(); ++i) {
    const Value* output = graph.outputs()[i];
    // A model may list an output twice, or an input as an output, but defines each name once.
    if (defined.insert(output_names[i]).second) {
      body_.nodes.push_back({"Identity", {failing_if_broken(names.at(output))}, {output_names[i]}});
    }
    body_.outputs.push_back(port_of(output_names[i], output->type()));
  }
}

ValueName BodyWriter::count_broken_conditions(const Graph& graph, const Tensors& values) {
  ValueName total;
  const auto count = [&](const ValueName& is_broken) {
    const ValueName broken =
        add("ReduceSum", {cast(is_broken, ElementType::kInt64)}, {{"keepdims", std::int64_t{0}}});
    total = total.empty() ? broken : add("Add", {total, broken});
  };
  Shape assumed(graph.assumptions().begin(), graph.assumptions().end());
  for (const auto& [symbol, value] : graph.computed_sizes()) assumed.push_back(Dim::symbol(symbol));
  if (!assumed.empty()) count(add("Less", {sizes(assumed), size(0)}));
  for (const auto& [input, value] : values) {
    constexpr ElementType kWide = ElementType::kFloat64;
    count(add("Not", {add("Equal", {cast(input, kWide), cast(constant(value), kWide)})}));
  }
  return total;
}

// ONNX has no assertion, but an index out of range is an error that names its node.
ValueName BodyWriter::failing_if_broken(const ValueName& x) {
  if (broken_conditions_.empty()) return x;
  ValueName checked = add("Gather", {add("Unsqueeze", {x, sizes({0})}), broken_conditions_});
  body_.nodes.back().name = "the model was exported for other sizes or values " + checked;
  return checked;
}

ValueName BodyWriter::new_name() { return absl::StrCat(shared_.prefix, shared_.names++); }

ValueNames BodyWriter::new_names(std::size_t count) {
  ValueNames names(count);
  std::ranges::generate(names, [&] { return new_name(); });
  return names;
}

ValueName BodyWriter::add(const std::string& op, ValueNames inputs, OnnxAttributes attributes) {
  return add_with_outputs(1, op, std::move(inputs), std::move(attributes)).front();
}

ValueNames BodyWriter::add_with_outputs(int count, const std::string& op, ValueNames inputs,
                                        OnnxAttributes attributes) {
  body_.nodes.push_back({op, std::move(inputs), new_names(count), std::move(attributes)});
  return body_.nodes.back().outputs;
}

ValueName BodyWriter::constant(const Tensor& value) {
  if (kind_ != Kind::kModel) return add("Constant", {}, {{"value", value}});
  return body_.initializers.emplace(new_name(), value).first->first;
}

ValueName BodyWriter::scalar(ElementType type, double value) {
  return constant(tensor_of_reals(type, {}, {&value, 1}));
}

ValueName BodyWriter::cast(const ValueName& x, ElementType to) {
  return add("Cast", {x}, {{"to", std::int64_t{onnx_code_of(to)}}});
}

ValueName BodyWriter::sizes(const Shape& elements) {
  if (is_static(elements)) {
    return constant(
        tensor_of_integers(ElementType::kInt64, {std::ssize(elements)}, evaluate(elements, {})));
  }
  ValueNames parts;
  for (const Dim& element : elements) parts.push_back(one_size(element));
  return parts.size() == 1 ? parts[0] : add("Concat", parts, {{"axis", std::int64_t{0}}});
}

ValueName BodyWriter::size(const Dim& size) { return reshape(one_size(size), {}); }

ValueName BodyWriter::reshape(const ValueName& x, const Shape& shape) {
  return add("Reshape", {x, sizes(shape)}, {{"allowzero", std::int64_t{1}}});
}

ValueName BodyWriter::one_size(const Dim& size) {
  ValueName& name = sizes_[(size.as_symbol() ? "symbol " : "") + size.to_string()];
  if (name.empty()) name = compute_size(size);
  return name;
}

ValueName BodyWriter::compute_size(const Dim& size) {
  if (size.is_constant()) return sizes({size});
  if (size.as_symbol()) return find_symbol(size);
  const Dim::Parts parts = size.parts();
  const ValueNames both = {one_size(parts.left), one_size(parts.right)};
  switch (parts.operation) {
    case Dim::Operation::kSum:
      return add("Add", both);
    case Dim::Operation::kProduct:
      return add("Mul", both);
    case Dim::Operation::kMin:
      return add("Min", both);
    case Dim::Operation::kMax:
      return add("Max", both);
    case Dim::Operation::kQuotient:
      break;
  }
  // Div truncates, but the remainder of Mod makes it round down.
  return add("Div", {add("Sub", {both[0], add("Mod", both)}), both[1]});
}

ValueName BodyWriter::find_symbol(const Dim& symbol) {
  if (kind_ == Kind::kSubgraph) return outer_->one_size(symbol);
  if (kind_ == Kind::kFunction) {
    size_arguments_.push_back(outer_->one_size(symbol));
    return body_.inputs.emplace_back(OnnxPort{new_name()}).name;
  }
  if (const auto found = computed_sizes_.find(symbol.to_string()); found != computed_sizes_.end()) {
    return reshape(*found->second, {1});
  }
  for (const OnnxPort& input : body_.inputs) {
    const auto axis = std::ranges::find(*input.shape, OnnxSize(symbol.to_string()));
    if (axis == input.shape->end()) continue;
    const std::int64_t start = axis - input.shape->begin();
    return add("Shape", {input.name}, {{"start", start}, {"end", start + 1}});
  }
  internal_error("no input has the size '", symbol.to_string(), "'");
}

ValueNames BodyWriter::call(const std::string& function, const Graph& body, ValueNames arguments) {
  BodyWriter inner(shared_, Kind::kFunction, this);
  const ValueNames parameters = new_names(arguments.size());
  for (const ValueName& parameter : parameters) inner.body_.inputs.push_back({parameter});
  inner.write(body, parameters, new_names(body.outputs().size()));

  OnnxModel& model = shared_.model;
  const std::string name = absl::StrCat(function, "_", model.functions.size());
  model.opsets[kFusionDomain] = 1;
  model.functions[{kFusionDomain, name, ""}] = {.body = std::move(inner.body_),
                                                .opsets = model.opsets};
  arguments.insert(arguments.end(), inner.size_arguments_.begin(), inner.size_arguments_.end());
  ValueNames results = add_with_outputs(static_cast<int>(body.outputs().size()), name, arguments);
  body_.nodes.back().domain = kFusionDomain;
  return results;
}

OnnxAttribute BodyWriter::subgraph(const Graph& body, std::vector<OnnxPort> parameters,
                                   const ValueNames& arguments) {
  BodyWriter inner(shared_, Kind::kSubgraph, this);
  inner.body_.inputs = std::move(parameters);
  inner.write(body, arguments, new_names(body.outputs().size()));
  return std::make_shared<const OnnxGraph>(std::move(inner.body_));
}

}  // namespace fuseline
