// Matrix products, which all become Contract.
#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "ops/contract.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"
#include "serialization/import/scope.h"

namespace fuseline {
namespace {

// A tensor with a letter for each axis.
struct Lettered {
  Value* value;
  std::string letters;

  [[nodiscard]] bool has(char letter) const { return letters.find(letter) != std::string::npos; }
  [[nodiscard]] int axis(char letter) const { return static_cast<int>(letters.find(letter)); }
  [[nodiscard]] const Dim& size(char letter) const { return value->shape()[axis(letter)]; }
};

void drop_letter(Conversion& node, Lettered& x, char letter) {
  x.value = node.remove_axis(x.value, x.axis(letter));
  x.letters.erase(x.axis(letter), 1);
}

void sum_letters_outside(Conversion& node, Lettered& x, const std::string& kept) {
  for (const char letter : std::string(x.letters)) {
    if (kept.find(letter) != std::string::npos) continue;
    if (x.size(letter) != 1) x.value = node.reduce(ReduceKind::kSum, x.value, {x.axis(letter)});
    drop_letter(node, x, letter);
  }
}

// Where a letter names two axes, keeps their diagonal.
void take_diagonals(Conversion& node, Lettered& x) {
  for (const char letter : std::string(x.letters)) {
    const int first = x.axis(letter);
    const int second = static_cast<int>(x.letters.rfind(letter));
    if (first == second) continue;
    const Dim size = x.size(letter);
    require_equal(size, x.value->shape()[second], "the sizes of a diagonal");
    Value* adjacent = node.move_axis(x.value, second, first + 1);
    Shape merged = adjacent->shape();
    merged.erase(merged.begin() + first);
    merged[first] = size * size;
    x.value = node.slice(node.reshape(adjacent, merged), first, 0, size, size.constant() + 1);
    x.letters.erase(second, 1);
  }
}

// An axis of size 1 that would broadcast is dropped, so the other side's is simply a free one.
Value* contract_pair(Conversion& node, Lettered a, Lettered b, const std::string& result,
                     std::optional<ElementType> result_type = {}) {
  for (const char letter : std::string(a.letters)) {
    if (!b.has(letter) || (a.size(letter) == 1) == (b.size(letter) == 1)) continue;
    drop_letter(node, a.size(letter) == 1 ? a : b, letter);
  }
  sum_letters_outside(node, a, b.letters + result);
  sum_letters_outside(node, b, a.letters + result);
  return node.emit(Contract{a.letters, b.letters, result, result_type}, {a.value, b.value});
}

std::string letter_run(char first, int count) {
  std::string letters;
  for (int i = 0; i < count; ++i) letters += static_cast<char>(first + i);
  return letters;
}

std::string last_letters(const std::string& letters, int count) {
  return letters.substr(letters.size() - count);
}

// An Einsum's equation, with letters of their own for the axes that "..." stands for.
struct Equation {
  std::vector<Lettered> operands;
  std::string result;
};

// Enough letters for the widest "...", none of which the equation uses.
std::string ellipsis_letters(const std::string& text, const std::vector<std::string>& terms,
                             const Values& inputs) {
  std::int64_t widest = 0;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    const std::int64_t named = std::ranges::count_if(terms[i], absl::ascii_isalpha);
    const bool has_ellipsis = terms[i].find("...") != std::string::npos;
    const std::int64_t rest = inputs[i]->rank() - named;
    if (std::ssize(terms[i]) != named + (has_ellipsis ? 3 : 0) || rest < 0 ||
        (rest > 0 && !has_ellipsis)) {
      invalid("'", terms[i], "' does not name the axes of ", inputs[i]->type().to_string());
    }
    widest = std::max(widest, rest);
  }
  std::string letters = letter_run('a', 26) + letter_run('A', 26);
  std::erase_if(letters, [&](char letter) { return text.find(letter) != std::string::npos; });
  if (std::ssize(letters) < widest) unsupported("the equation has more than 52 axes");
  return letters.substr(0, widest);
}

Equation parse_equation(std::string text, const Values& inputs) {
  std::erase(text, ' ');
  const std::size_t arrow = text.find("->");
  const std::vector<std::string> terms = absl::StrSplit(text.substr(0, arrow), ',');
  if (terms.size() != inputs.size()) invalid("'", text, "' is not for ", inputs.size(), " inputs");
  const std::string ellipsis = ellipsis_letters(text, terms, inputs);
  const auto expand = [](std::string term, const std::string& letters) {
    const std::size_t place = term.find("...");
    return place == std::string::npos ? term : term.replace(place, 3, letters);
  };

  Equation equation;
  std::string all;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    const int rest = inputs[i]->rank() - static_cast<int>(expand(terms[i], "").size());
    equation.operands.push_back({inputs[i], expand(terms[i], last_letters(ellipsis, rest))});
    all += equation.operands.back().letters;
  }
  if (arrow == std::string::npos) {
    equation.result = ellipsis;
    for (const char letter : letter_run('A', 26) + letter_run('a', 26)) {
      if (std::ranges::count(text, letter) == 1) equation.result += letter;
    }
    return equation;
  }
  equation.result = expand(text.substr(arrow + 2), ellipsis);
  for (const char letter : equation.result) {
    if (std::ranges::count(all, letter) == 0 || std::ranges::count(equation.result, letter) > 1) {
      invalid("'", text, "' has an impossible result");
    }
  }
  return equation;
}

// The letters of operands `a` and `b` that the result or an operand in `later` needs.
std::string letters_to_keep(const Lettered& a, const Lettered& b, std::span<const Lettered> later,
                            std::string needed) {
  for (const Lettered& operand : later) needed += operand.letters;
  std::string kept;
  for (const char letter : needed) {
    if ((a.has(letter) || b.has(letter)) && kept.find(letter) == std::string::npos) kept += letter;
  }
  return kept;
}

Values convert_einsum(Conversion& node) {
  auto [operands, result] =
      parse_equation(node.required<std::string>("equation"), node.inputs_from(0));
  for (Lettered& operand : operands) take_diagonals(node, operand);
  Lettered product = operands[0];
  for (std::size_t i = 1; i < operands.size(); ++i) {
    const std::string kept =
        letters_to_keep(product, operands[i], std::span(operands).subspan(i + 1), result);
    product = {contract_pair(node, product, operands[i], kept), kept};
    node.scope().require_within_limits();
  }
  sum_letters_outside(node, product, result);
  std::vector<int> permutation;
  for (const char letter : result) permutation.push_back(product.axis(letter));
  return {node.transpose(product.value, permutation)};
}

Values convert_matmul(Conversion& node) {
  return {lower_matmul(node, node.input(0), node.input(1))};
}

Values convert_gemm(Conversion& node) {
  const auto matrix = [&](int input, const char* transposed) {
    Value* x = node.input(input);
    const int last = x->rank() - 1;
    return node.flag(transposed) && last > 0 ? node.move_axis(x, last, last - 1) : x;
  };
  const auto scaled = [&](Value* x, const char* attribute) {
    const float factor = node.real(attribute, 1);
    if (factor == 1) return x;
    require_real(x->type());
    return node.mul(x, node.number(x, factor));
  };
  Value* product = scaled(node.project(matrix(0, "transA"), matrix(1, "transB")), "alpha");
  Value* bias = node.optional_input(2);
  if (bias == nullptr || node.real("beta", 1) == 0) return {product};
  require_rank(bias, 0, product->rank());
  return {node.add(product, scaled(bias, "beta"))};
}

}  // namespace

Value* lower_matmul(Conversion& node, Value* a, Value* b, std::optional<ElementType> result_type) {
  require_rank(a, 1);
  require_rank(b, 1);
  if (b->rank() == 2 && !result_type) return node.project(a, b);
  require_equal(a->shape().back(), b->shape()[std::max(b->rank() - 2, 0)],
                "the sizes that a product pairs");
  const std::string batch = letter_run('a', std::max({a->rank(), b->rank(), 2}) - 2);
  const auto batch_of = [&](const Value* x) {
    return last_letters(batch, std::max(x->rank() - 2, 0));
  };
  const std::string row = a->rank() > 1 ? "x" : "";
  const std::string column = b->rank() > 1 ? "y" : "";
  return contract_pair(node, {a, batch_of(a) + row + "z"}, {b, batch_of(b) + "z" + column},
                       batch + row + column, result_type);
}

OpFamily matmul_ops() {
  return {
      {"Einsum", convert_einsum, kAnyCount, "equation"},
      {"Gemm", convert_gemm, 3, "alpha beta transA transB"},
      {"MatMul", convert_matmul, 2},
  };
}

}  // namespace fuseline
