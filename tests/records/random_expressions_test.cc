// Seeded random programs over every type and operator. Each step that range analysis accepts stays
// in the program, so a wrong interval shows as a wrong result.
#include <cstdint>
#include <random>
#include <set>

#include "tests/records/support.h"

namespace fuseline::records {
namespace {

// Two of each type.
using Registers = std::array<
    std::tuple<bool, int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t>, 2>;
constexpr int kTypes = std::tuple_size_v<Registers::value_type>;
constexpr int kOperators = 30;
constexpr std::size_t kSteps = 30;

struct RandomStep {
  int op;
  int type;
  bool is_mixed;  // Whether the second operand has another type.
  int target;
};

// Passes the result to `use`.
template <class A, class B, class Use>
void evaluate_step(int op, const A& a, const B& b, const Use& use) {
  if constexpr (!std::same_as<detail::Plain<A>, bool>) {
    if (op == 0) use(wrapping_add(a, b));
    if (op == 1) use(wrapping_sub(a, b));
    if (op == 2) use(wrapping_mul(a, b));
    if (op == 3) use(wrapping_shift_left(a, b & 7));
    if (op == 4) use(~a);
  }
  if (op == 5) use(a + b);
  if (op == 6) use(a - b);
  if (op == 7) use(a * b);
  if (op == 8) use(a / b);
  if (op == 9) use(a % b);
  if (op == 10) use(a << (b & 15));
  if (op == 11) use(a >> (b & 31));
  if (op == 12) use(a & b);
  if (op == 13) use(a | b);
  if (op == 14) use(a ^ b);
  if (op == 15) use(a == b);
  if (op == 16) use(a != b);
  if (op == 17) use(a < b);
  if (op == 18) use(a <= b);
  if (op == 19) use(a > b);
  if (op == 20) use(a >= b);
  if (op == 21) use(a && b);
  if (op == 22) use(a || b);
  if (op == 23) use(!a);
  if (op == 24) use(-a);
  if (op == 25) use(min(a, b));
  if (op == 26) use(max(a, b));
  if (op == 27) use(select(b & 1, a, b));
  if (op == 28) use(a / (b | 1));
  if (op == 29) use(as<detail::Plain<B>>(a));
}

// Gives the result of every step, which may also replace a register.
struct RandomProgram {
  std::vector<RandomStep> steps;

  template <class File>
  auto operator()(File registers) const {
    Like<std::array<int64_t, kSteps>, File> results = {};
    for (std::size_t i = 0; i < steps.size(); ++i) {
      [&]<int... kType>(std::integer_sequence<int, kType...>) {
        ((steps[i].type == kType ? run<kType>(steps[i], registers, results[i]) : void()), ...);
      }(std::make_integer_sequence<int, kTypes>());
    }
    return results;
  }

  template <int kType, class File, class Result>
  static void run(const RandomStep& step, File& registers, Result& result) {
    const auto use = [&](const auto& value) { result = wrap<int64_t>(value); };
    const auto& a = std::get<kType>(registers[0]);
    if (step.is_mixed) {
      evaluate_step(step.op, a, std::get<(kType + 3) % kTypes>(registers[1]), use);
    } else {
      evaluate_step(step.op, a, std::get<kType>(registers[1]), use);
    }
    if (step.target < 2) {
      std::get<kType>(registers[step.target]) =
          wrap<std::tuple_element_t<kType, Registers::value_type>>(result);
    }
  }
};

// Ranges of every size, from the whole type down to a few values of one sign.
Argument<Registers> random_ranges(std::mt19937_64& random) {
  Registers low;
  Registers high;
  std::vector<uint64_t> highs;
  detail::for_each_leaf(low, [&]<class T>(T& leaf, const auto&) {
    const auto bound = [&] {
      return static_cast<T>(static_cast<T>(random()) >> random() % (8 * sizeof(T)));
    };
    const auto [least, most] = std::minmax({bound(), bound()});
    const bool is_whole = std::same_as<T, bool> || random() % 4 == 0;
    leaf = is_whole ? std::numeric_limits<T>::min() : least;
    highs.push_back(is_whole ? std::numeric_limits<T>::max() : most);
  });
  std::size_t next = 0;
  detail::for_each_leaf(
      high, [&]<class T>(T& leaf, const auto&) { leaf = static_cast<T>(highs[next++]); });
  return {"r", low, high};
}

CONFORMANCE_TEST(RandomExpressions, AgreeWithTheFunction) {
  // --gtest_random_seed chooses other programs.
  std::mt19937_64 random(GTEST_FLAG_GET(random_seed));
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  std::set<int> operators;
  for (int round = 0; round < 16; ++round) {
    const Argument<Registers> ranges = random_ranges(random);
    RandomProgram program;
    while (program.steps.size() < kSteps) {
      program.steps.push_back({below(kOperators), below(kTypes), below(2) == 0, below(4)});
      if (compile(program, ranges).ok()) {
        operators.insert(program.steps.back().op);
      } else {
        program.steps.pop_back();
      }
    }
    EXPECT_EQ(message_of(batch_of(value_or_throw(compile(program, ranges))).verify(500, round)),
              "OK");
  }
  EXPECT_EQ(operators.size(), kOperators);
}

}  // namespace
}  // namespace fuseline::records
