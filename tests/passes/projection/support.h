#pragma once

#include <algorithm>

#include "backends/device.h"
#include "passes/memory_plan.h"
#include "passes/projection/body.h"
#include "tools/conformance/inputs.h"

namespace fuseline {

inline Graph optimized_for_h100(const Graph& graph, int channel_groups = 1) {
  Graph copy = graph.clone();
  optimize(copy, {.target = Target::h100(), .slicing = {channel_groups}});
  return copy;
}

inline std::int64_t launches(const Graph& graph) {
  return std::ranges::count_if(graph.nodes(), [](const Node* node) { return !is_free(*node); });
}

inline std::int64_t projection_fusions(const Graph& graph) {
  return std::ranges::count_if(graph.nodes(), [](const Node* node) {
    return fusion_body(*node, kProjectionFusion) != nullptr;
  });
}

inline InputSpec pairs_of(std::int64_t batch, std::int64_t n) {
  return {.sizes = {{"batch", batch}, {"n", n}}};
}

}  // namespace fuseline
