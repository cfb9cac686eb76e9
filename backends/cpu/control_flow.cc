// If and Loop, whose regions are planned like any graph, inside the node's scratch.
#include "ops/control_flow.h"

#include <algorithm>

#include "backends/cpu/program.h"
#include "graph/interrupt.h"
#include "ops/source.h"

namespace fuseline::cpu {
namespace {

// `region` on the last operands of `node`, so that it sees those that are constant.
Graph branch_graph(const Node& node, const Graph& region) {
  return graph_of(node, [&](Builder& builder, const Values& operands) {
    return builder.graph().inline_graph(region, {operands.begin() + 1, operands.end()});
  });
}

// The body, with constants in place of the invariant inputs that are constant.
Graph loop_body_graph(const Node& node) {
  const Loop& op = *node.as<Loop>();
  Graph graph;
  Values arguments;
  for (const Value* input : op.body->inputs()) {
    const int index = input->index();
    Value* argument = graph.add_input(op.body->input_names()[index], input->type());
    const Tensor* constant = index > op.carried ? constant_of(node.operand(index + 1)) : nullptr;
    arguments.push_back(constant != nullptr ? Builder(graph).constant(*constant) : argument);
  }
  for (Value* output : graph.inline_graph(*op.body, arguments)) {
    graph.add_output(op.body->output_names()[graph.outputs().size()], output);
  }
  graph.tidy();
  return graph;
}

class PlannedLoop {
 public:
  PlannedLoop(const Loop& op, const Program& body, const Sizes& sizes, int threads)
      : plan_(body.plan(sizes, threads)),
        carried_(op.carried),
        inputs_(body.graph().inputs().size()),
        rows_(op.trips.evaluate(sizes)) {
    layout_.add_array<std::byte*>(inputs_ + body.graph().outputs().size());
    for (const Value* output : body.graph().outputs()) {
      bytes_.push_back(output->type().bytes().evaluate(sizes));
    }
    for (int i = 1; i <= carried_; ++i) spares_.push_back(layout_.add(bytes_[i]));
    arena_at_ = layout_.add(plan_.arena_bytes);
  }

  [[nodiscard]] std::int64_t scratch_bytes() const { return layout_.bytes(); }
  [[nodiscard]] const Plan& plan() const { return plan_; }

  // A carried value goes back and forth between its result and a spare buffer.
  void operator()(const Frame& frame) const {
    auto** inputs = reinterpret_cast<std::byte**>(frame.scratch);
    std::byte** outputs = inputs + inputs_;
    std::int64_t trip = 0;
    std::byte go = *frame.operand(1);
    inputs[0] = reinterpret_cast<std::byte*>(&trip);
    outputs[0] = &go;
    for (std::size_t i = 1; i < inputs_; ++i) inputs[i] = frame.operand(i + 1);
    for (; go != std::byte{0} && trip < *frame.operand<std::int64_t>(0); ++trip) {
      poll_interrupt();  // A body may have no steps.
      for (int i = 0; i < carried_; ++i) {
        outputs[i + 1] = trip % 2 == 0 ? frame.result(i) : frame.scratch + spares_[i];
      }
      for (std::size_t i = carried_; i < frame.results.size(); ++i) {
        if (trip >= rows_) internal_error("a Loop runs longer than its rows allow");
        outputs[i + 1] = frame.result(i) + trip * bytes_[i + 1];
      }
      plan_.run(inputs, outputs, frame.scratch + arena_at_);
      std::copy_n(outputs + 1, carried_, inputs + 1);
    }
    for (int i = 0; i < carried_; ++i) {
      if (inputs[i + 1] != frame.result(i)) {
        std::copy_n(inputs[i + 1], bytes_[i + 1], frame.result(i));
      }
    }
  }

 private:
  Plan plan_;
  int carried_;
  std::size_t inputs_;
  std::int64_t rows_;
  Extents bytes_;  // Of each output of the body.
  Extents spares_;
  ScratchLayout layout_;
  std::int64_t arena_at_;
};

}  // namespace

Lowering lower_if(const Node& node) {
  const If& op = *node.as<If>();
  return [then_branch = lower_graph(branch_graph(node, *op.then_branch)),
          else_branch = lower_graph(branch_graph(node, *op.else_branch))](const Sizes& sizes,
                                                                          int threads) {
    const Step yes = then_branch(sizes, threads);
    const Step no = else_branch(sizes, threads);
    return Step{absl::StrCat("if (", yes.action, ") else (", no.action, ")"), "",
                std::max(yes.scratch_bytes, no.scratch_bytes),
                [yes, no](const Frame& frame) {
                  (*frame.operand(0) != std::byte{0} ? yes : no).run(frame);
                },
                yes.held_bytes + no.held_bytes};
  };
}

Lowering lower_loop(const Node& node) {
  auto body = std::make_shared<Program>(std::make_shared<Graph>(loop_body_graph(node)));
  return [&node, body](const Sizes& sizes, int threads) {
    const PlannedLoop loop(*node.as<Loop>(), *body, sizes, threads);
    return Step{absl::StrCat("repeat (", loop.plan().actions(), ")"), "", loop.scratch_bytes(),
                loop, loop.plan().held_bytes()};
  };
}

}  // namespace fuseline::cpu
