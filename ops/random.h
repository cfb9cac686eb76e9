// Random numbers. A graph stays a pure function: each call has a key, and an element is a hash of
// that key and of its own index. So a draw fuses like any formula, and is the same on every device.
#pragma once

#include <cstdint>
#include <string>

#include "ops/builder.h"

namespace fuseline {

// A uint64 pair that no other call has, nor any other trip of a loop: the session's seed and the
// call's number. An executable turns it into an input; see backends/random_keys.h.
struct RandomKey {
  static constexpr int kSeed = 0;
  static constexpr int kCall = 1;

  static constexpr OpTraits kTraits = {.is_costly = true};  // It must not be folded.
  static std::string name() { return "RandomKey"; }
  static Types infer(const Types& operands);
  static void evaluate(const Evaluation& evaluation);
};

// Whether `node` is a RandomKey, or has one in a region.
bool draws_random_numbers(const Node& node);

// A uint64 scalar.
Value* build_word(Builder& builder, std::uint64_t bits);

// A bijection of uint64 in which each bit of `x` decides every bit of the result.
Value* build_hash(Builder& builder, Value* x);

// Independent, uniform uint64 words, which follow from the uint64 scalar `key`.
Value* build_random_words(Builder& builder, Value* key, const Shape& shape);

}  // namespace fuseline
