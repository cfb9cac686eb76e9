// The random ops, as formulas of the call's key.
#include "ops/random.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"
#include "serialization/import/scope.h"

namespace fuseline {
namespace {

using enum PointwiseKind;

// A seed of the node's own takes the place of the session's. Each draw also has a number, which
// keeps equal nodes and the trips of an unrolled loop apart, and is the same in every import.
Value* draw_words(Conversion& node, const Shape& shape) {
  Value* key = node.emit(RandomKey{}, {});
  const auto part = [&](int index) { return node.reshape(node.slice(key, 0, index, 1), {}); };
  const auto absorb = [&](Value* state, Value* word) {
    return build_hash(node, node.add(state, word));
  };
  const std::optional<double> own = node.op() == "Dropout"
                                        ? std::optional<double>(node.find<std::int64_t>("seed"))
                                        : std::optional<double>(node.find<float>("seed"));
  Value* seed = own ? build_word(node, std::bit_cast<std::uint64_t>(*own)) : part(RandomKey::kSeed);
  Value* number = build_hash(node, build_word(node, node.scope().number_for(node.name())));
  return build_random_words(node, absorb(absorb(number, seed), part(RandomKey::kCall)), shape);
}

int significant_bits(ElementType type) {
  if (type == ElementType::kFloat64) return 53;
  if (type == ElementType::kFloat32) return 24;
  return type == ElementType::kFloat16 ? 11 : 8;
}

ElementType drawing_type(ElementType type) {
  require_real({type, {}});
  return is_half(type) ? ElementType::kFloat32 : type;
}

// The first `bits` of each word as a fraction in [0, 1). It is exact if `type` has so many.
Value* fraction_of_words(Conversion& node, Value* words, int bits, ElementType type) {
  Value* first = node.pointwise(kShiftRight, {words, build_word(node, 64 - bits)});
  first = node.cast(first, bits < 32 ? ElementType::kInt32 : ElementType::kInt64);
  return node.mul(node.cast(first, type), node.scalar(type, std::exp2(-bits)));
}

// The same in (0, 1), for a logarithm.
Value* open_fraction_of_words(Conversion& node, Value* words, ElementType type) {
  const int bits = significant_bits(type) - 1;
  return node.add(fraction_of_words(node, words, bits, type),
                  node.scalar(type, std::exp2(-bits - 1)));
}

// The type and the shape that are stated, or for an op that is "Like" its input, that input's.
Type drawn_type(const Conversion& node) {
  const Value* like = node.op().ends_with("Like") ? node.input(0) : nullptr;
  Type type =
      like != nullptr ? like->type() : Type{.shape = shape_of(node.required<Extents>("shape"))};
  if (const auto code = node.find<std::int64_t>("dtype")) {
    type.element = element_type_from_onnx(*code);
  }
  if (is_static(type.shape)) element_count(evaluate(type.shape, {}));  // It throws if it is absurd.
  return type;
}

// Rounding may carry a value up to `high`, which is outside the range.
Values convert_random_uniform(Conversion& node) {
  const auto [type, shape] = drawn_type(node);
  const double low = node.real("low", 0);
  const double high = node.real("high", 1);
  const ElementType wide = drawing_type(type);
  Value* x = fraction_of_words(node, draw_words(node, shape), significant_bits(type), wide);
  if (low == 0 && high == 1) return {node.cast(x, type)};
  x = node.cast(node.add(node.mul(x, node.number(x, high - low)), node.number(x, low)), type);
  return {node.select(node.equal(x, node.number(x, high)), node.number(x, low), x)};
}

// For angles within a quarter turn of zero. Its series is several times as fast as the function.
Value* small_sine(Conversion& node, Value* angle) {
  Value* square = node.mul(angle, angle);
  Value* one = node.number(angle, 1);
  Value* sum = one;
  for (int power = angle->element() == ElementType::kFloat64 ? 21 : 11; power > 1; power -= 2) {
    sum = node.add(
        node.mul(node.mul(sum, square), node.number(angle, -1.0 / (power * (power - 1)))), one);
  }
  return node.mul(angle, sum);
}

// Box and Muller's transform. In float32, one word has the bits for both fractions.
Values convert_random_normal(Conversion& node) {
  const auto [type, shape] = drawn_type(node);
  const ElementType wide = drawing_type(type);
  Value* first = draw_words(node, shape);
  Value* second = wide == ElementType::kFloat64
                      ? draw_words(node, shape)
                      : node.pointwise(kShiftLeft, {first, build_word(node, 32)});
  const auto times = [&](Value* x, double factor) { return node.mul(x, node.number(x, factor)); };
  Value* radius =
      node.unary(kSqrt, times(node.unary(kLog, open_fraction_of_words(node, first, wide)), -2));
  Value* turn = node.sub(open_fraction_of_words(node, second, wide), node.scalar(wide, 0.5));
  Value* x = times(node.mul(radius, small_sine(node, times(turn, std::numbers::pi))),
                   node.real("scale", 1));
  return {node.cast(node.add(x, node.number(x, node.real("mean", 0))), type)};
}

// Each is true with the probability `chance`, which broadcasts to `shape`.
Value* flip_coins(Conversion& node, Value* chance, const Shape& shape) {
  const ElementType wide = drawing_type(chance->element());
  return node.less(fraction_of_words(node, draw_words(node, shape), significant_bits(wide), wide),
                   node.cast(chance, wide));
}

Values convert_bernoulli(Conversion& node) {
  Value* chance = node.input(0);
  const std::optional<std::int64_t> code = node.find<std::int64_t>("dtype");
  return {node.cast(flip_coins(node, chance, chance->shape()),
                    code ? element_type_from_onnx(*code) : chance->element())};
}

// With Gumbel's noise on the logarithms, the largest is each class as often as it is likely.
Values convert_multinomial(Conversion& node) {
  require_rank(node.input(0), 2, 2);
  Value* scores = node.insert_axis(node.widened(node.input(0)), 1);
  const std::int64_t samples = node.integer("sample_size", 1);
  if (samples < 1) invalid("sample_size must be positive, got ", samples);
  const ElementType type = element_type_from_onnx(node.integer("dtype", 6));
  if (!is_signed_integer(type)) invalid("a class cannot be ", name_of(type));
  const ElementType wide = drawing_type(scores->element());
  Value* words = draw_words(node, {scores->shape()[0], samples, scores->shape()[2]});
  Value* waits = node.unary(kNeg, node.unary(kLog, open_fraction_of_words(node, words, wide)));
  Value* centered = node.sub(scores, node.reduce(ReduceKind::kMax, scores, {2}));
  Value* classes = lower_arg_extreme(node, node.sub(centered, node.unary(kLog, waits)), 2, true);
  return {node.cast(node.remove_axis(classes, 2), type)};
}

Values convert_dropout(Conversion& node) {
  Value* x = node.input(0);
  Value* training = node.optional_input(2);
  Value* ratio = node.optional_input(1);
  const bool is_training = training != nullptr && node.known_scalar(training) != 0;
  const double dropped = !is_training ? 0 : ratio != nullptr ? node.known_scalar(ratio) : 0.5;
  if (!(dropped >= 0 && dropped < 1)) invalid("ratio must be in [0, 1), got ", dropped);
  if (dropped == 0) {
    if (!node.wants_output(1)) return {x};
    return {x, node.filled(node.opset() < 10 ? x->element() : ElementType::kBool, x->shape(), 1)};
  }
  Value* wide = node.widened(x);
  Value* is_kept = flip_coins(node, node.number(wide, 1 - dropped), x->shape());
  Value* scaled = node.cast(node.div(wide, node.number(wide, 1 - dropped)), x->element());
  return {node.select(is_kept, scaled, node.number(x, 0)), is_kept};
}

}  // namespace

OpFamily random_ops() {
  return {
      {"Bernoulli", convert_bernoulli, 1, "dtype seed"},
      {"Dropout", convert_dropout, 3, "is_test ratio seed"},
      {"Multinomial", convert_multinomial, 1, "dtype sample_size seed"},
      {"RandomNormal", convert_random_normal, 0, "dtype mean scale seed shape"},
      {"RandomNormalLike", convert_random_normal, 1, "dtype mean scale seed"},
      {"RandomUniform", convert_random_uniform, 0, "dtype high low seed shape"},
      {"RandomUniformLike", convert_random_uniform, 1, "dtype high low seed"},
  };
}

}  // namespace fuseline
