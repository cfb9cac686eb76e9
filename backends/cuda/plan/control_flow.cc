#include <algorithm>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/plan/program.h"
#include "ops/control_flow.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

class IfLowering final : public Lowering {
 public:
  IfLowering(const If& op, const LoweringContext& context)
      : then_(*op.then_branch, context), else_(*op.else_branch, context) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    std::vector<std::shared_ptr<const Kernel>> kernels = then_.kernels();
    std::ranges::copy(else_.kernels(), std::back_inserter(kernels));
    return kernels;
  }

  void load_libraries() const override {
    then_.load_libraries();
    else_.load_libraries();
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return std::max(then_.arena_bytes(sizes), else_.arena_bytes(sizes));
  }

  void plan(const NodePlanner& planner) const override {
    Frame frame = Frame::of(planner);
    frame.inputs.erase(frame.inputs.begin());
    planner.add(HostBranch{planner.operand(0), then_.steps_in(frame, planner.sizes),
                           else_.steps_in(frame, planner.sizes)});
  }

 private:
  Program then_;
  Program else_;
};

// The carried values live in the node's results. The body reads them there and writes its outputs
// to scratch memory, which holds: the trip's number, each output, and the body's arena.
class HostLoopLowering final : public Lowering {
 public:
  HostLoopLowering(const Loop& op, const LoweringContext& context)
      : op_(op), body_(*op.body, context) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return body_.kernels();
  }

  void load_libraries() const override { body_.load_libraries(); }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return output_offsets(sizes).back() + body_.arena_bytes(sizes);
  }

  void plan(const NodePlanner& planner) const override {
    const Node* node = &planner.node;
    const Frame frame = body_frame(planner);
    HostLoop loop = {.limit = planner.operand(0),
                     .go = frame.outputs[0],
                     .body_may_stop = scalar_of(op_.body->outputs()[0]).value_or(0) == 0,
                     .trip = frame.inputs[0],
                     .body = body_.steps_in(frame, planner.sizes),
                     .row_count = op_.trips.evaluate(planner.sizes)};
    planner.add(MemoryCopy{planner.operand(1), loop.go, 1});
    for (int i = 0; i < std::ssize(node->results()); ++i) {
      const MemoryCopy keep = {frame.outputs[1 + i], planner.result(i),
                               output_bytes(1 + i, planner.sizes)};
      if (i < op_.carried) {
        planner.add(MemoryCopy{planner.operand(2 + i), keep.to, keep.bytes});
        loop.body.push_back({node, keep});
      } else {
        loop.rows.push_back(keep);
      }
    }
    planner.add(std::move(loop));
  }

 private:
  static constexpr std::int64_t kSlotAlignment = 256;

  [[nodiscard]] std::int64_t output_bytes(int index, const Sizes& sizes) const {
    return op_.body->outputs()[index]->type().bytes().evaluate(sizes);
  }

  // Of each output, and then of the arena.
  [[nodiscard]] Extents output_offsets(const Sizes& sizes) const {
    Extents offsets = {kSlotAlignment};
    for (int i = 0; i < std::ssize(op_.body->outputs()); ++i) {
      offsets.push_back(offsets.back() + round_up(output_bytes(i, sizes), kSlotAlignment));
    }
    return offsets;
  }

  [[nodiscard]] Frame body_frame(const NodePlanner& planner) const {
    Frame frame = {.inputs = {planner.scratch()}};
    for (int i = 0; 2 + i < std::ssize(planner.node.operands()); ++i) {
      frame.inputs.push_back(i < op_.carried ? planner.result(i) : planner.operand(2 + i));
    }
    for (const std::int64_t offset : output_offsets(planner.sizes)) {
      frame.outputs.push_back(planner.scratch() + offset);
    }
    frame.arena = frame.outputs.back();
    frame.outputs.pop_back();
    return frame;
  }

  const Loop& op_;
  Program body_;
};

}  // namespace

std::unique_ptr<Lowering> lower_if(const Node& node, const LoweringContext& context) {
  return std::make_unique<IfLowering>(*node.as<If>(), context);
}

std::unique_ptr<Lowering> lower_host_loop(const Node& node, const LoweringContext& context) {
  return std::make_unique<HostLoopLowering>(*node.as<Loop>(), context);
}

}  // namespace fuseline::cuda
