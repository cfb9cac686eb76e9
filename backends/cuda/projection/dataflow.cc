#include "backends/cuda/projection/dataflow.h"

#include <algorithm>

#include "ops/fused/planes.h"
#include "ops/fused/scaled.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/weights.h"

namespace fuseline::cuda {
namespace {

void append_once(Values& values, Value* value) {
  if (std::ranges::count(values, value) == 0) values.push_back(value);
}

void add_leaves(const Values& roots, Traffic& traffic) {
  for (Value* value : elementwise_cone(roots)) {
    if (is_per_row(value)) continue;
    if (value->defined_by<Normalize>() != nullptr) {
      add_leaves({value->source()}, traffic);
    } else if (value->defined_by<FromPlanes>() != nullptr) {
      append_once(traffic.plane_inputs, value);
    } else if (value->defined_by<Unscale>() != nullptr && value->source()->producer() == nullptr) {
      append_once(traffic.row_major_inputs, value->source());
      append_once(traffic.scaled_inputs, value);
    } else if (is_channel_weight(value)) {
      append_once(traffic.channel_weights, value);
    } else if (value->producer() == nullptr || is_weight(value)) {
      append_once(traffic.row_major_inputs, value);
    }
  }
}

Traffic section_traffic(const ProjectionDataflow& flow, std::size_t index) {
  const ProjectionBody::Section& section = flow.parts.sections[index];
  Traffic traffic = {.width = static_cast<int>(section.width),
                     .biases = Values(section.matmuls.size())};
  for (const int position : section.outputs) {
    Value* output = flow.body.outputs()[position];
    (output == row_major_value(output) ? traffic.row_major_outputs : traffic.plane_outputs)
        .push_back(output);
    add_leaves({computed_value(output)}, traffic);
  }
  if (flow.parts.chain && index == 0)
    add_leaves({computed_value(flow.parts.chain->hidden)}, traffic);
  return traffic;
}

// If the only use of a matmul's sums is an addition of something that `may_start` them, takes that
// addition out of `body`, and returns the addend. Sums that have a scale start from zero.
template <class Predicate>
Value* take_addend(Graph& body, Value* sums, Predicate may_start) {
  if (sums->defined_by<Unscale>() != nullptr || !sums->has_one_use() || sums->is_output())
    return nullptr;
  const Node& addition = *sums->users().front();
  if (!is_pointwise(addition.result(), PointwiseKind::kAdd)) return nullptr;
  Value* addend = addition.operand(addition.operand(0) == sums ? 1 : 0);
  if (!may_start(addend)) return nullptr;
  body.replace_uses(addition.result(), sums);
  return addend;
}

// The sums and the residual must have their channels in the same lanes. Tensor cores truncate at
// each step, which a float32 residual would show.
Value* take_residual(ProjectionDataflow& flow) {
  const Traffic& branch = flow.branches.front();
  if (flow.branches.size() != 1 || section_traffic(flow, 1).run() != branch.run()) return nullptr;
  return take_addend(flow.body, flow.parts.chain->result, [&](Value* addend) {
    return is_half(addend->element()) && branch.row_major_inputs == Values{addend};
  });
}

}  // namespace

int Traffic::run() const {
  int widest = 0;
  for (const Values* values : {&row_major_inputs, &row_major_outputs}) {
    for (const Value* value : *values) widest = std::max(widest, size_of(value->element()));
  }
  return widest == 0 ? 2 : 16 / widest;
}

int Traffic::input_registers(int channels) const {
  int registers = 0;
  for (const Value* input : row_major_inputs) registers += channels * size_of(input->element()) / 8;
  return registers;
}

int Traffic::channel_floats() const {
  const auto started = std::ssize(biases) - std::ranges::count(biases, nullptr);
  return width * static_cast<int>(std::ssize(channel_weights) + 2 * started);
}

ProjectionDataflow::ProjectionDataflow(const Graph& fused)
    : body(fused.clone()), parts(analyze_projection(body)) {
  for (const ProjectionBody::Branch& branch : parts.branches) {
    Traffic& traffic = branches.emplace_back(Traffic{.width = width_of(branch.operand)});
    add_leaves({computed_value(branch.operand)}, traffic);
  }
  Values biases;
  if (parts.chain) {
    for (const ProjectionBody::Matmul& matmul : parts.sections.front().matmuls) {
      biases.push_back(take_addend(body, matmul.result, [](const Value* addend) {
        return is_channel_weight(addend) && !is_per_row(addend);
      }));
    }
    residual = take_residual(*this);
    parts = analyze_projection(body);
  }
  for (std::size_t s = 0; s < parts.sections.size(); ++s)
    sections.push_back(section_traffic(*this, s));
  if (parts.chain) sections.front().biases = biases;
  for (const Traffic* part : traffic()) {
    for (Value* planes : part->plane_inputs) append_once(plane_inputs, planes);
    for (Value* input : part->row_major_inputs) {
      if (axes_of(input) + 1 == 1U << parts.rows.size()) append_once(streamed_inputs, input);
    }
  }
}

std::vector<const Traffic*> ProjectionDataflow::traffic() const {
  std::vector<const Traffic*> all;
  for (const auto* kind : {&branches, &sections}) {
    for (const Traffic& part : *kind) all.push_back(&part);
  }
  return all;
}

unsigned ProjectionDataflow::axes_of(const Value* value) const {
  unsigned axes = 0;
  for (std::size_t axis = 0; axis < parts.rows.size(); ++axis) {
    if (value->shape()[axis] == parts.rows[axis]) axes |= 1U << axis;
  }
  return axes;
}

}  // namespace fuseline::cuda
