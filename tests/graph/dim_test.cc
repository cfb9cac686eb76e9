#include "graph/dim.h"

#include <gtest/gtest.h>

#include <limits>

namespace fuseline {
namespace {

class DimTest : public testing::Test {
 protected:
  const Dim n = Dim::symbol("n");
  const Dim b = Dim::symbol("b");
};

TEST_F(DimTest, EqualPolynomialsHaveOneForm) {
  EXPECT_EQ((n + 1) * (n - 1), n * n - 1);
  EXPECT_EQ(b * n * 2, n * (b + b));
  EXPECT_EQ(n - n, Dim(0));
  EXPECT_NE(n, b);
  EXPECT_EQ((2 * b * n - n + 3).to_string(), "2*b*n-n+3");
}

TEST_F(DimTest, DividesExactlyWhereItCan) {
  EXPECT_EQ(floor_div(b * n * n * 128, n * 64), b * n * 2);
  EXPECT_EQ(floor_div(b * (n - 1) * 64, b * (n - 1) * 16), Dim(4));
  EXPECT_EQ(floor_div((n + b) * (n - b + 2), n - b + 2), n + b);
  EXPECT_EQ(floor_div(n * n + 1, n + 1).evaluate({{"n", 0}}), 1);
  EXPECT_EQ(floor_div(4 * n + 3, 4), n);
  EXPECT_EQ(floor_div(n - 3, 2) + 2, floor_div(n + 1, 2));
  EXPECT_EQ(floor_div(floor_div(n + 1, 2) - 3, 3), floor_div(n - 5, 6));
  EXPECT_TRUE(round_up(n, 16).is_multiple_of(8));
  EXPECT_FALSE((n * 4).is_multiple_of(8));
}

TEST_F(DimTest, EvaluatesAsIntegersDo) {
  for (std::int64_t value = 0; value < 40; ++value) {
    const Sizes sizes = {{"n", value}, {"b", 3}};
    EXPECT_EQ(round_up(n, 16).evaluate(sizes), (value + 15) / 16 * 16);
    EXPECT_EQ(floor_div(n - 9, b).evaluate(sizes), value / 3 - 3);
    EXPECT_EQ(floor_div(floor_div(n, 4) + 5, 3).evaluate(sizes), (value / 4 + 5) / 3);
    EXPECT_EQ(max(min(n, 7), b).evaluate(sizes), std::clamp<std::int64_t>(value, 3, 7));
  }
}

TEST_F(DimTest, ExtremaSimplifyBecauseSymbolsAreNotNegative) {
  EXPECT_EQ(min(n, n + b), n);
  EXPECT_EQ(max(n, 0), n);
  EXPECT_EQ(min(n, b), min(b, n));
  EXPECT_FALSE((n - 1).is_nonnegative());
}

TEST_F(DimTest, RefusesOverflowAndUnknownSizes) {
  EXPECT_THROW(Dim(std::numeric_limits<std::int64_t>::max()) + 1, Error);
  EXPECT_THROW((void)(n * n).evaluate({{"n", 1LL << 32}}), Error);
  EXPECT_THROW((void)n.constant(), UnknownSize);
  EXPECT_THROW(require_equal(n, 4, "sizes"), SizeConflict);
}

}  // namespace
}  // namespace fuseline
