#include "runtime/large_weights.h"

#include <algorithm>
#include <ranges>

#include "ops/builder.h"
#include "ops/contract.h"
#include "ops/movement.h"
#include "ops/recurrent.h"
#include "ops/source.h"
#include "ops/window.h"

namespace fuseline {
namespace {

// The weights of one kind of op are lifted together, once they take so many bytes in all.
struct WeightKind {
  bool (*is_user)(const Node* node);
  std::int64_t fewest_elements;  // Of each.
  std::int64_t fewest_bytes;
};

bool reads_matrix(const Node* node) {
  return node->as<Contract>() != nullptr ||
         (node->as<Transpose>() != nullptr && node->result()->rank() == 2);
}

bool reads_rearranged(const Node* node) {
  return node->as<Convolution>() != nullptr || node->as<Recurrent>() != nullptr;
}

// Matrices that pass the caches come from memory in every call, packed or not. The other ops must
// rearrange a weight input in every call, so they get one only where a copy would hurt more.
constexpr WeightKind kCpuMatrices = {reads_matrix, 1 << 16, 32 << 20};
constexpr WeightKind kCpuRearranged = {reads_rearranged, 1 << 16, 256 << 20};
// Too large for a fused kernel, so a library takes it, either way up.
constexpr WeightKind kGpuMatrices = {reads_matrix, 1 << 20, 32 << 20};

void lift_weights_of_kind(Graph& graph, const WeightKind& kind, std::vector<Tensor>& lifted) {
  Values weights;
  std::int64_t bytes = 0;
  for (const Node* node : graph.nodes()) {
    const auto* constant = node->as<Constant>();
    if (constant != nullptr && is_real(constant->value.type()) &&
        constant->value.size() >= kind.fewest_elements &&
        std::ranges::any_of(node->result()->users(), kind.is_user)) {
      weights.push_back(node->result());
      bytes += constant->value.size_bytes();
    }
  }
  if (bytes < kind.fewest_bytes) return;
  for (Value* weight : weights) {
    const std::string name = absl::StrCat("weight#", lifted.size());
    graph.replace_uses(weight, graph.add_weight(name, weight->type()));
    lifted.push_back(*constant_of(weight));
  }
}

void evaluate_constant_nodes(Graph& graph) {
  for (Node* node : std::vector(graph.nodes())) {
    if (!is_foldable(node->op(), node->operands())) continue;
    const Values results = Builder(graph).emit_all(node->op(), node->operands());
    for (Value* result : node->results()) graph.replace_uses(result, results[result->index()]);
  }
}

}  // namespace

std::vector<Tensor> lift_large_weights(Graph& graph, const PassOptions& options) {
  std::vector<Tensor> lifted;
  if (!options.fusion) {
    evaluate_constant_nodes(graph);
  } else if (options.target.device == Device::kCuda) {
    lift_weights_of_kind(graph, kGpuMatrices, lifted);
  } else {
    lift_weights_of_kind(graph, kCpuMatrices, lifted);
    lift_weights_of_kind(graph, kCpuRearranged, lifted);
  }
  graph.tidy();
  return lifted;
}

void restore_large_weights(Graph& graph, std::span<const Tensor> weights) {
  for (const Tensor& weight : std::views::reverse(weights)) {
    graph.replace_last_input(Builder(graph).constant(weight));
  }
  graph.tidy();
}

}  // namespace fuseline
