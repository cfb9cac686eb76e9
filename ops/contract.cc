#include "ops/contract.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_format.h"
#include "graph/host_tensor.h"
#include "graph/interrupt.h"
#include "ops/range.h"
#include "ops/weights.h"

namespace fuseline {
namespace {

bool has_letter(const std::string& letters, char letter) {
  return letters.find(letter) != std::string::npos;
}

template <class Keep>
std::string letters_where(std::string letters, Keep keep) {
  std::erase_if(letters, [&](char letter) { return !keep(letter); });
  return letters;
}

// The offsets of `tensor`, whose axes are named `letters`, walked in the order `order`.
std::vector<std::int64_t> offsets_in_order(const Tensor& tensor, const std::string& letters,
                                           const std::string& order) {
  const Extents dense = dense_strides(tensor.shape());
  Extents extents;
  Extents strides;
  for (const char letter : order) {
    extents.push_back(tensor.shape()[letters.find(letter)]);
    strides.push_back(dense[letters.find(letter)]);
  }
  return strided_offsets(extents, strides);
}

std::int64_t extent_of(const Tensor& tensor, const std::string& letters, const std::string& axes) {
  std::int64_t extent = 1;
  for (const char letter : axes) extent *= tensor.shape()[letters.find(letter)];
  return extent;
}

// Computes in `T`, taking elements through `read` and giving each sum to `write` with its offset.
template <class T, class Read, class Write>
void contract_as(const Contract& op, const Evaluation& evaluation, Read read, Write write) {
  const auto as_matrices = [&](int operand, const std::string& letters, const std::string& free) {
    const Tensor& tensor = evaluation.operands[operand];
    std::vector<T> values;
    for (const std::int64_t offset :
         offsets_in_order(tensor, letters, op.batch() + free + op.summed())) {
      values.push_back(read(tensor, offset));
    }
    return values;
  };
  const std::vector<T> lhs = as_matrices(0, op.lhs, op.lhs_free());
  const std::vector<T> rhs = as_matrices(1, op.rhs, op.rhs_free());
  const Tensor& result = evaluation.results[0];
  const std::int64_t rows = extent_of(result, op.result, op.lhs_free());
  const std::int64_t columns = extent_of(result, op.result, op.rhs_free());
  const std::int64_t depth = extent_of(evaluation.operands[0], op.lhs, op.summed());

  const auto offsets =
      offsets_in_order(result, op.result, op.batch() + op.lhs_free() + op.rhs_free());
  for (std::int64_t i = 0; i < std::ssize(offsets); ++i) {
    if (i % columns == 0) poll_interrupt();
    const T* row = lhs.data() + i / columns * depth;
    const T* column = rhs.data() + (i / (rows * columns) * columns + i % columns) * depth;
    write(offsets[i], std::transform_reduce(row, row + depth, column, T(0)));
  }
}

}  // namespace

std::string Contract::batch() const {
  return letters_where(result, [&](char c) { return has_letter(lhs, c) && has_letter(rhs, c); });
}

std::string Contract::lhs_free() const {
  return letters_where(result, [&](char c) { return !has_letter(rhs, c); });
}

std::string Contract::rhs_free() const {
  return letters_where(result, [&](char c) { return !has_letter(lhs, c); });
}

std::string Contract::summed() const {
  return letters_where(lhs, [&](char c) { return !has_letter(result, c); });
}

double Contract::factor(const Sizes& sizes) const {
  return scale / static_cast<double>(std::max<std::int64_t>(divisor.evaluate(sizes), 1));
}

std::string Contract::attributes() const {
  std::string text = absl::StrCat(lhs, ",", rhs, "->", result);
  if (result_type) absl::StrAppend(&text, " ", name_of(*result_type));
  if (scale != 1) absl::StrAppendFormat(&text, " scale=%.17g", scale);
  if (divisor != 1) absl::StrAppend(&text, " divisor=", divisor.to_string());
  return text;
}

Types Contract::infer(const Types& operands) const {
  require_operand_count(operands, 2);
  require_same_element(operands[0], operands[1]);
  require_equal(operands[0].rank(), std::ssize(lhs), "the left rank and its subscripts");
  require_equal(operands[1].rank(), std::ssize(rhs), "the right rank and its subscripts");
  for (const char letter : lhs + rhs + result) {
    const auto counts = {std::ranges::count(lhs, letter), std::ranges::count(rhs, letter),
                         std::ranges::count(result, letter)};
    if (std::max(counts) > 1 || std::reduce(counts.begin(), counts.end()) < 2) {
      invalid(attributes(), " is not a contraction");
    }
  }
  for (const char letter : batch() + summed()) {
    require_equal(operands[0].shape[lhs.find(letter)], operands[1].shape[rhs.find(letter)],
                  "the sizes that a matmul pairs");
  }
  Type type = {result_type.value_or(operands[0].element), {}};
  for (const char letter : result) {
    type.shape.push_back(has_letter(lhs, letter) ? operands[0].shape[lhs.find(letter)]
                                                 : operands[1].shape[rhs.find(letter)]);
  }
  if (is_scaled()) require_real(operands[0]);
  return {type};
}

void Contract::evaluate(const Evaluation& evaluation) const {
  const Tensor& out = evaluation.results[0];
  if (is_real(evaluation.operands[0].type())) {
    const double by = factor(evaluation.sizes);
    contract_as<double>(*this, evaluation, real_at,
                        [&](std::int64_t at, double sum) { set_real(out, at, sum * by); });
  } else {
    contract_as<std::uint64_t>(*this, evaluation, integer_at,
                               [&](std::int64_t at, std::uint64_t sum) {
                                 set_integer(out, at, static_cast<std::int64_t>(sum));
                               });
  }
}

// A projection's operand is taken to be about 1, as after a LayerNorm.
Range Contract::range(const Node& node, RangeFinder& finder) {
  if (!is_row_matmul(node) || !is_weight(node.operand(1))) return {};
  Value* weight = finder.cast(node.operand(1), ElementType::kFloat32);
  Value* squares = finder.reduce(ReduceKind::kSum, finder.mul(weight, weight), {0});
  return {.spread = finder.pointwise(PointwiseKind::kSqrt, {squares})};
}

std::vector<int> permutation_between(const std::string& from, const std::string& to) {
  std::vector<int> permutation;
  for (const char letter : to) permutation.push_back(static_cast<int>(from.find(letter)));
  return permutation;
}

Contract row_matmul(int rank) {
  std::string rows(rank - 1, ' ');
  std::iota(rows.begin(), rows.end(), 'a');
  const char summed = static_cast<char>('a' + rank - 1);
  const char column = static_cast<char>(summed + 1);
  return {.lhs = rows + summed, .rhs = {summed, column}, .result = rows + column};
}

bool is_row_matmul(const Node& node) {
  const auto* op = node.as<Contract>();
  if (op == nullptr || op->is_scaled() || op->rhs.size() != 2 || op->lhs.empty()) return false;
  return op->lhs.back() == op->rhs[0] &&
         op->result == op->lhs.substr(0, op->lhs.size() - 1) + op->rhs[1];
}

}  // namespace fuseline
