#include "passes/simplify/simplify.h"

#include "ops/contract.h"
#include "ops/weights.h"

namespace fuseline {

void simplify(Graph& graph, PassContext& context) {
  std::vector<Rule> rules;
  for (const std::span<const Rule> family :
       {arithmetic_rules(), condition_rules(), movement_rules(), raising_rules(), matmul_rules()}) {
    rules.insert(rules.end(), family.begin(), family.end());
  }
  merge_duplicates(graph);
  do {
    apply_rules(rules, graph, context);
  } while (merge_duplicates(graph));
}

bool is_projection(const Value* value) {
  return value->producer() != nullptr && is_row_matmul(*value->producer()) &&
         is_weight(value->source(1));
}

}  // namespace fuseline
