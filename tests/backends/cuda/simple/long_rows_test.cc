// TopK and CumSum, at the lengths where their kernels hand over to each other.
#include <gmock/gmock.h>

#include <limits>

#include "graph/host_tensor.h"
#include "ops/indexing.h"
#include "tests/backends/cuda/plans.h"
#include "tests/support/sketch.h"

namespace fuseline {
namespace {

using enum ElementType;

void add_top_k(Sketch& g, Value* x, const Dim& count, bool largest = true) {
  for (Value* result : g.emit_all(TopK{count, largest}, {x})) g.output(result);
}

std::vector<std::string> top_k_kernels(std::int64_t length, std::int64_t count) {
  Sketch g;
  add_top_k(g, g.input(kFloat16, {1, length}), count);
  std::vector<std::string> names = planned_steps(g.graph());
  for (std::string& name : names) name.resize(name.find(' '));
  return names;
}

TEST(LongRowsPlan, TopKNarrowsARowBeforeItSorts) {
  using testing::ElementsAre;
  EXPECT_THAT(top_k_kernels(4'000'000, 1), ElementsAre("keep_first", "keep_first", "keep_first"));
  EXPECT_THAT(top_k_kernels(4'000'000, 10),
              ElementsAre("keep_best", "keep_best", "sort_short_rows"));
  EXPECT_THAT(top_k_kernels(200, 10), ElementsAre("sort_short_rows"));
  EXPECT_THAT(top_k_kernels(5000, 5000),
              ElementsAre("count_digits", "cumulative_sum", "move_by_digit", "count_digits",
                          "cumulative_sum", "move_by_digit"));
}

// In 16 bits there are many ties, and integers are all 0 or 1.
TEST(GpuLongRows, TopKOfAFew) {
  for (const ElementType type : {kFloat16, kFloat32, kInt64}) {
    Sketch g;
    Value* x = g.input(type, {g.n, g.m});
    for (const int count : {1, 5}) add_top_k(g, x, count, type != kFloat32);
    g.check({{700, 5}, {37, 100}, {5, 257}, {3, 5001}, {2, 8195}, {1, 70'001}});
  }
}

TEST(GpuLongRows, TopKOfMany) {
  Sketch g;
  Value* x = g.input(kBFloat16, {g.n, g.m});
  for (const int count : {700, 4096, 4500}) add_top_k(g, x, count);
  g.check({{3, 4500}, {2, 20'001}});
}

TEST(GpuLongRows, WholeSorts) {
  for (const ElementType type : {kInt8, kFloat16, kFloat32, kFloat64}) {
    Sketch g;
    add_top_k(g, g.input(type, {g.n, g.m}), g.m, type == kFloat16);
    g.check({{3, 1}, {600, 2}, {9, 33}, {3, 4096}, {2, 4097}, {1, 30'001}});
  }
}

TEST(GpuLongRows, ValuesWithoutTheirPositions) {
  Sketch g;
  Value* x = g.input(kFloat32, {g.n, g.m});
  for (const Dim& count : {Dim(1), Dim(5), g.m}) g.output(g.emit(TopK{count}, {x}));
  g.check({{9, 33}, {2, 4097}, {1, 30'001}});
}

TEST(GpuLongRows, ExtremeValuesKeepTheirOrder) {
  constexpr double kEndless = std::numeric_limits<double>::infinity();
  constexpr double kNoNumber = std::numeric_limits<double>::quiet_NaN();
  for (const ElementType type : {kFloat16, kFloat32, kInt32}) {
    const std::vector<double> kinds =
        is_real(type) ? std::vector{0.0, -kEndless, -0.0, kNoNumber, -1.0, kEndless, -kNoNumber}
                      : std::vector{0.0, -0x1p31, 5.0, 0x1p31 - 1, -1.0};
    std::vector<double> row(5000);
    for (std::size_t i = 0; i < row.size(); ++i) row[i] = kinds[i * 7919 / 13 % kinds.size()];
    Sketch g;
    g.allow_nan = true;
    Value* x = g.input(type, {1, 5000});
    for (const int count : {1, 2400, 5000}) {
      for (const bool largest : {false, true}) add_top_k(g, x, count, largest);
    }
    g.check_on({{.values = {{"x0", tensor_of_reals(type, {1, 5000}, row)}}}});
  }
}

CONFORMANCE_TEST(LongRows, ShortColumnsAreScannedWhereTheyLie) {
  Sketch g;
  Value* rows = g.transpose(g.input(kFloat16, {g.n, 19, g.m}), {0, 2, 1});
  g.output(g.transpose(g.emit(CumSum{}, {rows}), {0, 2, 1}));
  EXPECT_THAT(planned_steps(g.graph(), {{"n", 2}, {"m", 9}}),
              testing::ElementsAre(testing::StartsWith("column_scan")));
  g.check({{1, 1}, {3, 301}});
}

CONFORMANCE_TEST(LongRows, RowsOfOneElementTakeOnlyAFill) {
  Sketch g;
  add_top_k(g, g.emit(CumSum{}, {g.input(kFloat32, {g.n, 1})}), 1);
  EXPECT_THAT(planned_steps(g.graph(), {{"n", 9}}),
              testing::ElementsAre(testing::StartsWith("loop"), testing::StartsWith("copy")));
  g.check({{301, 1}});
}

TEST(GpuLongRows, CumSum) {
  for (const ElementType type : {kFloat16, kFloat32, kInt64}) {
    Sketch g;
    g.output(g.emit(CumSum{}, {g.input(type, {g.n, g.m})}));
    g.check({{5, 1}, {301, 7}, {9, 33}, {3, 1024}, {3, 5001}, {1, 100'003}});
  }
}

}  // namespace
}  // namespace fuseline
