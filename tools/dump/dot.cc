// An op is a box, a fusion a frame around its body, and a constant a line in the box of its user.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "ops/fusion.h"
#include "ops/source.h"
#include "tools/dump/dump.h"

namespace fuseline {
namespace {

using Lines = std::vector<std::string>;

constexpr std::size_t kLongestLine = 100;
constexpr const char* kPreamble = R"(digraph model {
graph [fontname=Helvetica, fontsize=14, labelloc=t, nodesep=0.2, ranksep=0.22, bgcolor=white];
node [fontname=Helvetica, fontsize=10, shape=box, height=0.2, margin="0.1,0.04",
      style="filled,rounded", fillcolor=white, color="#5b6673"];
edge [color="#5b6673", arrowsize=0.6];
)";
constexpr const char* kPortStyle = R"(, fillcolor="#d7e7fa")";

// A name from a model may hold anything; here it is only text. JSON's writer mends bad UTF-8.
std::string label_line(std::string text) {
  if (text.size() > kLongestLine) text = text.substr(0, kLongestLine) + "...";
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' '; }, ' ');
  const std::string quoted =
      nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  return absl::StrReplaceAll(quoted.substr(1, quoted.size() - 2), {{"&", "&amp;"}});
}

std::string label_attribute(Lines lines) {
  for (std::string& line : lines) line = label_line(line);
  return absl::StrCat("label=\"", absl::StrJoin(lines, "\\n"), "\"");
}

class DotWriter {
 public:
  std::string write(const Dump& dump) && {
    if (dump.plan) note_plan(*dump.plan);
    for (const Remark& remark : dump.remarks) remarks_[remark.node].push_back(remark.text);
    absl::StrAppend(&text_, label_attribute({headline(dump)}), ";\n");
    const Graph& graph = dump.graph;
    for (const Value* input : graph.inputs()) {
      origins_[input] = {
          add_box({graph.input_names()[input->index()], input->type().to_string()}, kPortStyle),
          ""};
    }
    add_nodes(graph);
    for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
      const Value* output = graph.outputs()[i];
      add_edge(output, add_box({graph.output_names()[i], output->type().to_string()}, kPortStyle));
    }
    // An edge inside a frame would pull both of its ends in, so all come last.
    for (const auto& [from, to] : edges_) absl::StrAppend(&text_, "n", from, " -> n", to, ";\n");
    return text_ + "}\n";
  }

 private:
  struct Origin {
    int box = -1;          // Negative for a constant.
    std::string constant;  // Its description.
  };

  void note_plan(const PlanSummary& plan) {
    for (int number = 0; const PlanSummary::Step& step : plan.steps) {
      notes_[step.node].push_back(absl::StrCat("step ", ++number, ": ", step.action));
    }
    for (const ArenaSlice& slice : plan.slices) {
      notes_[slice.owner].push_back(
          absl::StrCat(slice.is_scratch ? "scratch: " : "result: ", describe_bytes(slice.bytes),
                       " at offset ", slice.offset));
    }
  }

  int add_box(const Lines& lines, const char* style = "") {
    absl::StrAppend(&text_, "n", ids_, " [", label_attribute(lines), style, "];\n");
    return ids_++;
  }

  void add_edge(const Value* from, int to) {
    if (const int box = origins_.at(from).box; box >= 0) edges_.emplace(box, to);
  }

  void open_frame(const Lines& title, const char* fill) {
    absl::StrAppend(&text_, "subgraph cluster_", ids_++, " {\n", label_attribute(title),
                    "; labeljust=l; fontsize=11; style=\"filled,rounded\"; color=\"#b08a3e\"; "
                    "fillcolor=\"",
                    fill, "\";\n");
  }

  void add_nodes(const Graph& graph) {
    for (const Node* node : graph.nodes()) {
      if (node->as<Constant>() != nullptr) {
        const std::optional<double> scalar = scalar_of(node->result());
        origins_[node->result()] = {.constant = scalar ? absl::StrCat(*scalar)
                                                       : to_string(node->result()->shape())};
      } else if (const auto* fusion = node->as<Fusion>()) {
        add_fusion(*node, *fusion);
      } else {
        add_op(*node);
      }
    }
  }

  void add_fusion(const Node& node, const Fusion& fusion) {
    Lines title = notes_[&node];
    title.insert(title.begin(), fusion.attributes() + " fusion");
    open_frame(title, "#fdf1d6");
    const Graph& body = *fusion.body;
    for (const Value* input : body.inputs())
      origins_[input] = origins_.at(node.operand(input->index()));
    add_nodes(body);
    for (const Value* result : node.results())
      origins_[result] = origins_.at(body.outputs()[result->index()]);
    text_ += "}\n";
  }

  void add_op(const Node& node) {
    Lines lines = {node.op().name()};
    if (const std::string attributes = node.op().attributes(); !attributes.empty())
      lines[0] += " " + attributes;
    Lines constants;
    for (const Value* operand : node.operands()) {
      if (origins_.at(operand).box < 0) constants.push_back(origins_.at(operand).constant);
    }
    if (!constants.empty()) lines.push_back("with constant " + absl::StrJoin(constants, ", "));
    for (const Value* result : node.results()) lines.push_back(result->type().to_string());
    std::ranges::copy(notes_[&node], std::back_inserter(lines));
    // Several ops may come from one node of the model; its remarks go on the first.
    const auto remarks = remarks_.extract(node.name());
    if (remarks) std::ranges::copy(remarks.mapped(), std::back_inserter(lines));

    const int box = add_box(lines, remarks ? R"(, fillcolor="#fbdcdc")" : "");
    for (const Value* operand : node.operands()) add_edge(operand, box);
    for (const Value* result : node.results()) origins_[result] = {box, ""};
    for (const Graph* region : node.op().regions()) add_region(*region, node, box);
  }

  // A branch or a loop's body, which leads into its op's box.
  void add_region(const Graph& region, const Node& owner, int owner_box) {
    open_frame({"region of " + owner.op().name()}, "#eef1f4");
    for (const Value* input : region.inputs()) {
      if (input->is_used())
        origins_[input] = {add_box({input->type().to_string()}, kPortStyle), ""};
    }
    add_nodes(region);
    for (const Value* output : region.outputs()) add_edge(output, owner_box);
    text_ += "}\n";
  }

  std::string text_ = kPreamble;
  int ids_ = 0;
  std::unordered_map<const Value*, Origin> origins_;
  std::unordered_map<const Node*, Lines> notes_;
  std::unordered_map<std::string, Lines> remarks_;
  std::set<std::pair<int, int>> edges_;
};

}  // namespace

std::string to_dot(const Dump& dump) { return DotWriter().write(dump); }

}  // namespace fuseline
