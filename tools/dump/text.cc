#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "graph/print.h"
#include "ops/fused/fusion.h"
#include "ops/source.h"
#include "tools/dump/dump.h"

namespace fuseline {
namespace {

using Rows = std::vector<std::vector<std::string>>;

std::string counted(std::int64_t count, const char* one, const char* many) {
  return absl::StrCat(count, " ", count == 1 ? one : many);
}

// The ops that compute, with fusions opened up.
void collect_op_names(const Graph& graph, std::vector<std::string>& names) {
  for (const Node* node : graph.nodes()) {
    if (const auto* fusion = node->as<Fusion>()) {
      collect_op_names(*fusion->body, names);
    } else if (node->as<Constant>() == nullptr) {
      names.push_back(node->op().name());
    }
  }
}

std::string module_suffix(const Node& node, const ModuleNames& modules) {
  const std::string module = modules.of(node);
  return module.empty() ? "" : " (" + module + ")";
}

std::string steps_table(const PlanSummary& plan, const ModuleNames& modules) {
  Rows rows = {{"step", "action", "detail", "node"}};
  for (const PlanSummary::Step& step : plan.steps) {
    rows.push_back({absl::StrCat(rows.size()), step.action, step.detail,
                    step.node != nullptr
                        ? describe_node(*step.node) + module_suffix(*step.node, modules)
                        : "(an output)"});
  }
  return format_table(rows);
}

std::string slices_table(const PlanSummary& plan) {
  Rows rows = {{"offset", "size", "live at nodes", "holds"}};
  for (const ArenaSlice& slice : plan.slices) {
    rows.push_back(
        {absl::StrCat(slice.offset), describe_bytes(slice.bytes),
         absl::StrCat(slice.first, " to ", slice.last),
         (slice.is_scratch ? "scratch of " : "result of ") + describe_node(*slice.owner)});
  }
  return format_table(rows);
}

}  // namespace

std::int64_t count_ops(const Graph& graph) {
  std::vector<std::string> names;
  collect_op_names(graph, names);
  return std::ssize(names);
}

std::vector<std::string> tally_ops(const Graph& graph) {
  std::vector<std::string> names;
  collect_op_names(graph, names);
  std::vector<std::string> parts;
  while (!names.empty()) {
    const std::string name = names.front();
    const std::size_t count = std::erase(names, name);
    parts.push_back(count == 1 ? name : absl::StrCat(count, " x ", name));
  }
  return parts;
}

std::string headline(const Dump& dump) {
  std::string text = dump.stage + (dump.target.empty() ? "" : " for " + dump.target) + ": ";
  if (dump.plan) {
    return absl::StrCat(text, counted(count_launches(*dump.plan), "launch", "launches"), ", ",
                        describe_bytes(dump.plan->workspace_bytes), " of workspace");
  }
  text += counted(count_ops(dump.graph), "op", "ops");
  if (dump.target.empty()) return text;
  const auto nodes = std::ranges::count_if(
      dump.graph.nodes(), [](const Node* node) { return node->as<Constant>() == nullptr; });
  return absl::StrCat(text, " in ", counted(nodes, "node", "nodes"));
}

std::vector<std::string> describe_fusions(const Graph& graph, const ModuleNames& modules) {
  std::vector<std::string> lines;
  for (const Node* node : graph.nodes()) {
    if (const auto* fusion = node->as<Fusion>()) {
      lines.push_back(absl::StrCat(fusion->attributes(), ": ",
                                   absl::StrJoin(tally_ops(*fusion->body), ", "),
                                   module_suffix(*node, modules)));
      continue;
    }
    for (const Graph* region : node->op().regions()) {
      std::ranges::move(describe_fusions(*region, modules), std::back_inserter(lines));
    }
  }
  return lines;
}

std::string describe_bytes(std::int64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return absl::StrFormat("%.*f %s", unit == 0 ? 0 : 1, amount, kUnits.at(unit));
}

std::string describe_node(const Node& node) {
  const auto* fusion = node.as<Fusion>();
  const std::string op = fusion != nullptr ? fusion->attributes() + " fusion" : node.op().name();
  return node.name().empty() ? op : absl::StrCat(op, " '", node.name(), "'");
}

std::int64_t count_launches(const PlanSummary& plan) {
  return std::ranges::count(plan.steps, true, &PlanSummary::Step::is_launch);
}

std::string format_table(const Rows& rows) {
  std::vector<std::size_t> widths;
  for (const std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      absl::StrAppendFormat(&text, "  %-*s", i + 1 < row.size() ? widths[i] : 0, row[i]);
    }
    text += "\n";
  }
  return text;
}

std::string to_text(const Dump& dump) {
  std::string text = headline(dump) + "\n";
  const auto add_section = [&](const char* title, const std::string& body) {
    if (!body.empty()) absl::StrAppend(&text, "\n", title, ":\n", body);
  };
  Rows fusions;
  for (const std::string& line : describe_fusions(dump.graph, dump.modules))
    fusions.push_back({line});
  add_section("fusions", format_table(fusions));
  Rows remarks;
  for (const Remark& remark : dump.remarks) remarks.push_back({remark.node, remark.text});
  add_section("remarks", format_table(remarks));
  if (!dump.plan) {
    add_section("graph", to_string(dump.graph));
    return text;
  }
  Rows inputs;
  for (const auto& [name, shape] : dump.input_shapes) inputs.push_back({name, to_string(shape)});
  add_section("inputs", format_table(inputs));
  add_section("steps", steps_table(*dump.plan, dump.modules));
  if (!dump.plan->slices.empty()) add_section("workspace", slices_table(*dump.plan));
  return text;
}

}  // namespace fuseline
