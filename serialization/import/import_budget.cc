#include "serialization/import/import_budget.h"

#include "ops/fourier.h"
#include "ops/source.h"
#include "serialization/import/import_limits.h"

namespace fuseline {
namespace {

void require_few_nodes(std::int64_t count) {
  if (count > kMostNodes) {
    exhausted("the model expands to more than the limit of ", kMostNodes, " nodes");
  }
}

}  // namespace

void ImportBudget::note_stored(const Tensor& tensor) {
  if (counted_.insert(tensor.data()).second) stored_elements_ += tensor.size();
}

void ImportBudget::add_onnx_node() { require_few_nodes(++onnx_nodes_); }

void ImportBudget::add_nodes(std::span<Node* const> nodes) {
  nodes_ += std::ssize(nodes);
  require_few_nodes(nodes_);
  for (const Node* node : nodes) {
    if (const auto* fourier = node->as<Fourier>()) {  // A back end may need its matrix.
      computed_elements_ += element_count(fourier->matrix_shape(node->operand(0)->type()));
    }
    const auto* constant = node->as<Constant>();
    if (constant != nullptr && counted_.insert(constant->value.data()).second) {
      computed_elements_ += constant->value.size();
    }
  }
  const std::int64_t limit = kMostComputedElements + kComputedPerStored * stored_elements_;
  if (computed_elements_ > limit) {
    exhausted("the constants that the model computes pass the limit of ", limit, " elements");
  }
}

}  // namespace fuseline
