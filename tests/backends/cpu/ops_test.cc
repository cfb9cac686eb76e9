#include <gmock/gmock.h>

#include "backends/cpu/backend.h"
#include "graph/host_tensor.h"
#include "ops/control_flow.h"
#include "ops/indexing.h"
#include "ops/recurrent.h"
#include "ops/window.h"
#include "tests/backends/cpu/support.h"

namespace fuseline::cpu {
namespace {

using ::testing::ContainsRegex;
using enum ElementType;

struct LayerSizes {
  std::int64_t steps, batch, inputs, units;
};

void expect_layer_conforms(const Recurrent& op, const LayerSizes& sizes,
                           ElementType type = kFloat32) {
  const auto [steps, batch, inputs, units] = sizes;
  const std::int64_t sides = op.directions();
  const std::int64_t rows = units * gate_count(op.cell);
  TestGraph graph;
  Values operands = {graph.input({steps, batch, inputs}, type),
                     graph.weight({sides, rows, inputs}, 1 / std::sqrt(inputs), type),
                     graph.weight({sides, rows, units}, 1 / std::sqrt(units), type),
                     graph.weight({sides, 2 * rows}, 0.5, type)};
  for (int i = 0; i < state_count(op.cell); ++i) {
    operands.push_back(graph.input({sides, batch, units}, type));
  }
  if (op.has_peepholes) operands.push_back(graph.weight({sides, 3 * units}, 0.5, type));
  if (op.has_lengths) {
    Extents lengths;
    for (std::int64_t row = 0; row < batch; ++row) lengths.push_back(row * 2 % (steps + 1));
    operands.push_back(graph.constant(tensor_of_integers(kInt32, {batch}, lengths)));
  }
  graph.output(graph.emit_all(op, operands));
  expect_kernels_conform(graph.graph());
}

TEST(CpuRecurrent, EveryCellAndOption) {
  using enum GateFunction::Kind;
  const std::vector<Recurrent> ops = {
      {.cell = Cell::kRnn, .direction = Direction::kReverse, .functions = {{kRelu}}, .clip = 1},
      {.cell = Cell::kGru, .direction = Direction::kBoth, .has_lengths = true},
      {.cell = Cell::kGru,
       .functions = {{kHardSigmoid, 0.2, 0.5}, {kSoftsign}},
       .linear_before_reset = true},
      {.cell = Cell::kLstm,
       .direction = Direction::kBoth,
       .has_peepholes = true,
       .has_lengths = true},
      {.cell = Cell::kLstm, .clip = 0.7, .coupled_gates = true}};
  for (const Recurrent& op : ops) expect_layer_conforms(op, {5, 4, 7, 21});
  expect_layer_conforms({.cell = Cell::kLstm}, {3, 1, 4, 4}, kFloat16);
}

TEST(CpuRecurrent, HoistsInputsInSeveralPieces) {
  expect_layer_conforms({.cell = Cell::kLstm, .direction = Direction::kBoth}, {70, 9, 5, 12});
}

TEST(CpuRecurrent, ThreadsShareTheBatch) {
  expect_layer_conforms({.cell = Cell::kLstm, .has_lengths = true}, {9, 41, 30, 40});
  expect_layer_conforms({.cell = Cell::kGru, .direction = Direction::kBoth}, {40, 9, 30, 40});
}

TEST(CpuRecurrent, ThreadsShareTheUnits) {
  expect_layer_conforms({.cell = Cell::kLstm}, {4, 5, 8, 200});
  expect_layer_conforms({.cell = Cell::kGru, .direction = Direction::kBoth}, {3, 7, 8, 200});
}

TEST(CpuConvolution, SmallAndLarge) {
  struct Case {
    Convolution op;
    Extents input;
    Extents weights;
  };
  const std::vector<Case> cases = {
      {{{{3, 2, 1, 1, 1}}}, {3, 20, 5}, {24, 20, 3}},
      {{{{1}, {1}}}, {2, 6, 3, 11}, {5, 6, 1, 1}},
      {{{{3, 1, 2}, {3, 1, 1, 1, 1}}, 4}, {1, 4, 5, 33}, {4, 1, 3, 3}},
      {{{{2, 2}, {5, 2, 1, 2, 1}}, 2, true}, {2, 4, 2, 9}, {4, 3, 2, 5}},
      {{{{2, 3, 1, 0, -1}}, 1, true}, {1, 3, 2}, {3, 20, 2}},
      {{{{2}, {2, 1, 1, 1, 0}, {2, 2}}}, {1, 2, 3, 4, 5}, {3, 2, 2, 2, 2}},
      {{{{3, 1, 1, 1, 1}, {3, 2, 1, 1, 0}}}, {2, 18, 15, 16}, {20, 18, 3, 3}},
      {{{{3, 1, 2, 2, 2}, {3}}, 6}, {1, 6, 24, 23}, {6, 1, 3, 3}},
      {{{{3, 2, 1, 1, 0}, {3, 2, 1, 0, -1}}, 2, true}, {1, 8, 9, 10}, {8, 3, 3, 3}}};
  TestGraph graph;
  for (const auto& [op, input, weights] : cases) {
    Value* x = graph.input(shape_of(input));
    graph.output({graph.emit(op, {x, graph.weight(weights)}),
                  graph.emit(op, {x, graph.input(shape_of(weights))})});
  }
  expect_kernels_conform(graph.graph());
}

TEST(CpuConvolution, SignalsKeepTheirLayout) {
  struct Case {
    Convolution op;
    Extents input;
    Extents weights;
  };
  const std::vector<Case> cases = {
      {{{{7, 1, 12, 36, 36}}}, {2, 37, 301}, {13, 37, 7}},
      {{{{1}}}, {1, 150, 17}, {400, 150, 1}},           // Slices.
      {{{{3, 1, 1, 200, 150}}}, {1, 2, 5}, {1, 2, 3}},  // Tiles of padding alone.
      {{{{16, 8, 1, 4, 4}}, 1, true}, {2, 33, 140}, {33, 7, 16}},
      {{{{6, 3, 1, 7, -2}}, 1, true}, {1, 5, 30}, {5, 131, 6}},
      {{{{5, 1, 1, 1, 0}}, 1, true}, {1, 3, 129}, {3, 2, 5}}};
  for (const auto& [op, input, weights] : cases) {
    TestGraph graph;
    Value* x = graph.input(shape_of(input));
    graph.output({graph.emit(op, {x, graph.weight(weights)}),
                  graph.emit(op, {x, graph.input(shape_of(weights))})});
    expect_kernels_conform(graph.graph());
    const auto executable =
        cpu::make_executable(std::make_shared<Graph>(graph.graph().clone()), {});
    EXPECT_EQ(executable->describe({}).steps.at(0).action,
              op.transposed ? "taps" : "direct convolution");
  }
}

TEST(CpuConvolution, ThreadsTakePieces) {
  struct Case {
    Convolution op;
    Extents input;
    Extents weights;
  };
  const std::vector<Case> cases = {
      {{{{3, 2, 2, 2, 1}, {3, 1, 1, 1, 1}}}, {1, 18, 61, 30}, {20, 18, 3, 3}},  // Bands.
      {{{{5, 1, 1, 4, 0}}, 12}, {2, 12, 7001}, {12, 1, 5}},                     // Of groups.
      {{{{4, 3, 1, 1, -2}, {3, 2, 1, 1, 0}}, 1, true}, {1, 18, 29, 24}, {18, 20, 4, 3}},
      {{{{3, 2, 3, 5, 2}}, 2, true}, {1, 32, 2001}, {32, 12, 3}},
      {{{{3, 1, 1, 1, 1}, {3}}}, {13, 10, 14, 14}, {20, 10, 3, 3}},              // Images.
      {{{{3, 1, 1, 1, 1}, {3, 1, 1, 1, 1}}}, {1, 230, 3, 3}, {192, 230, 3, 3}},  // Slices.
      {{{{3, 2}, {3, 2}}, 1, true}, {1, 230, 3, 3}, {230, 192, 3, 3}}};
  for (auto [op, input, weights] : cases) {
    if (!op.transposed) {  // Three axes keep it on oneDNN.
      op.windows.resize(3);
      input.resize(5, 1);
      weights.resize(5, 1);
    }
    TestGraph graph;
    Value* x = graph.input(shape_of(input));
    graph.output({graph.emit(op, {x, graph.weight(weights)}),
                  graph.emit(op, {x, graph.input(shape_of(weights))})});
    expect_kernels_conform(graph.graph());
    const auto executable = cpu::make_executable(std::make_shared<Graph>(graph.graph().clone()),
                                                 {.passes = {.target = host_target(3)}});
    EXPECT_THAT(executable->describe({}).steps.at(0).detail, ContainsRegex("pieces=[2-9]"));
  }
}

TEST(CpuConvolution, LongSumsGoInParts) {
  TestGraph graph;
  const auto add_case = [&](const Convolution& op, const Extents& input, const Extents& weights) {
    graph.output({graph.emit(op, {graph.input(shape_of(input)), graph.weight(weights)})});
  };
  add_case({{{3, 1, 1, 1, 0}}, 2}, {2, 6002, 5}, {4, 3001, 3});
  add_case({{{3, 2, 1, 1, -1}}, 2, true}, {1, 6002, 3}, {6002, 2, 3});
  add_case({{{2}, {4501, 3, 2, 7, 2}}}, {1, 2, 3, 9010}, {3, 2, 2, 4501});
  add_case({{{8201, 3, 2, 5, -2}}, 1, true}, {1, 1, 6}, {1, 2, 8201});
  expect_kernels_conform(graph.graph());
}

TEST(CpuPool, EveryKindAndRank) {
  TestGraph graph;
  InputSpec spec;
  for (const PoolKind kind : {PoolKind::kMax, PoolKind::kMean, PoolKind::kPaddedMean}) {
    graph.output(
        {graph.emit(Pool{kind, {{3, 2, 2, 2, 1}}}, {graph.input({2, 3, 14})}),
         graph.emit(Pool{kind, {{2}, {2, 2}, {3, 1, 1, 0, 2}}}, {graph.input({1, 2, 3, 4, 5})}),
         graph.emit(Pool{kind, {{3, 2, 1, 1, 1}, {2, 1, 1, 1, 0}}}, {graph.input({2, 2, 9, 19})})});
    const Tensor holed = random_tensor(kFloat32, {2, 2, 9, 19}, 1);
    holed.values<float>()[40] = std::nanf("");
    spec.values[graph.graph().input_names().back()] = holed;
  }
  expect_kernels_conform(graph.graph(), spec, {.allow_nan = true});
}

TEST(CpuPool, LongRowsOfEachStride) {
  TestGraph graph;
  Value* x = graph.input({1, 2, 3, 85});
  const Tensor holed = random_tensor(kFloat32, {1, 2, 3, 85}, 1);
  holed.values<float>()[100] = std::nanf("");
  const InputSpec spec = {.values = {{graph.graph().input_names()[0], holed}}};
  for (const PoolKind kind : {PoolKind::kMax, PoolKind::kMean}) {
    for (const std::int64_t stride : {1, 2, 3, 4}) {
      graph.output({graph.emit(Pool{kind, {{1}, {stride, stride}}}, {x}),
                    graph.emit(Pool{kind, {{2}, {3, stride, 2, 2, 1}}}, {x})});
    }
    graph.output({graph.emit(Pool{kind, {{1100, 50, 1, 60, 0}}}, {graph.input({1, 2, 1200})})});
  }
  expect_kernels_conform(graph.graph(), spec, {.allow_nan = true});
}

TEST(CpuPool, AbuttingWindowsInRowsOfEveryLength) {
  TestGraph graph;
  InputSpec spec;
  for (const std::int64_t columns : {4, 7, 8, 16, 17, 34, 64, 70}) {
    Value* x = graph.input({1, 2, 3, columns});
    const Tensor holed = random_tensor(kFloat32, {1, 2, 3, columns}, 1);
    for (const std::int64_t at : {columns / 2, 4 * columns - 1}) {
      holed.values<float>()[at] = std::nanf("");
    }
    spec.values[graph.graph().input_names().back()] = holed;
    for (const PoolKind kind : {PoolKind::kMax, PoolKind::kMean}) {
      graph.output(
          {graph.emit(Pool{kind, {{1}, {2, 2}}}, {x}), graph.emit(Pool{kind, {{1}, {4, 4}}}, {x})});
    }
  }
  expect_kernels_conform(graph.graph(), spec, {.allow_nan = true});
}

TEST(CpuIndexing, GatherScatterAndTopK) {
  TestGraph graph;
  Value* rows = graph.constant(tensor_of_integers(kInt32, {1, 3, 1}, Extents{4, -5, 2}));
  for (const ElementType type : {kFloat32, kFloat16, kFloat64}) {
    Value* data = graph.input({2, 5, 6}, type);
    graph.output({graph.emit(Gather{1}, {data, rows}),
                  graph.emit(Gather{2}, {data, graph.input({2, 1, 9}, kInt64)}),
                  graph.emit(Gather{0}, {data, graph.input({4, 5, 6}, kInt32)}),
                  graph.emit(Scatter{1}, {data, rows, graph.input({2, 3, 6}, type)})});
  }
  graph.output({graph.emit(CumSum{}, {graph.input({3, 40}, kInt64)})});
  Value* ties = graph.pointwise(PointwiseKind::kRound, {graph.input({3, 40})});
  graph.output(graph.emit_all(TopK{7}, {ties}));
  graph.output(graph.emit_all(TopK{1, false}, {ties}));
  expect_kernels_conform(graph.graph());
}

// (trip, x, step) -> (go, x * step, trip)
std::shared_ptr<const Graph> scaling_body() {
  TestGraph body;
  Value* trip = body.input({}, kInt64);
  Value* x = body.input({70});
  Value* go = body.pointwise(PointwiseKind::kLess, {trip, body.scalar(kInt64, 4)});
  body.output({go, body.mul(x, body.input({70})), trip});
  return std::make_shared<Graph>(std::move(body.graph()));
}

std::shared_ptr<const Graph> unary_branch(PointwiseKind kind) {
  TestGraph branch;
  branch.output({branch.pointwise(kind, {branch.input({70})})});
  return std::make_shared<Graph>(std::move(branch.graph()));
}

TEST(CpuControlFlow, RegionsRunOnKernels) {
  TestGraph graph;
  Value* x = graph.input({70});
  for (const int trips : {0, 2, 3}) {
    const Values operands = {graph.scalar(kInt64, trips), graph.scalar(kBool, 1), x,
                             graph.weight({70})};
    graph.output(graph.emit_all(Loop{scaling_body(), 1, trips}, operands));
  }
  Value* condition = graph.input({}, kBool);
  const If op = {unary_branch(PointwiseKind::kAbs), unary_branch(PointwiseKind::kTanh)};
  graph.output({graph.emit(op, {condition, x}),
                graph.emit(op, {graph.pointwise(PointwiseKind::kNot, {condition}), x})});
  expect_kernels_conform(graph.graph());
}

}  // namespace
}  // namespace fuseline::cpu
