// The generator is SplitMix64 (Steele, Lea and Flood, 2014), with Stafford's 13th mixing function.
#include "ops/random.h"

#include <algorithm>
#include <bit>

#include "graph/host_tensor.h"
#include "ops/source.h"

namespace fuseline {

Types RandomKey::infer(const Types& operands) {
  require_operand_count(operands, 0);
  return {{ElementType::kUInt64, {2}}};
}

void RandomKey::evaluate(const Evaluation& /*evaluation*/) {
  unsupported("a random number is not known before the call");
}

bool draws_random_numbers(const Node& node) {
  return node.as<RandomKey>() != nullptr ||
         std::ranges::any_of(node.op().regions(), [](const Graph* region) {
           return std::ranges::any_of(
               region->nodes(), [](const Node* inner) { return draws_random_numbers(*inner); });
         });
}

Value* build_word(Builder& builder, std::uint64_t bits) {
  const auto value = std::bit_cast<std::int64_t>(bits);
  return builder.constant(tensor_of_integers(ElementType::kUInt64, {}, {&value, 1}));
}

Value* build_hash(Builder& builder, Value* x) {
  const auto fold = [&](Value* y, int distance) {
    Value* high = builder.pointwise(PointwiseKind::kShiftRight, {y, build_word(builder, distance)});
    return builder.pointwise(PointwiseKind::kXor, {y, high});
  };
  x = builder.mul(fold(x, 30), build_word(builder, 0xBF58476D1CE4E5B9));
  x = builder.mul(fold(x, 27), build_word(builder, 0x94D049BB133111EB));
  return fold(x, 31);
}

Value* build_random_words(Builder& builder, Value* key, const Shape& shape) {
  constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  Value* index = builder.cast(builder.emit(Iota{element_count(shape)}, {}), ElementType::kUInt64);
  Value* offset = builder.mul(builder.reshape(index, shape), build_word(builder, kGoldenRatio));
  return build_hash(builder, builder.add(key, offset));
}

}  // namespace fuseline
