#include "ops/pointwise.h"

#include <array>

#include "graph/host_tensor.h"
#include "ops/range.h"

namespace fuseline {
namespace {

enum class Domain : std::uint8_t { kAny, kNumber, kReal, kInteger, kBits, kBool };
enum class Signature : std::uint8_t { kSame, kCompare, kSelect };

// The reference computes in the widest type of each family, and narrows once, as it stores.
template <class T>
using WideFunction = T (*)(const std::array<T, 3>&);

struct PointwiseRow {
  const char* name;
  const char* function;
  int operand_count;
  Domain domain;
  Signature signature;
  WideFunction<double> on_reals;
  WideFunction<std::int64_t> on_signed;
  WideFunction<std::uint64_t> on_unsigned;
};

// `Call` on the first `kCount` arguments, or null where the domain excludes `T`.
template <class T, Domain kDomain, int kCount, class Call>
constexpr WideFunction<T> wide_function(Call /*call*/) {
  constexpr bool kTakesReals = kDomain <= Domain::kReal;
  if constexpr (scalar::kIsReal<T> ? !kTakesReals : kDomain == Domain::kReal) {
    return nullptr;
  } else {
    return [](const std::array<T, 3>& x) {
      return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
        return static_cast<T>(Call()(x[kIndex]...));
      }(std::make_integer_sequence<int, kCount>());
    };
  }
}

template <Domain kDomain, int kCount, class Call>
constexpr PointwiseRow make_row(const char* name, const char* function, Signature signature,
                                Call call) {
  return {name,
          function,
          kCount,
          kDomain,
          signature,
          wide_function<double, kDomain, kCount>(call),
          wide_function<std::int64_t, kDomain, kCount>(call),
          wide_function<std::uint64_t, kDomain, kCount>(call)};
}

const PointwiseRow& row_of(PointwiseKind kind) {
#define FUSELINE_POINTWISE_ROW(kind, function, count, domain, signature, ...)   \
  make_row<Domain::k##domain, count>(#kind, #function, Signature::k##signature, \
                                     [](auto... x) { return scalar::function(x...); }),
  static constexpr std::array kRows = {FUSELINE_POINTWISE_TABLE(FUSELINE_POINTWISE_ROW)};
#undef FUSELINE_POINTWISE_ROW
  return kRows.at(static_cast<std::size_t>(kind));
}

bool admits(Domain domain, ElementType type) {
  switch (domain) {
    case Domain::kAny:
      return true;
    case Domain::kNumber:
      return type != ElementType::kBool;
    case Domain::kReal:
      return is_real(type);
    case Domain::kInteger:
      return is_integer(type);
    case Domain::kBits:
      return !is_real(type);
    case Domain::kBool:
      return type == ElementType::kBool;
  }
  return false;
}

template <class T>
void apply_wide(WideFunction<T> function, const Evaluation& evaluation) {
  const Tensor& result = evaluation.results[0];
  std::vector<std::vector<std::int64_t>> offsets;
  for (const Tensor& operand : evaluation.operands) {
    offsets.push_back(strided_offsets(result.shape(), broadcast_strides(operand.shape())));
  }
  std::array<T, 3> arguments = {};
  for (std::int64_t i = 0, count = result.size(); i < count; ++i) {
    if constexpr (scalar::kIsReal<T>) {
      for (std::size_t k = 0; k < offsets.size(); ++k) {
        arguments[k] = real_at(evaluation.operands[k], offsets[k][i]);
      }
      set_real(result, i, function(arguments));
    } else {
      for (std::size_t k = 0; k < offsets.size(); ++k) {
        arguments[k] = integer_at(evaluation.operands[k], offsets[k][i]);
      }
      set_integer(result, i, function(arguments));
    }
  }
}

// Of a gate. Without a bias it is often wide open. The guess is never so low that a gate which
// opens against it could drown the other channels of its block.
Value* widest_opening(const Range& logit, Builder& b) {
  using enum PointwiseKind;
  if (logit.center == nullptr || logit.spread == nullptr) return nullptr;
  Value* reach = b.mul(logit.spread, b.scalar(ElementType::kFloat32, 2));
  Value* opening = b.pointwise(kSigmoid, {b.add(logit.center, reach)});
  return b.pointwise(kMax, {opening, b.scalar(ElementType::kFloat32, 0x1p-10)});
}

}  // namespace

const char* scalar_function_name(PointwiseKind kind) { return row_of(kind).function; }

Shape broadcast_shape(const Types& operands) {
  Shape shape = operands.front().shape;
  for (const Type& operand : operands) {
    require_equal(operand.rank(), std::ssize(shape), "ranks");
    for (int axis = 0; axis < operand.rank(); ++axis) {
      if (shape[axis] == 1) shape[axis] = operand.shape[axis];
      if (operand.shape[axis] != 1) {
        require_equal(shape[axis], operand.shape[axis], "sizes to broadcast");
      }
    }
  }
  return shape;
}

std::string Pointwise::name() const { return row_of(kind).name; }

Types Pointwise::infer(const Types& operands) const {
  const PointwiseRow& row = row_of(kind);
  require_operand_count(operands, row.operand_count);
  const Type& data = operands.back();
  const bool selects = row.signature == Signature::kSelect;
  require_same_element(operands[selects ? 1 : 0], data);
  if (selects && operands[0].element != ElementType::kBool) {
    invalid("expected a bool condition, got ", operands[0].to_string());
  }
  if (!admits(row.domain, data.element)) {
    unsupported(row.name, " does not take ", name_of(data.element));
  }
  return {{row.signature == Signature::kCompare ? ElementType::kBool : data.element,
           broadcast_shape(operands)}};
}

void Pointwise::evaluate(const Evaluation& evaluation) const {
  const ElementType type = evaluation.operands.back().type();
  if (is_real(type)) {
    apply_wide(row_of(kind).on_reals, evaluation);
  } else if (is_signed_integer(type)) {
    apply_wide(row_of(kind).on_signed, evaluation);
  } else {
    apply_wide(row_of(kind).on_unsigned, evaluation);
  }
}

Range Pointwise::range(const Node& node, RangeFinder& finder) const {
  using enum PointwiseKind;
  const Range a = finder.range_of(node.operand(0));
  const Range b = kind == kAdd || kind == kMul ? finder.range_of(node.operand(1)) : Range();
  switch (kind) {
    case kAdd:
      return {finder.joined(kAdd, a.center, b.center), finder.joined(kAdd, a.spread, b.spread)};
    case kMul:
      return {.spread = finder.joined(kMul, finder.magnitude(a), finder.magnitude(b))};
    case kSigmoid:
      return {.spread = widest_opening(a, finder)};
    case kSilu:
    case kGelu:
      return {.spread = finder.joined(kMul, finder.magnitude(a), widest_opening(a, finder))};
    case kAbs:
    case kNeg:
    case kRelu:
      return {.spread = finder.magnitude(a)};
    default:
      return {};
  }
}

Range Cast::range(const Node& node, RangeFinder& finder) {
  return finder.range_of(node.operand(0));
}

Types Cast::infer(const Types& operands) const {
  require_operand_count(operands, 1);
  return {{to, operands[0].shape}};
}

void Cast::evaluate(const Evaluation& evaluation) {
  const Tensor& from = evaluation.operands[0];
  const Tensor& to = evaluation.results[0];
  const bool through_real = is_real(from.type()) || is_real(to.type());
  for (std::int64_t i = 0, count = to.size(); i < count; ++i) {
    if (through_real) {
      set_real(to, i, real_at(from, i));
    } else {
      set_integer(to, i, integer_at(from, i));
    }
  }
}

}  // namespace fuseline
