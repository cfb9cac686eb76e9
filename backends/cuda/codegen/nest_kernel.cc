#include "backends/cuda/codegen/nest_kernel.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "absl/strings/substitute.h"
#include "backends/cuda/plan/divisor.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

std::function<Argument(const NodePlanner&)> argument_for(const BodyParameter& parameter,
                                                         const LoweringContext& context) {
  using enum BodyParameter::Kind;
  if (parameter.kind == kResult) {
    return [index = parameter.result](const NodePlanner& at) { return at.result(index); };
  }
  if (parameter.kind != kSource) {
    return [kind = parameter.kind, size = parameter.size](const NodePlanner& at) {
      const std::int64_t value = size.evaluate(at.sizes);
      if (kind == kSize) return value;
      return kind == kShift ? division_shift(value) : division_multiplier(value);
    };
  }
  if (const Tensor* constant = constant_of(parameter.source)) {
    return [location = context.add_constant(*constant)](const NodePlanner&) { return location; };
  }
  return [index = parameter.source->index()](const NodePlanner& at) { return at.operand(index); };
}

NestKernel generate_kernel(const LoopNest& nest, const PackLayout& layout, const KernelFrame& frame,
                           const LoweringContext& context) {
  const BodyText body = write_body(nest, layout, context.options.precision);
  NestKernel generated = {
      .layout = layout, .unroll = frame.unroll, .largest_team = frame.largest_team};
  std::string fields;
  std::string parameters = frame.parameters;
  std::string arguments;
  for (int i = 0; const BodyParameter& parameter : body.parameters) {
    absl::StrAppend(&fields, "  ", parameter.type, " p", i, ";\n");
    absl::StrAppend(&parameters, ", ", parameter.type, " p", i);
    absl::StrAppend(&arguments, "p", i++, ", ");
    generated.body_arguments.push_back(argument_for(parameter, context));
  }
  absl::StrAppend(&fields, "\n  static constexpr int kUnroll = ", frame.unroll, ";\n");
  constexpr const char* kSource = R"(#include "$0"
#include "backends/cuda/kernels/relief.cuh"
#include "backends/cuda/kernels/simple.cuh"

#pragma nv_diag_suppress declared_but_not_referenced, set_but_not_used

namespace fuseline::cuda {

struct Body {
$1$2$3};

extern "C" __global__ void __launch_bounds__($4) $5($6) {
  take_turn();
  const Body body = {$7};
  $8
}

}  // namespace fuseline::cuda
)";
  generated.kernel = std::make_shared<Kernel>(
      Kernel{frame.entry,
             absl::Substitute(kSource, frame.header, fields, frame.traits, body.members,
                              absl::StrCat(frame.most_threads, ", ", frame.fewest_blocks),
                              frame.entry, parameters, arguments, frame.call),
             frame.reliefs});
  return generated;
}

// Whether only the threads that make `store` make `load`, of the same bytes, and before it.
bool is_read_before_written(const LoopNest& nest, const Instruction& load, const Store& store) {
  const Instruction& stored = nest.instructions[store.values[0]];
  if (load.kind == Instruction::Kind::kGather || load.index != store.index ||
      size_of(load.type) != size_of(stored.type) || load.width != std::ssize(store.values) ||
      load.is_shared != store.is_shared) {
    return false;
  }
  return store.is_shared || stored.pass == nest.passes() - 1;
}

}  // namespace

KernelLaunch NestKernel::launch(const NodePlanner& planner, std::vector<Argument> arguments,
                                std::int64_t blocks, int threads) const {
  if (blocks > std::numeric_limits<int>::max()) exhausted("a kernel needs ", blocks, " blocks");
  for (const auto& argument : body_arguments) arguments.push_back(argument(planner));
  return {.kernel = kernel,
          .grid = {static_cast<int>(blocks), 1, 1},
          .threads = threads,
          .is_dependent_launch = true,
          .arguments = std::move(arguments)};
}

NestLowering::NestLowering(const LoopNest& nest, const LoweringContext& context,
                           const std::function<KernelFrame(const PackLayout&)>& frame) {
  for (const Instruction& load : nest.instructions) {
    if (load.source == nullptr || load.source->producer() != nullptr) continue;
    for (const Store& store : nest.stores) {
      if (!is_read_before_written(nest, load, store)) {
        conflicts_.emplace(load.source->index(), store.result);
      }
    }
  }
  for (const PackLayout& layout : pack_layouts(nest)) {
    variants_.push_back(generate_kernel(nest, layout, frame(layout), context));
  }
}

const NestKernel& NestLowering::kernel_for(const Sizes& sizes) const {
  return *std::find_if(variants_.begin(), variants_.end() - 1,
                       [&](const NestKernel& variant) { return variant.layout.suits(sizes); });
}

std::vector<std::shared_ptr<const Kernel>> NestLowering::kernels() const {
  std::vector<std::shared_ptr<const Kernel>> kernels;
  for (const NestKernel& variant : variants_) kernels.push_back(variant.kernel);
  return kernels;
}

}  // namespace fuseline::cuda
