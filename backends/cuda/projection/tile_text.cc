#include "backends/cuda/projection/tile_text.h"

#include <algorithm>

#include "backends/cuda/codegen/emitter.h"
#include "backends/cuda/codegen/expression.h"
#include "ops/fused/scaled.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/source.h"
#include "ops/weights.h"

namespace fuseline::cuda {
namespace {

// Whether `value` is a float32 constant that only multiplies.
bool is_factor(const Value* value) {
  return scalar_of(value) && value->element() == ElementType::kFloat32 &&
         std::ranges::all_of(value->users(), [](const Node* user) {
           return is_pointwise(user->result(), PointwiseKind::kMul);
         });
}

}  // namespace

Value* before_rounding(Value* value) {
  return is_tile_arithmetic(value) && only_rounds(value->producer()) ? value->source() : value;
}

TileText::TileText(const ProjectionDataflow& flow, const ProjectionConfig& config,
                   Precision precision)
    : flow(flow), config(config), precision_(precision) {
  for (const Value* input : flow.body.inputs()) numbers_.emplace(input, numbers_.size());
  for (const Node* node : flow.body.nodes()) {
    if (!scalar_of(node->result())) numbers_.emplace(node->result(), numbers_.size());
  }
}

std::string TileText::name(const Value* value) const {
  return absl::StrCat("v", numbers_.at(value));
}

std::string TileText::parameter(const Value* value) {
  const auto found = scalar_of(value) ? parameters_.end() : std::ranges::find(parameters_, value);
  const auto index = found - parameters_.begin();
  if (found == parameters_.end()) parameters_.push_back(value);
  return absl::StrCat("p", index);
}

int TileText::first_line_of(const Value* planes) const {
  int first = 0;
  for (const Value* other : flow.plane_inputs) {
    if (other == planes) break;
    first += width_of(other);
  }
  return first;
}

int TileText::first_channel_float(const Traffic& traffic) const {
  int first = 0;
  for (const Traffic* other : flow.traffic()) {
    if (other == &traffic) break;
    first += other->channel_floats();
  }
  return first;
}

// The body of a function that computes `root`: for `row` if it is per row, and otherwise for
// element i of a slab.
std::string TileText::function_of(const Value* root, const char* row) {
  const auto leaves = [&](const Value* value) -> std::optional<std::string> {
    if (is_factor(value)) return parameter(value);
    if (scalar_of(value) || value == root) return std::nullopt;
    if (is_per_row(value)) return absl::Substitute("$0[$1]", name(value), row);
    return is_tile_arithmetic(value) ? std::nullopt : std::optional(name(value) + "_slab[i]");
  };
  return emit_function(root, leaves, precision_);
}

void TileText::write_per_row(Value* value) {
  if (!is_per_row(value) || scalar_of(value) || !written_.insert(value).second) return;
  const char* type = compute_type_name(value->element());
  if (is_tile_arithmetic(value)) {
    line(0, "const auto $0_of = [&](int row) {\n$1};", name(value), function_of(value, "row"));
    line(0, "const $0 $1[] = {$1_of(0), $1_of(1)};", type, name(value));
  } else if (value->producer() != nullptr && !is_weight(value)) {
    line(0, "const $0 $1[] = {$2, $2};", type, name(value), parameter(value->source()));
  } else {
    line(0,
         "const $0 $1[] = {widen($2[rows.in_tensor<$3>().x]), widen($2[rows.in_tensor<$3>().y])};",
         type, name(value), parameter(value), flow.axes_of(value));
  }
}

void TileText::write_per_row_values(Value* root) {
  for (Value* value : elementwise_cone({root})) {
    if (value->defined_by<Normalize>() != nullptr) write_per_row_values(value->source());
    write_per_row(value);
  }
}

void TileText::write_slabs(int depth, const std::string& function, Value* root) {
  if (!is_tile_arithmetic(root)) {
    line(depth, "const auto $0 = [&](int s) { return $1.slab(s); };", function, name(root));
    return;
  }
  line(depth, "const auto $0 = [&](int s) {", function);
  for (const Value* leaf : elementwise_cone({root})) {
    if (is_tile_arithmetic(leaf) || is_per_row(leaf)) continue;
    line(depth + 1, "const auto $0_slab = $0.slab(s);", name(leaf));
  }
  line(depth + 1, "return make_slab([&](int i) -> float {\n$0});", function_of(root, "row_of(i)"));
  line(depth, "};");
}

std::string TileText::row_major(Value* value, const Traffic& traffic, const std::string& column) {
  return absl::Substitute("RowMajor<$0, $1, $2>($3, rows.in_tensor<$4>(), $5)",
                          storage_type_name(value->element()), traffic.run(), traffic.width,
                          parameter(value), flow.axes_of(value), column);
}

std::string TileText::waiting_rows(const Value* input, const Traffic& traffic,
                                   const std::string& column) const {
  const auto found = std::ranges::find_if(config.waiting, [&](const WaitingInput& waiting) {
    return waiting.input == input && waiting.reader == &traffic;
  });
  if (found == config.waiting.end()) return "";
  return absl::Substitute("consumer.waiting_rows<$0, $1>($2, $3)",
                          storage_type_name(input->element()), traffic.run(), found->first_byte,
                          column);
}

void TileText::write_sources(const Traffic& traffic, const std::string& column, int held_slabs) {
  for (Value* input : traffic.row_major_inputs) {
    std::string source = waiting_rows(input, traffic, column);
    if (source.empty()) source = row_major(input, traffic, column);
    line(1, "const auto $0 = $1;", name(input),
         held_slabs > 0 ? absl::Substitute("hold_if_roomy<$0>($1)", held_slabs, source) : source);
  }
  for (const Value* scaled : traffic.scaled_inputs) {
    line(1, "const auto $0 = unscale<$1, $2>($3, $4, rows.in_tensor());", name(scaled),
         scaled->defined_by<Unscale>()->least, traffic.slabs(), name(scaled->source(0)),
         parameter(scaled->source(1)));
  }
  for (const Value* planes : traffic.plane_inputs) {
    line(1, "const auto $0 = consumer.planes<$1, $2>($3 + $4);", name(planes),
         storage_type_name(planes->element()), traffic.run(), first_line_of(planes), column);
  }
  for (int offset = first_channel_float(traffic); const Value* constant : traffic.channel_weights) {
    line(1, "const auto $0 = consumer.channels($1 + $2);", name(constant), offset, column);
    offset += traffic.width;
  }
}

void TileText::write_copies_ahead(int depth, const Traffic& traffic, const char* tile) {
  if (!config.has_waiting_inputs(traffic)) return;
  line(depth, "{");
  line(depth + 1, "const Rows rows(space, $0);", tile);
  for (Value* input : traffic.row_major_inputs) {
    if (const std::string waiting = waiting_rows(input, traffic, "0"); !waiting.empty()) {
      line(depth + 1, "$0.copy_from($1, rows.exists);", waiting, row_major(input, traffic, "0"));
    }
  }
  line(depth + 1, "ptx::end_copy_group();");
  line(depth, "}");
}

}  // namespace fuseline::cuda
