// The IR, for a front end in Python to build: the classes Dim, Value and Graph.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "ops/builder.h"

namespace fuseline::python {

// A graph in the making. Its values live as long as it does.
struct OpenGraph {
  OpenGraph() = default;
  OpenGraph(const OpenGraph&) = delete;
  OpenGraph& operator=(const OpenGraph&) = delete;

  Graph graph;
  std::string node_name;  // Of the nodes that are added next.

  Builder builder() { return Builder(graph, node_name); }
};

void define_graph(nanobind::module_& module);

}  // namespace fuseline::python
