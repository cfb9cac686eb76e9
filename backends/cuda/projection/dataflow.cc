#include "backends/cuda/projection/dataflow.h"

#include <algorithm>

#include "ops/fused/planes.h"
#include "ops/fused/scaled.h"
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

ProjectionDataflow::ProjectionDataflow(const Graph& body) : parts(analyze_projection(body)) {
  for (const ProjectionBody::Branch& branch : parts.branches) {
    Traffic& traffic = branches.emplace_back(Traffic{.width = width_of(branch.operand)});
    add_leaves({computed_value(branch.operand)}, traffic);
  }
  for (const ProjectionBody::Section& section : parts.sections) {
    Traffic& traffic = sections.emplace_back(Traffic{.width = static_cast<int>(section.width)});
    for (const int position : section.outputs) {
      Value* output = body.outputs()[position];
      (output == row_major_value(output) ? traffic.row_major_outputs : traffic.plane_outputs)
          .push_back(output);
      add_leaves({computed_value(output)}, traffic);
    }
  }
  if (parts.chain) add_leaves({computed_value(parts.chain->hidden)}, sections.front());
  for (const auto* part : {&branches, &sections}) {
    for (const Traffic& traffic : *part) {
      for (Value* planes : traffic.plane_inputs) append_once(plane_inputs, planes);
      for (Value* input : traffic.row_major_inputs) {
        if (axes_of(input) + 1 == 1U << parts.rows.size()) append_once(streamed_inputs, input);
      }
    }
  }
}

unsigned ProjectionDataflow::axes_of(const Value* value) const {
  unsigned axes = 0;
  for (std::size_t axis = 0; axis < parts.rows.size(); ++axis) {
    if (value->shape()[axis] == parts.rows[axis]) axes |= 1U << axis;
  }
  return axes;
}

}  // namespace fuseline::cuda
