// Which of the exported program's modules a node came from, such as "encoder.layer.0.attention".
#pragma once

#include <string>
#include <unordered_map>

#include "graph/graph.h"
#include "serialization/onnx/onnx_model.h"

namespace fuseline {

class ModuleNames {
 public:
  ModuleNames() = default;
  explicit ModuleNames(const OnnxGraph& graph) { add_nodes(graph); }

  // Empty if the model does not say. A fusion of several gives "block.{norm, attention}".
  [[nodiscard]] std::string of(const Node& node) const;

 private:
  void add_nodes(const OnnxGraph& graph);

  std::unordered_map<std::string, std::string> by_label_;
};

}  // namespace fuseline
