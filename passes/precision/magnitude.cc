#include "passes/precision/magnitude.h"

#include "ops/weights.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

// A value lies about `spread` from `center`. Null stands for zero, and two nulls for no guess.
struct Guess {
  Value* center = nullptr;
  Value* spread = nullptr;
};

class MagnitudeGuesser {
 public:
  explicit MagnitudeGuesser(Builder& builder) : builder_(builder) {}

  Guess guess(Value* value, int depth = 0) {
    using enum PointwiseKind;
    constexpr int kDeepest = 8;
    if (is_channel_weight(value)) return {.center = wide(value)};
    if (is_projection(value)) {
      Value* weight = wide(value->source(1));
      Value* squares = builder_.reduce(ReduceKind::kSum, builder_.mul(weight, weight), {0});
      return {.spread = builder_.pointwise(kSqrt, {squares})};
    }
    if (value->producer() == nullptr || !is_elementwise(*value->producer()) || depth == kDeepest) {
      return {};
    }
    const Guess a = guess(value->source(0), depth + 1);
    if (value->defined_by<Cast>() != nullptr) return a;
    switch (value->defined_by<Pointwise>()->kind) {
      case kAdd: {
        const Guess b = guess(value->source(1), depth + 1);
        return {joined(kAdd, a.center, b.center), joined(kAdd, a.spread, b.spread)};
      }
      case kMul:
        return {.spread = joined(kMul, size(a), size(guess(value->source(1), depth + 1)))};
      case kSigmoid:
        return {.spread = widest_opening(a)};
      case kSilu:
      case kGelu:
        return {.spread = joined(kMul, size(a), widest_opening(a))};
      case kAbs:
      case kNeg:
      case kRelu:
        return {.spread = size(a)};
      default:
        return {};
    }
  }

  Value* size(const Guess& guess) {
    Value* offset =
        guess.center != nullptr ? builder_.pointwise(PointwiseKind::kAbs, {guess.center}) : nullptr;
    return joined(PointwiseKind::kAdd, offset, guess.spread);
  }

 private:
  Value* wide(Value* value) { return builder_.cast(value, ElementType::kFloat32); }

  Value* joined(PointwiseKind kind, Value* a, Value* b) {
    if (a == nullptr || b == nullptr) return a != nullptr ? a : b;
    return builder_.pointwise(kind, {a, b});
  }

  // Of a gate. Without a bias it is often wide open. The guess is never so low that a gate which
  // opens against it could drown the other channels of its block.
  Value* widest_opening(const Guess& logit) {
    if (logit.center == nullptr || logit.spread == nullptr) return nullptr;
    Value* reach = builder_.mul(logit.spread, builder_.scalar(ElementType::kFloat32, 2));
    Value* opening =
        builder_.pointwise(PointwiseKind::kSigmoid, {builder_.add(logit.center, reach)});
    return builder_.pointwise(PointwiseKind::kMax,
                              {opening, builder_.scalar(ElementType::kFloat32, 0x1p-10)});
  }

  Builder& builder_;
};

}  // namespace

Value* typical_magnitudes(Builder& builder, Value* value) {
  MagnitudeGuesser guesser(builder);
  Value* size = guesser.size(guesser.guess(value));
  return size != nullptr ? size : builder.scalar(ElementType::kFloat32, 1);
}

}  // namespace fuseline
