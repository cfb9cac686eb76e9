#pragma once

#include <cstdint>
#include <span>

#include "absl/container/flat_hash_set.h"
#include "graph/graph.h"

namespace fuseline {

// Keeps one import within import_limits.h. Functions, loops and arithmetic on constants each let a
// small file ask for any amount of memory. The `add` functions throw kResourceExhausted.
class ImportBudget {
 public:
  // A tensor that the model holds, which earns room for those computed from it.
  void note_stored(const Tensor& tensor);

  void add_onnx_node();
  // Nodes of the IR, with the constants among them that are not stored.
  void add_nodes(std::span<Node* const> nodes);

 private:
  std::int64_t onnx_nodes_ = 0;
  std::int64_t nodes_ = 0;
  std::int64_t stored_elements_ = 0;
  std::int64_t computed_elements_ = 0;
  absl::flat_hash_set<const void*> counted_;  // The data of tensors.
};

}  // namespace fuseline
