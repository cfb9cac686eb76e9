// An op is a box, a fusion a frame around its body, and a constant a line in the box of its user.
// A large graph is drawn as an overview, where a fusion is one box and a Reshape is left out.
#include <unordered_map>
#include <utility>

#include "absl/strings/str_join.h"
#include "ops/fused/fusion.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "tools/dump/drawing.h"
#include "tools/dump/dump.h"

namespace fuseline {
namespace {

using Lines = Drawing::Lines;

constexpr std::int64_t kMostOpsInFull = 120;
constexpr Drawing::Fill kOpFill = {"white", "op"};
constexpr Drawing::Fill kPortFill = {"#d7e7fa", "input or output"};
constexpr Drawing::Fill kFusionFill = {"#fdf1d6", "fusion: ops that run as one"};
constexpr Drawing::Fill kRemarkFill = {"#fbdcdc", "near miss, with the reason"};
constexpr Drawing::Fill kRegionFill = {"#eef1f4", "branch or loop body"};

void append_lines(Lines& lines, const Lines& more) {
  lines.insert(lines.end(), more.begin(), more.end());
}

// Exporters name a node by its path in the model, whose end says the most.
std::string end_of_name(const std::string& name) {
  constexpr std::size_t kLongest = 60;
  return name.size() <= kLongest ? name : "..." + name.substr(name.size() - kLongest);
}

Lines tally_in_lines(const Graph& body) {
  constexpr std::size_t kWidth = 32;
  Lines lines = {""};
  for (const std::string& part : tally_ops(body)) {
    if (!lines.back().empty()) lines.back() += ", ";
    if (lines.back().size() >= kWidth) lines.emplace_back();
    lines.back() += part;
  }
  return lines;
}

class DotWriter {
 public:
  explicit DotWriter(const Dump& dump)
      : graph_(dump.graph),
        modules_(dump.modules),
        is_overview_(count_ops(dump.graph) > kMostOpsInFull),
        drawing_(headline(dump) + (is_overview_ ? " (reshapes are not drawn)" : "")) {
    if (dump.plan) note_plan(*dump.plan);
    for (const Remark& remark : dump.remarks) remarks_[remark.node].push_back(remark.text);
  }

  std::string write() && {
    for (const Value* input : graph_.inputs()) {
      const std::string& name = graph_.input_names()[input->index()];
      origins_[input].box = drawing_.add_box({name, input->type().to_string()}, kPortFill);
      drawing_.name_box(origins_[input].box, name);
    }
    add_nodes(graph_);
    for (std::size_t i = 0; i < graph_.outputs().size(); ++i) {
      const Value* output = graph_.outputs()[i];
      const Lines lines = {graph_.output_names()[i], output->type().to_string()};
      add_arrow(output, drawing_.add_box(lines, kPortFill));
    }
    return std::move(drawing_).finish();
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

  void add_arrow(const Value* from, int to) {
    if (const int box = origins_.at(from).box; box >= 0) drawing_.add_arrow(box, to);
  }

  void add_nodes(const Graph& graph) {
    for (const Node* node : graph.nodes()) {
      const auto* fusion = node->as<Fusion>();
      if (node->as<Constant>() != nullptr) {
        const std::optional<double> scalar = scalar_of(node->result());
        origins_[node->result()].constant =
            scalar ? absl::StrCat(*scalar) : to_string(node->result()->shape());
      } else if (is_overview_ && node->as<Reshape>() != nullptr) {
        origins_[node->result()] = origins_.at(node->operand(0));
      } else if (fusion == nullptr) {
        add_op(*node);
      } else if (is_overview_) {
        add_closed_fusion(*node, *fusion);
      } else {
        add_open_fusion(*node, *fusion);
      }
    }
  }

  void add_open_fusion(const Node& node, const Fusion& fusion) {
    Lines title = {fusion.attributes() + " fusion"};
    append_lines(title, notes_[&node]);
    drawing_.open_frame(title, kFusionFill);
    const Graph& body = *fusion.body;
    for (const Value* input : body.inputs()) {
      origins_[input] = origins_.at(node.operand(input->index()));
    }
    add_nodes(body);
    for (const Value* result : node.results()) {
      origins_[result] = origins_.at(body.outputs()[result->index()]);
    }
    drawing_.close_frame();
  }

  void add_closed_fusion(const Node& node, const Fusion& fusion) {
    Lines lines = {fusion.attributes() + " fusion"};
    append_lines(lines, tally_in_lines(*fusion.body));
    Lines remarks;
    for (const Node* inner : fusion.body->nodes()) append_lines(remarks, take_remarks(*inner));
    add_node_box(node, std::move(lines), remarks, kFusionFill);
  }

  void add_op(const Node& node) {
    const std::vector<const Graph*> regions = node.op().regions();
    for (const Graph* region : regions) add_region(*region, node);

    const std::string attributes = node.op().attributes();
    Lines lines = {node.op().name() + (attributes.empty() ? "" : " ") + attributes};
    Lines constants;
    for (const Value* operand : node.operands()) {
      if (origins_.at(operand).box < 0) constants.push_back(origins_.at(operand).constant);
    }
    if (!constants.empty()) lines.push_back("with constant " + absl::StrJoin(constants, ", "));
    const int box = add_node_box(node, std::move(lines), take_remarks(node), kOpFill);
    for (const Graph* region : regions) {
      for (const Value* output : region->outputs()) add_arrow(output, box);
    }
  }

  // A branch or a loop's body, which leads into its op's box.
  void add_region(const Graph& region, const Node& owner) {
    drawing_.open_frame({"region of " + owner.op().name()}, kRegionFill);
    for (const Value* input : region.inputs()) {
      if (!input->is_used()) continue;
      origins_[input].box = drawing_.add_box({input->type().to_string()}, kPortFill);
    }
    add_nodes(region);
    drawing_.close_frame();
  }

  // `lines` say what the node does.
  int add_node_box(const Node& node, Lines lines, const Lines& remarks, const Drawing::Fill& fill) {
    for (const Value* result : node.results()) lines.push_back(result->type().to_string());
    std::string origin = modules_.of(node);
    if (origin.empty() && is_overview_) origin = node.name();
    if (!origin.empty()) lines.push_back(end_of_name(origin));
    append_lines(lines, notes_[&node]);
    append_lines(lines, remarks);
    const int box = drawing_.add_box(lines, remarks.empty() ? fill : kRemarkFill);
    for (const Value* operand : node.operands()) add_arrow(operand, box);
    for (const Value* result : node.results()) origins_[result].box = box;
    return box;
  }

  // Several ops may come from one node of the model; its remarks go on the first.
  Lines take_remarks(const Node& node) { return std::exchange(remarks_[node.name()], {}); }

  const Graph& graph_;
  const ModuleNames& modules_;
  const bool is_overview_;
  Drawing drawing_;
  std::unordered_map<const Value*, Origin> origins_;
  std::unordered_map<const Node*, Lines> notes_;
  std::unordered_map<std::string, Lines> remarks_;
};

}  // namespace

std::string to_dot(const Dump& dump) { return DotWriter(dump).write(); }

}  // namespace fuseline
