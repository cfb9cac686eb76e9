// A graph at some stage of compilation, as graph-dump shows it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backends/executable.h"
#include "tools/dump/modules.h"

namespace fuseline {

struct Dump {
  const Graph& graph;
  std::string stage;   // "imported", "fused" or "plan".
  std::string target;  // Such as "NVIDIA H100"; empty before fusion.
  std::vector<Remark> remarks;
  // The plan, and the inputs that it is for.
  std::optional<PlanSummary> plan;
  std::map<std::string, Extents> input_shapes;
  ModuleNames modules;
};

std::string to_text(const Dump& dump);
std::string to_json(const Dump& dump);
std::string to_dot(const Dump& dump);
// Lays out `to_dot` as "svg" or "png", with Graphviz's program `dot`. Throws if that is missing.
std::string to_picture(const Dump& dump, const std::string& format);

// One line, such as "plan for NVIDIA H100: 3 launches, 1.5 MiB of workspace".
std::string headline(const Dump& dump);
// The ops that compute, with fusions opened up: how many, and which, as in {"Normalize", "2 x
// Add"}.
std::int64_t count_ops(const Graph& graph);
std::vector<std::string> tally_ops(const Graph& graph);
// A line for each fusion, such as "projection: Normalize, 4 x Contract, 2 x Sigmoid (block.gate)".
std::vector<std::string> describe_fusions(const Graph& graph, const ModuleNames& modules = {});
// "512 B", "1.5 MiB"
std::string describe_bytes(std::int64_t bytes);
// The op, with a fusion's kind, and the model's name for the node if it has one.
std::string describe_node(const Node& node);
// Kernels and library calls.
std::int64_t count_launches(const PlanSummary& plan);

// Rows of cells as lines, indented, with the columns aligned.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

}  // namespace fuseline
