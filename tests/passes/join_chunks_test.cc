#include <algorithm>

#include "graph/print.h"
#include "ops/contract.h"
#include "passes/passes.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

class JoinChunks : public testing::Test {
 protected:
  using enum PointwiseKind;

  Value* input(Shape shape) {
    return graph.add_input(absl::StrCat("x", graph.inputs().size()),
                           {ElementType::kFloat32, std::move(shape)});
  }

  // Checks that the graph keeps its meaning, and counts the ops of this name that are left.
  std::int64_t count_after_joining(Value* output, const std::string& op) {
    graph.add_output("y", output);
    graph.tidy();
    expect_conforms(graph, {{.sizes = {{"n", 5}}}});
    PassContext context;
    join_chunks(graph, context);
    return std::ranges::count(graph.nodes(), op, [](const Node* x) { return x->op().name(); });
  }

  // x + the sum of an MLP's hidden channels at each of `starts`, 4 at a time.
  Value* mlp(std::initializer_list<int> starts) {
    Value* x = input({n, 6});
    Value* up = input({6, 12});
    Value* down = input({12, 6});
    Value* sum = x;
    for (const int start : starts) {
      Value* hidden = b.pointwise(kSilu, {b.project(x, b.slice(up, 1, start, 4))});
      sum = b.add(sum, b.project(hidden, b.slice(down, 0, start, 4)));
    }
    return sum;
  }

  const Dim n = Dim::symbol("n");
  Graph graph;
  Builder b{graph};
};

TEST_F(JoinChunks, JoinsPartialSums) {
  EXPECT_EQ(count_after_joining(mlp({0, 4, 8}), "Contract"), 2) << to_string(graph);
}

TEST_F(JoinChunks, LeavesChunksThatOverlap) {
  EXPECT_EQ(count_after_joining(mlp({0, 3, 8}), "Contract"), 6);
}

TEST_F(JoinChunks, JoinsHeadsThatComeOneAtATime) {
  Value* values = input({n, 12});
  Value* logits = input({n, n, 3});
  Values heads;
  for (int head = 0; head < 3; ++head) {
    Value* weights = b.emit(Softmax{}, {b.transpose(b.slice(logits, 2, head, 1), {2, 0, 1})});
    Value* own = b.reshape(b.slice(values, 1, 4 * head, 4), {n, 1, 4});
    heads.push_back(b.reshape(b.emit(Contract{"hij", "jhd", "ihd"}, {weights, own}), {n, 4}));
  }
  EXPECT_EQ(count_after_joining(b.concat(heads, 1), "Softmax"), 1) << to_string(graph);
}

TEST_F(JoinChunks, JoinsAssignmentsToSlices) {
  Value* x = input({n, 6});
  Value* y = input({n, 6});
  for (const auto& [start, size] : {std::pair<Dim, Dim>{0, 2}, {2, 2}, {4, n - 4}}) {
    Values parts = {b.emit(Softmax{}, {b.slice(x, 0, start, size)})};
    if (start != 0) parts.insert(parts.begin(), b.slice(y, 0, 0, start));
    if (start != 4) parts.push_back(b.slice(y, 0, start + size, n - start - size));
    y = b.concat(parts, 0);
  }
  EXPECT_EQ(count_after_joining(y, "Slice"), 0) << to_string(graph);
}

TEST_F(JoinChunks, LeavesOpsThatWorkAlongTheCutAxis) {
  Value* x = input({n, 6});
  const auto half = [&](int start) { return b.emit(Softmax{}, {b.slice(x, 1, start, 3)}); };
  EXPECT_EQ(count_after_joining(b.concat({half(0), half(3)}, 1), "Softmax"), 2);
}

TEST_F(JoinChunks, LeavesAnOperandThatEachChunkReadsWhole) {
  Value* x = input({n, 6});
  Value* bias = input({1, 3});
  const auto half = [&](int start) { return b.add(b.slice(x, 1, start, 3), bias); };
  EXPECT_EQ(count_after_joining(b.concat({half(0), half(3)}, 1), "Add"), 2);
}

}  // namespace
}  // namespace fuseline
