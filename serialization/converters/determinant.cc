// Det, by Gaussian elimination with partial pivoting, unrolled over the columns.
#include "ops/indexing.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"

namespace fuseline {
namespace {

Values convert_det(Conversion& node) {
  constexpr std::int64_t kMostRows = 128;
  Value* x = node.widened(node.input(0));
  require_rank(x, 2);
  require_real(x->type());
  const Shape batch(x->shape().begin(), x->shape().end() - 2);
  require_equal(x->shape()[x->rank() - 2], x->shape().back(), "the rows and the columns");
  const std::int64_t rows = x->shape().back().constant();
  if (rows > kMostRows) unsupported(rows, " rows pass the limit of ", kMostRows);
  x = node.reshape(x, {element_count(batch), rows, rows});
  Value* product = node.filled(x->element(), {x->shape()[0], 1, 1}, 1);
  for (std::int64_t rest = rows - 1; rest >= 0; --rest) {
    Value* chosen =
        lower_arg_extreme(node, node.unary(PointwiseKind::kAbs, node.slice(x, 2, 0, 1)), 1, true);
    Value* top = node.emit(Gather{1}, {x, chosen});
    Value* pivot = node.slice(top, 2, 0, 1);
    product = node.mul(product, node.select(node.equal(chosen, node.size(0)), pivot,
                                            node.unary(PointwiseKind::kNeg, pivot)));
    if (rest == 0) break;
    Value* is_chosen = node.equal(node.add(node.iota(rest, 1, 3), node.size(1)), chosen);
    Value* below = node.select(is_chosen, node.slice(x, 1, 0, 1), node.slice(x, 1, 1, rest));
    Value* divisor = node.select(node.equal(pivot, node.number(x, 0)), node.number(x, 1), pivot);
    Value* factors = node.div(node.slice(below, 2, 0, 1), divisor);
    x = node.sub(node.slice(below, 2, 1, rest), node.mul(factors, node.slice(top, 2, 1, rest)));
  }
  return {node.cast(node.reshape(product, batch), node.input(0)->element())};
}

}  // namespace

OpFamily determinant_ops() { return {{"Det", convert_det, 1, "", "at most 128 rows"}}; }

}  // namespace fuseline
