#include "graph/print.h"

#include <unordered_map>

#include "absl/strings/str_join.h"

namespace fuseline {
namespace {

class GraphPrinter {
 public:
  std::string print(const Graph& graph) && {
    for (const Value* input : graph.inputs()) {
      labels_[input] = "%" + graph.input_names()[input->index()];
      absl::StrAppend(&text_, "input ", labels_[input], " : ", input->type().to_string(), "\n");
    }
    print_nodes(graph, "");
    for (const auto& [symbol, value] : graph.computed_sizes()) {
      absl::StrAppend(&text_, "size ", symbol, " = ", label(value), "\n");
    }
    for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
      absl::StrAppend(&text_, "output ", graph.output_names()[i], " = ", label(graph.outputs()[i]),
                      "\n");
    }
    return std::move(text_);
  }

 private:
  const std::string& label(const Value* value) {
    const auto [entry, is_new] = labels_.try_emplace(value);
    if (is_new) entry->second = absl::StrCat("%", next_label_++);
    return entry->second;
  }

  std::string labels(const Values& values) {
    return absl::StrJoin(values, ", ",
                         [&](std::string* text, const Value* value) { *text += label(value); });
  }

  void print_nodes(const Graph& graph, const std::string& indent) {
    const auto append_type = [](std::string* text, const Value* value) {
      *text += value->type().to_string();
    };
    for (const Node* node : graph.nodes()) {
      absl::StrAppend(&text_, indent, labels(node->results()), " = ", node->op().name());
      if (const std::string attributes = node->op().attributes(); !attributes.empty()) {
        absl::StrAppend(&text_, "<", attributes, ">");
      }
      absl::StrAppend(&text_, "(", labels(node->operands()),
                      ") : ", absl::StrJoin(node->results(), ", ", append_type));
      absl::StrAppend(&text_, node->name().empty() ? "" : "  # ", node->name(), "\n");
      for (const Graph* region : node->op().regions()) {
        absl::StrAppend(&text_, indent, "  (", labels(region->inputs()), ") {\n");
        print_nodes(*region, indent + "    ");
        absl::StrAppend(&text_, indent, "  } -> ", labels(region->outputs()), "\n");
      }
    }
  }

  std::unordered_map<const Value*, std::string> labels_;
  int next_label_ = 0;
  std::string text_;
};

}  // namespace

std::string to_string(const Graph& graph) { return GraphPrinter().print(graph); }

}  // namespace fuseline
