#include <sys/wait.h>
#include <unistd.h>

#include <cstdint>

#include "tests/records/support.h"

namespace fuseline::records {
namespace {

template <class Coordinate>
struct Point {
  Coordinate x;
  Coordinate y;
  bool operator==(const Point&) const = default;
};

struct Order {
  bool urgent;
  std::array<Point<int8_t>, 2> corners;
  int64_t price;
};

CONFORMANCE_TEST(Records, TakeStructsArraysAndTuples) {
  const auto function = value_or_throw(compile(
      [](const auto& order, const auto& shift) {
        const auto& [urgent, corners, price] = order;
        const auto corner = at(corners, urgent);
        return std::tuple(Point{corner.x + shift.x, corner.y - shift.y},
                          select(urgent, price * 2, price), 7, urgent);
      },
      Argument<Order>("order", {false, {{{0, 0}, {-9, -9}}}, 0},
                      {true, {{{9, 9}, {0, 0}}}, 1LL << 40}),
      Argument<Point<int32_t>>("shift", -100, 100)));
  const auto batch = batch_of(function);
  const std::vector<decltype(batch)::Record> records = {
      {{true, {{{1, 2}, {-3, -4}}}, 1LL << 35}, {10, 20}}};
  EXPECT_EQ(value_or_throw(batch.run(records)).at(0),
            std::tuple(Point{7, -24}, 1LL << 36, 7, true));
  EXPECT_EQ(value_or_throw(batch.verify(2000)), 2000);
}

CONFORMANCE_TEST(Records, ReadAndWriteAtComputedIndices) {
  const auto function = value_or_throw(compile(
      [](auto counts, auto from, auto to) {
        constexpr std::array<uint8_t, 4> kTable = {2, 0, 1, 2};
        set_at(counts, at(kTable, to), at(counts, from % 3));
        return counts;
      },
      Argument<std::array<int8_t, 3>>("counts", -1, 1), Argument<uint8_t>("from"),
      Argument<int32_t>("to", 0, 3)));
  EXPECT_EQ(value_or_throw(batch_of(function).verify(1'000'000)), 27 * 256 * 4);
}

TEST(Records, AssignAndCountAsIntegersDo) {
  const auto function = value_or_throw(compile(
      [](auto x, auto y) {
        const auto before = std::array{x++, y--};
        x *= --y;
        x ^= ++y;
        return std::pair(before, x);
      },
      Argument<int16_t>("x", -50, 49), Argument<int16_t>("y", 0, 9)));
  EXPECT_EQ(value_or_throw(batch_of(function).verify(5000)), 1000);
}

TEST(Records, NameWhatMayGoWrong) {
  const auto refusal = [](auto function) {
    return message_of(
        compile(function, Argument<uint32_t>("a", 0, 1U << 31), Argument<int32_t>("b", -1, 40)));
  };
  EXPECT_EQ(refusal([](auto a, auto) { return (a + 1U) * 2U; }),
            "`(a + 1) * 2` may overflow uint32: its operands lie in [1, 2147483649] and [2, 2]");
  EXPECT_EQ(refusal([](auto, auto b) { return 100 / b; }),
            "`100 / b` may divide by zero: the divisor lies in [-1, 40]");
  EXPECT_EQ(refusal([](auto a, auto) { return wrap<int32_t>(a) % -1; }),
            "`wrap(a) % -1` may overflow int32 when the divisor is -1");
  EXPECT_EQ(refusal([](auto a, auto b) { return a >> max(b, 0); }),
            "`a >> max(b, 0)` may shift by more than uint32 allows: the count lies in [0, 40]");
  EXPECT_EQ(refusal([](auto a, auto b) { return a & b; }),
            "`b` may not fit uint32: it lies in [-1, 40]");
  EXPECT_EQ(
      refusal([](auto, auto b) { return at(std::array{1, 2, 3}, b & 3); }),
      "the index `b & 3` may be out of bounds: it lies in [0, 3], and the array has 3 elements");
  EXPECT_EQ(refusal([](auto a, auto b) { return wrapping_mul(a, b); }), "OK");
}

TEST(Records, RefuseRangesThatMakeNoSense) {
  const auto same = [](auto x) { return x; };
  EXPECT_EQ(message_of(compile(same, Argument<uint8_t>("x", 0, 256))),
            "the range [0, 256] of x is empty or does not fit uint8");
  EXPECT_FALSE(compile(same, Argument<uint8_t>("x", 5, 4)).ok());
}

TEST(Records, RefuseNamesThatClash) {
  const auto sum = [](auto x, auto y) { return x + y; };
  const Argument<uint8_t> x("x");
  EXPECT_EQ(message_of(compile(sum, x, x)), "two arguments are named 'x'");
  EXPECT_EQ(message_of(compile(sum, x, Argument<uint8_t>("result"))),
            "an argument cannot be named 'result', as the function's result is");
  EXPECT_EQ(message_of(compile(sum, x, Argument<uint8_t>(""))), "an argument has no name");
}

TEST(Records, NameTheFirstRecordOutOfRange) {
  const auto batch = batch_of(value_or_throw(compile([](auto x, auto y) { return x[0] < y; },
                                                     Argument<std::array<int8_t, 5>>("x", -3, 3),
                                                     Argument<int32_t>("y", 0, 9))));
  std::vector<decltype(batch)::Record> records(70000);
  EXPECT_EQ(value_or_throw(batch.run(records)), std::vector<bool>(70000, false));
  std::get<0>(records[69002])[4] = -4;
  EXPECT_EQ(message_of(batch.run(records)), "record 69002: x[4] is -4, outside its range [-3, 3]");
  std::get<1>(records[69001]) = 10;
  EXPECT_EQ(message_of(batch.encode(records)), "record 69001: y is 10, outside its range [0, 9]");
}

TEST(GpuRecords, AForkedChildGetsAnError) {
  REQUIRE_GPU();
  const auto batch =
      batch_of(value_or_throw(compile([](auto x) { return x + 1; }, Argument<uint8_t>("x"))));
  const std::vector<decltype(batch)::Record> records(100);
  ASSERT_EQ(message_of(batch.run(records)), "OK");
  const pid_t child = fork();
  if (child == 0) _exit(absl::IsUnavailable(batch.run(records).status()) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Records, VerifyReportsADifference) {
  const Argument<uint8_t> x("x");
  const auto capped =
      value_or_throw(compile([](auto value) { return min(value, uint8_t{254}); }, x));
  const auto same = value_or_throw(compile([](auto value) { return value; }, x));
  EXPECT_EQ(message_of(batch_of(same.with_model(capped.model())).verify(50)),
            "the graph gives result = 254 and the function result = 255, for x = 255");
}

TEST(Records, CountLiveOperationsAndDepth) {
  const auto function = value_or_throw(compile(
      [](auto a, auto b) {
        [[maybe_unused]] const auto dead = a * b;
        return (a + b) * (a + b) - (a ^ b) + 0;
      },
      Argument<uint8_t>("a"), Argument<uint8_t>("b")));
  EXPECT_EQ(function.live_operations(), 4);
  EXPECT_EQ(function.depth(), 3);
}

}  // namespace
}  // namespace fuseline::records
