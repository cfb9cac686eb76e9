// What the templates of traced.h and records.h ask of the library. Not part of the public surface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "fuseline/session.h"

namespace fuseline::records::detail {

// A value in the trace that this thread is making. Term 0 is the constant 0.
using Term = std::int32_t;

// A signed one is sign-extended.
struct Integer {
  ElementType type;
  std::uint64_t bits;
};

enum class Operation : std::uint8_t {
  kAdd,
  kSub,
  kMul,
  kDiv,
  kRem,
  kShiftLeft,
  kShiftRight,
  kAnd,
  kOr,
  kXor,
  kMin,
  kMax,
  kEqual,
  kLess,
  kLessOrEqual,
  kSelect,
  kWrap,
  kConstant,
  kArgument,
};

enum class Overflow : std::uint8_t { kRefuse, kWrap };

// These note what may go wrong in the trace, for `compile` to report.
Term constant(Integer value);
// The operands already have `type`, but for the count of a shift.
Term apply(Operation operation, ElementType type, Term a, Term b, Overflow overflow);
Term convert(Term term, ElementType type, Overflow overflow);
Term choose(Term condition, Term if_true, Term if_false);
void require_index(Term index, std::size_t size);

struct LeafLayout {
  std::string name;
  ElementType type;
  std::size_t offset;
};

// One argument, or the result.
struct PartLayout {
  std::string name;
  std::vector<LeafLayout> leaves;
  // None, one for all leaves, or one for each.
  std::vector<Integer> low;
  std::vector<Integer> high;
};

// A function from the leaves of a record to those of its result.
template <class Value>
using LeafFunction = std::function<std::vector<Value>(std::span<const Value>)>;

struct Definition {
  std::vector<PartLayout> arguments;
  PartLayout result;
  std::size_t record_bytes;
  std::size_t result_bytes;
  LeafFunction<std::uint64_t> plain;
};

class Codec;

struct Compiled {
  Model model;
  std::shared_ptr<const Codec> codec;
  LeafFunction<std::uint64_t> plain;
  int live_operations;
  int depth;
};

absl::StatusOr<Compiled> compile(const Definition& definition, const LeafFunction<Term>& traced);

// Batch, without its types.
class Runner {
 public:
  static absl::StatusOr<Runner> create(const Compiled& function, const SessionOptions& options);

  absl::Status run(const void* records, std::size_t count, void* results) const;
  absl::StatusOr<Tensors> encode(const void* records, std::size_t count) const;
  absl::Status decode(const Tensors& outputs, std::size_t count, void* results) const;
  [[nodiscard]] absl::StatusOr<std::int64_t> verify(std::int64_t count, std::uint64_t seed) const;
  [[nodiscard]] const Session& session() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace fuseline::records::detail
