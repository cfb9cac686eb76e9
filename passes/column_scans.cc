#include "ops/indexing.h"
#include "ops/movement.h"
#include "passes/outline.h"
#include "passes/passes.h"

namespace fuseline {

void fuse_column_scans(Graph& graph, PassContext& /*context*/) {
  // One thread walks a whole column, so a longer one is better off as a row.
  constexpr std::int64_t kLongestScannedColumn = 256;
  for (Node* scan : std::vector(graph.nodes())) {
    if (scan->as<CumSum>() == nullptr) continue;
    Value* rows = scan->operand(0);
    const Dim& length = rows->shape().back();
    const auto* there = rows->defined_by<Transpose>();
    if (there == nullptr || there->permutation.back() == rows->rank() - 1 ||
        !length.is_constant() || length.constant() > kLongestScannedColumn ||
        scan->result()->is_output() || !scan->result()->has_one_use()) {
      continue;
    }
    Node* user = scan->result()->users()[0];
    const auto* back = user->as<Transpose>();
    if (back != nullptr && back->permutation == inverse_permutation(there->permutation)) {
      outline(graph, kColumnScanFusion, {rows->producer(), scan, user}, {user->result()},
              Captures::kScalarConstants);
    }
  }
}

}  // namespace fuseline
