#include "ops/determinant.h"

#include "serialization/converters/converters.h"

namespace fuseline {
namespace {

Values convert_det(Conversion& node) {
  constexpr std::int64_t kMostRows = 128;
  Value* x = node.widened(node.input(0));
  require_rank(x, 2);
  require_real(x->type());
  require_equal(x->shape()[x->rank() - 2], x->shape().back(), "the rows and the columns");
  const std::int64_t rows = x->shape().back().constant();
  if (rows > kMostRows) unsupported(rows, " rows pass the limit of ", kMostRows);
  return {node.cast(node.emit(Determinant(), {x}), node.input(0)->element())};
}

}  // namespace

OpFamily determinant_ops() { return {{"Det", convert_det, 1, "", "at most 128 rows"}}; }

}  // namespace fuseline
