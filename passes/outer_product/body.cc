#include "passes/outer_product/body.h"

#include "ops/contract.h"
#include "ops/source.h"
#include "passes/projection/body.h"

namespace fuseline {

OuterProductBody::OuterProductBody(const Graph& body) : result(body.outputs()[0]) {
  for (Value* value : elementwise_cone({result})) {
    if (value->defined_by<Contract>() != nullptr) {
      sums = value;
    } else if (!is_tile_arithmetic(value) && !scalar_of(value)) {
      sides.push_back(value);
    }
  }
  const Value* outer = sums->source(0)->source();
  lhs = outer->source(0);
  rhs = outer->source(1);
  weight = sums->source(1);
}

}  // namespace fuseline
