// `fuseline info MODEL`. It also describes a model that does not load, as far as it can be read.
#include <algorithm>
#include <iostream>

#include "absl/strings/str_join.h"
#include "serialization/import/checks.h"
#include "serialization/model_source.h"
#include "tools/cli/commands.h"
#include "tools/dump/dump.h"

namespace fuseline::cli {
namespace {

using Table = std::vector<std::vector<std::string>>;

// Of a model's graph with all that are nested in it.
struct Census {
  std::map<std::string, std::int64_t> ops;
  std::int64_t nodes = 0;
  std::int64_t weights = 0;
  std::int64_t weight_bytes = 0;

  void add(const Tensor& tensor) {
    if (tensor.data() == nullptr) return;  // Its type is not supported.
    weights += tensor.size();
    weight_bytes += tensor.size_bytes();
  }

  void add(const OnnxGraph& graph) {
    for (const auto& [name, tensor] : graph.initializers) add(tensor);
    for (const OnnxNode& node : graph.nodes) {
      ++nodes;
      ++ops[node.domain.empty() ? node.op : node.domain + "." + node.op];
      for (const auto& [name, attribute] : node.attributes) {
        if (const auto* tensor = std::get_if<Tensor>(&attribute)) add(*tensor);
        if (const auto* body = std::get_if<std::shared_ptr<const OnnxGraph>>(&attribute)) {
          add(**body);
        }
      }
    }
  }
};

std::string describe_port(const OnnxPort& port) {
  if (!port.element) return "not stated";
  if (!port.shape) return absl::StrCat(name_of(*port.element), " of any shape");
  const auto append = [](std::string* text, const OnnxSize& size) {
    const auto* name = std::get_if<std::string>(&size);
    *text += name == nullptr ? absl::StrCat(std::get<std::int64_t>(size))
             : name->empty() ? "?"
                             : *name;
  };
  return absl::StrCat(name_of(*port.element), "[", absl::StrJoin(*port.shape, ",", append), "]");
}

Table port_table(const std::vector<OnnxPort>& ports) {
  Table rows;
  for (const OnnxPort& port : ports) rows.push_back({port.name, describe_port(port)});
  return rows;
}

// What import finds out, which the file does not say.
struct Findings {
  Table sizes;
  Table outputs;  // Empty without a graph for all sizes.
  Refusals refusals;
};

Findings findings_of(const Model& model) {
  Findings found;
  try {
    const Graph graph = import_graph(model);
    for (const DeclaredInput& input : declared_inputs(model)) {
      const Shape& imported = graph.inputs()[&input - declared_inputs(model).data()]->shape();
      for (std::size_t axis = 0; axis < imported.size(); ++axis) {
        const std::vector<std::string> row = {absl::StrCat(
            (*input.shape)[axis].to_string(), " is taken to be ", imported[axis].to_string())};
        if ((*input.shape)[axis] != imported[axis] && std::ranges::count(found.sizes, row) == 0) {
          found.sizes.push_back(row);
        }
      }
    }
    for (const auto& [symbol, value] : graph.computed_sizes()) {
      found.sizes.push_back({symbol + " is computed by the model"});
    }
    found.sizes.push_back({graph.outputs().empty()
                               ? "compiled anew for each value of a computed size"
                               : "one graph serves all sizes"});
    for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
      found.outputs.push_back({graph.output_names()[i], graph.outputs()[i]->type().to_string()});
    }
  } catch (const UnknownSize& need) {
    found.sizes = {{absl::StrCat("compiled anew for each shape: ", need.what())}};
  } catch (const UnknownValues& need) {
    found.sizes = {{absl::StrCat("compiled anew for each value: ", need.what())}};
  } catch (const Error& error) {
    if (error.code() != absl::StatusCode::kUnimplemented) throw;
    found.refusals.insert(error.what());
  }
  return found;
}

void print_section(const char* title, const Table& rows) {
  if (!rows.empty()) std::cout << "\n" << title << ":\n" << format_table(rows);
}

void print_model(const OnnxModel& onnx, const Findings& found) {
  Census census;
  census.add(onnx.graph);
  for (const auto& [key, function] : onnx.functions) census.add(function.body);
  const auto append_opset = [](std::string* text, const auto& opset) {
    absl::StrAppend(text, opset.first.empty() ? "ai.onnx" : opset.first, " ", opset.second);
  };
  std::cout << format_table(
      {{"opsets", absl::StrJoin(onnx.opsets, ", ", append_opset)},
       {"nodes", absl::StrCat(census.nodes)},
       {"weights", absl::StrCat(census.weights, " in ", describe_bytes(census.weight_bytes))}});
  print_section("inputs", port_table(onnx.graph.inputs));
  print_section("optional inputs", port_table(onnx.graph.optional_inputs));
  if (found.outputs.empty()) {
    print_section("outputs, as declared", port_table(onnx.graph.outputs));
  }
  print_section("outputs", found.outputs);
  print_section("sizes", found.sizes);
  Table ops;
  for (const auto& [op, count] : census.ops) ops.push_back({op, absl::StrCat(count)});
  print_section("ops", ops);
  Table refusals;
  for (const std::string& refusal : found.refusals) refusals.push_back({refusal});
  print_section("not supported", refusals);
}

}  // namespace

bool model_info_command(const Flags& flags) {
  const absl::StatusOr<Model> model = Model::load(flags.model);
  if (!absl::IsUnimplemented(model.status())) {
    const Model loaded = value_or_throw(model);
    const Findings found = findings_of(loaded);
    print_model(ModelAccess::source(loaded).onnx, found);
    return found.refusals.empty();
  }
  Findings found;
  const OnnxModel onnx = read_model(flags.model, found.refusals);
  find_unsupported(onnx, found.refusals);
  if (found.refusals.empty()) found.refusals.emplace(model.status().message());
  print_model(onnx, found);
  return false;
}

}  // namespace fuseline::cli
