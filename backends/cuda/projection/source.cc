#include "backends/cuda/projection/source.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/emitter.h"
#include "backends/cuda/codegen/expression.h"
#include "graph/host_tensor.h"
#include "ops/fused/planes.h"
#include "ops/fused/scaled.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/source.h"
#include "ops/weights.h"

namespace fuseline::cuda {
namespace {

using absl::Substitute;

std::string config_source(const ProjectionConfig& config) {
  const std::vector<std::pair<const char*, int>> constants = {
      {"kConsumers", config.consumers},
      {"kStreams", config.streams},
      {"kTakesTickets", config.takes_tickets()},
      {"kHasLiveWeights", config.has_live_weights},
      {"kSlots", config.slots},
      {"kSlotBytes", config.slot_bytes},
      {"kTakesTurns", config.takes_turns},
      {"kIsPaired", config.is_paired},
      {"kPlaneChannels", config.plane_channels},
      {"kParkedChannels", config.parked_channels},
      {"kStagingBuffers", config.staging_buffers},
      {"kStagingBytes", config.staging_bytes},
      {"kSharedChannels", config.shared_channels},
      {"kPlanesOffset", config.planes_offset},
      {"kParkingOffset", config.parking_offset},
      {"kStagingOffset", config.staging_offset},
      {"kChannelsOffset", config.channels_offset},
      {"kBarriersOffset", config.barriers_offset}};
  std::string text = "struct Config {\n";
  for (const auto& [name, value] : constants) {
    absl::StrAppend(&text, "  static constexpr int ", name, " = ", value, ";\n");
  }
  return text + "};\n";
}

// Storing or packing `value` rounds it, so a Cast that only does that is left out.
Value* before_rounding(Value* value) {
  return is_tile_arithmetic(value) && only_rounds(value->producer()) ? value->source() : value;
}

// Whether `value` is a float32 constant that only multiplies.
bool is_factor(const Value* value) {
  return scalar_of(value) && value->element() == ElementType::kFloat32 &&
         std::ranges::all_of(value->users(), [](const Node* user) {
           return is_pointwise(user->result(), PointwiseKind::kMul);
         });
}

// Whether `value` is `base` times a constant.
bool is_scaled(const Value* value, const Value* base) {
  return is_pointwise(value, PointwiseKind::kMul) && value->source(0) == base &&
         scalar_of(value->source(1)).has_value();
}

std::string parameter_type(const Value* value) {
  if (scalar_of(value)) return "float";
  if (value->defined_by<SizeValue>() != nullptr) return "int64_t";
  if (value->defined_by<ToPlanes>() != nullptr || value->defined_by<FromPlanes>() != nullptr) {
    const Value* planes = value->defined_by<ToPlanes>() != nullptr ? value : value->source();
    return absl::StrCat("const __grid_constant__ Planes<", planes->shape()[0].constant(), ">");
  }
  return absl::StrCat(storage_type_name(value->element()), "*");
}

// In the generated text, value N is vN: a pair for a lane's two rows if it is per row, and
// otherwise a source of slabs or, within a slab, one element. Parameter N is pN.
class ProjectionWriter {
 public:
  ProjectionWriter(const Graph& body, const ProjectionDataflow& flow,
                   const ProjectionConfig& config, Precision precision)
      : flow_(flow), config_(config), precision_(precision) {
    for (const Value* input : body.inputs()) numbers_.emplace(input, numbers_.size());
    for (const Node* node : body.nodes()) {
      if (!scalar_of(node->result())) numbers_.emplace(node->result(), numbers_.size());
    }
    for (const Traffic& branch : flow.branches) place_channel_weights(branch);
    for (const Traffic& section : flow.sections) place_channel_weights(section);
    write_tile(body);
  }

  ProjectionSource finish() && {
    const std::string fetch = fetch_source();
    std::string signature = Substitute(
        "const char* weights, const float* channels, unsigned* tickets, int tiles,\n"
        "    const __grid_constant__ Cuts<$2> cuts, const __grid_constant__ RowSpace<$0, $1> space",
        flow_.parts.rows.size(), flow_.parts.has_planes, config_.cuts.size());
    for (int index = 0; const Value* value : parameters_) {
      absl::StrAppend(&signature, ",\n    ", parameter_type(value), " p", index++);
    }
    std::string source = Substitute(R"(#include "backends/cuda/kernels/projection/$5/kernel.cuh"
#include "ops/scalar_functions.h"

namespace fuseline::cuda::projection {

$0
extern "C" __global__ __launch_bounds__($1, 1) void fused_projection(
    $2) {
  const auto fetch = [&](const Consumer<Config>& consumer, int tile) {
$3  };
  const Work work = {weights, channels, tickets, tiles, cuts.cuts[blockIdx.y],
                     cuts.cuts[blockIdx.y + 1]};
  run<Config>(work, fetch, [&](Consumer<Config>& consumer) {
$4  });
}

}
)",
                                    config_source(config_), config_.threads(), signature, fetch,
                                    tile_, config_.is_hopper ? "hopper" : "ampere");
    return {{"fused_projection", std::move(source)}, std::move(parameters_)};
  }

 private:
  template <class... Arguments>
  void line(int depth, const char* format, const Arguments&... arguments) {
    absl::StrAppend(&tile_, std::string(4 + 2 * depth, ' '), Substitute(format, arguments...),
                    "\n");
  }

  [[nodiscard]] std::string name(const Value* value) const {
    return absl::StrCat("v", numbers_.at(value));
  }

  std::string parameter(const Value* value) {
    const auto found = scalar_of(value) ? parameters_.end() : std::ranges::find(parameters_, value);
    const auto index = found - parameters_.begin();
    if (found == parameters_.end()) parameters_.push_back(value);
    return absl::StrCat("p", index);
  }

  void place_channel_weights(const Traffic& traffic) {
    channel_offsets_[&traffic] = channel_count_;
    channel_count_ += traffic.width * static_cast<int>(traffic.channel_weights.size());
  }

  [[nodiscard]] int first_line_of(const Value* planes) const {
    int first = 0;
    for (const Value* other : flow_.plane_inputs) {
      if (other == planes) break;
      first += width_of(other);
    }
    return first;
  }

  std::string fetch_source() {
    std::string text;
    for (Value* planes : flow_.plane_inputs) {
      text += Substitute("    consumer.fetch_planes($0, tile, $1, $2);\n", parameter(planes),
                         first_line_of(planes), width_of(planes));
    }
    return text;
  }

  // The body of a function that computes `root`: for `row` if it is per row, and otherwise for
  // element i of a slab.
  std::string function_of(const Value* root, const char* row) {
    const auto leaves = [&](const Value* value) -> std::optional<std::string> {
      if (is_factor(value)) return parameter(value);
      if (scalar_of(value) || value == root) return std::nullopt;
      if (is_per_row(value)) return Substitute("$0[$1]", name(value), row);
      return is_tile_arithmetic(value) ? std::nullopt : std::optional(name(value) + "_slab[i]");
    };
    return emit_function(root, leaves, precision_);
  }

  void write_per_row(Value* value) {
    if (!is_per_row(value) || scalar_of(value) || !written_.insert(value).second) return;
    const char* type = compute_type_name(value->element());
    if (is_tile_arithmetic(value)) {
      line(0, "const auto $0_of = [&](int row) {\n$1};", name(value), function_of(value, "row"));
      line(0, "const $0 $1[] = {$1_of(0), $1_of(1)};", type, name(value));
    } else if (value->producer() != nullptr && !is_weight(value)) {
      line(0, "const $0 $1[] = {$2, $2};", type, name(value), parameter(value->source()));
    } else {
      line(
          0,
          "const $0 $1[] = {widen($2[rows.in_tensor<$3>().x]), widen($2[rows.in_tensor<$3>().y])};",
          type, name(value), parameter(value), flow_.axes_of(value));
    }
  }

  void write_per_row_values(Value* root) {
    for (Value* value : elementwise_cone({root})) {
      if (value->defined_by<Normalize>() != nullptr) write_per_row_values(value->source());
      write_per_row(value);
    }
  }

  // Writes a function called `function` from the number of a slab to that slab of `root`.
  void write_slabs(int depth, const std::string& function, Value* root) {
    if (!is_tile_arithmetic(root)) {
      line(depth, "const auto $0 = [&](int s) { return $1.slab(s); };", function, name(root));
      return;
    }
    line(depth, "const auto $0 = [&](int s) {", function);
    for (const Value* leaf : elementwise_cone({root})) {
      if (is_tile_arithmetic(leaf) || is_per_row(leaf)) continue;
      line(depth + 1, "const auto $0_slab = $0.slab(s);", name(leaf));
    }
    line(depth + 1, "return make_slab([&](int i) -> float {\n$0});",
         function_of(root, "row_of(i)"));
    line(depth, "};");
  }

  std::string row_major(Value* value, const Traffic& traffic, const std::string& column) {
    return Substitute("RowMajor<$0, $1, $2>($3, rows.in_tensor<$4>(), $5)",
                      storage_type_name(value->element()), traffic.run(), traffic.width,
                      parameter(value), flow_.axes_of(value), column);
  }

  // With `held_slabs`, loads start here; without, each slab is read when it is used.
  void write_sources(const Traffic& traffic, const std::string& column, int held_slabs) {
    for (Value* input : traffic.row_major_inputs) {
      const std::string source = row_major(input, traffic, column);
      line(1, "const auto $0 = $1;", name(input),
           held_slabs > 0 ? Substitute("hold<$0>($1)", held_slabs, source) : source);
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
    for (int offset = channel_offsets_.at(&traffic);
         const Value* constant : traffic.channel_weights) {
      line(1, "const auto $0 = consumer.channels($1 + $2);", name(constant), offset, column);
      offset += traffic.width;
    }
  }

  // Each chunk prefetches its share of the next tile: a whole tile ahead for every consumer of the
  // card would crowd L2.
  void write_prefetch(int depth, const std::string& part) {
    for (Value* input : flow_.streamed_inputs) {
      line(depth, "Rows(space, consumer.next_tile()).prefetch<$0>($1, $2, $3);",
           config_.prefetch_parts, part, parameter(input),
           width_of(input) * size_of(input->element()));
    }
  }

  // Writes `slabs` for a branch's operand, and sets the factors that undo its scales.
  void write_scaled_rows(std::size_t index, Value* root, int least) {
    const int slabs = flow_.branches[index].slabs();
    if (root->defined_by<Normalize>() != nullptr && least < kTopExponent) {
      line(1, "unscale$0 = scale_normalized<$1>($2);", index, least, name(root));
      write_slabs(1, "slabs", root);
      return;
    }
    std::string wide = name(root);
    if (is_tile_arithmetic(root)) {
      write_slabs(1, "computed", root);
      wide = "wide";
      line(1,
           config_.holds_row[index] ? "const auto wide = hold<$0>(Computed{computed});"
                                    : "const auto wide = Computed{computed};",
           slabs);
    }
    line(1, "const int2 exponents = row_exponents<$0>($1);", slabs, wide);
    line(1, "unscale$0 = RowFactors::of<$1>(exponents, -1);", index, least);
    line(1, "const RowFactors up = RowFactors::of<$0>(exponents, 1);", least);
    line(1, "const auto slabs = [&](int s) { return scale_slab($0, s, up); };", wide);
  }

  // Writes the function that gives the slabs of `output` as they are stored, and returns its name.
  std::string write_output_slabs(Value* output) {
    const std::string function = name(output) + "_slabs";
    Value* stored = row_major_value(output);
    if (stored->defined_by<ScaleToHalf>() == nullptr) {
      write_slabs(1, function, before_rounding(stored));
      return function;
    }
    write_slabs(1, function + "_wide", stored->source(0));
    line(1, "const auto $0 = $1_scaler.scale($0_wide);", function, name(output));
    return function;
  }

  void write_branch(std::size_t index) {
    const auto& [operand, normalize] = flow_.parts.branches[index];
    const Traffic& traffic = flow_.branches[index];
    const bool holds = config_.holds_row[index];
    const auto* scaling = operand->defined_by<ScaleToHalf>();
    write_per_row_values(computed_value(operand));
    if (scaling != nullptr) line(0, "HeldFactors unscale$0;", index);
    line(0, "const auto operand$0 = [&] {", index);
    write_sources(traffic, "0", holds ? traffic.slabs() : 0);
    Value* root = before_rounding(computed_value(operand));
    if (normalize != nullptr) {
      const Normalize& op = *normalize->as<Normalize>();
      const double epsilon = op.epsilon;
      // A last factor joins each row's scale, which saves an instruction for every element.
      std::string factor = "1";
      if (is_scaled(root, normalize->result())) {
        factor = parameter(root->source(1));
        root = normalize->result();
      }
      write_slabs(1, "raw", normalize->operand(0));
      line(1,
           holds ? "const auto row = hold<$0>(Computed{raw});" : "const auto row = Computed{raw};",
           traffic.slabs());
      line(1, "auto $0 = normalize<$1, $2>(row, $3, $4);", name(normalize->result()),
           traffic.slabs(), op.centered,
           literal(tensor_of_reals(ElementType::kFloat32, {}, {&epsilon, 1})), factor);
    }
    if (scaling != nullptr) {
      write_scaled_rows(index, root, scaling->least);
    } else {
      write_slabs(1, "slabs", root);
    }
    line(1, "return consumer.operand<$0, $1, $2>($3, slabs);",
         storage_type_name(operand->element()), traffic.slabs(),
         config_.kept[index] / kSlabChannels, parked_lines_);
    parked_lines_ += round_up(traffic.width - config_.kept[index], kLineElements);
    line(0, "}();");
  }

  void write_accumulators(int depth, std::size_t section) {
    const auto& matmuls = flow_.parts.sections[section].matmuls;
    if (config_.is_paired && section == 0) {
      line(depth, "Accumulator<2> pair;");
      for (const int s : {0, 1}) {
        line(depth, "const Computed $0{[&](int) { return pair.slab($1); }};",
             name(matmuls[s].result), s);
      }
      return;
    }
    for (const ProjectionBody::Matmul& matmul : matmuls) {
      line(depth, "Accumulator<$0> $1;", config_.chunk[section] / kSlabChannels,
           name(matmul.result));
    }
  }

  // One turn at the tensor cores. `adds_hidden` is the condition under which a chain's sums take in
  // the hidden values first, and `part` is the turn's number within the tile.
  void write_matmuls(int depth, std::size_t section, const char* adds_hidden,
                     const std::string& part) {
    line(depth, "consumer.weights.take_turn();");
    std::vector<std::string> results;
    if (flow_.parts.chain) {
      line(depth, "if ($0) consumer.weights.accumulate(sums, hidden);", adds_hidden);
      results.emplace_back("sums");
    }
    for (const ProjectionBody::Matmul& matmul : flow_.parts.sections[section].matmuls) {
      line(depth, "consumer.weights.multiply($0, operand$1);",
           results.emplace_back(config_.is_paired ? "pair" : name(matmul.result)), matmul.branch);
      if (config_.is_paired) break;
    }
    line(depth, "consumer.weights.pass_turn();");
    if (config_.prefetch_parts > (flow_.parts.chain && depth > 0 ? 1 : 0))
      write_prefetch(depth, part);
    line(depth, "consumer.weights.finish($0);", absl::StrJoin(results, ", "));
  }

  void write_unscaling(std::size_t section) {
    for (const ProjectionBody::Matmul& matmul : flow_.parts.sections[section].matmuls) {
      if (matmul.result->defined_by<Unscale>() == nullptr) continue;
      line(1, "unscale$0.apply_to($1.sums);", matmul.branch, name(matmul.result));
    }
  }

  // A chunk of hidden values is added to the sums in the turn that starts the next chunk, and the
  // last in the first turn of the next section.
  void write_hidden_section(const ProjectionBody::Chain& chain) {
    const Traffic& traffic = flow_.sections.front();
    const int chunk = config_.chunk.front();
    const int slabs = chunk / kSlabChannels;
    const auto* scaling = chain.hidden->defined_by<ScaleToHalf>();
    write_per_row_values(computed_value(chain.hidden));
    line(0, "Accumulator<$0> sums = {};", flow_.sections.back().slabs());
    line(0, "Operand<$0, $1, $1> hidden;", storage_type_name(chain.hidden->element()), slabs);
    if (scaling != nullptr) line(0, "RunningScale<$0> hidden_scale;", scaling->least);
    write_accumulators(0, 0);
    write_matmuls(0, 0, "false", "0");
    line(0, "#pragma unroll 1");
    line(0, "for (int column = 0;; column += $0) {", chunk);
    write_sources(traffic, "column", slabs);
    write_unscaling(0);
    write_slabs(1, "slabs", before_rounding(computed_value(chain.hidden)));
    if (scaling != nullptr) {
      line(1, "hidden_scale.fill(hidden, slabs, sums.sums);");
    } else {
      line(1, "hidden.fill(slabs);");
    }
    line(1, "if (column == $0) break;", traffic.width - chunk);
    write_matmuls(1, 0, "true", Substitute("1 + column / $0", chunk));
    line(0, "}");
  }

  void write_section(std::size_t index, int first_column, int first_chunk) {
    const Traffic& traffic = flow_.sections[index];
    const int chunk = config_.chunk[index];
    const int slabs = chunk / kSlabChannels;
    Values scaled_outputs;
    for (const Values* outputs : {&traffic.row_major_outputs, &traffic.plane_outputs}) {
      for (Value* output : *outputs) {
        write_per_row_values(computed_value(output));
        if (row_major_value(output)->defined_by<ScaleToHalf>() != nullptr)
          scaled_outputs.push_back(output);
      }
    }
    for (Value* output : scaled_outputs) {
      line(0, "BlockScaler<$0, $1, $2> $3_scaler;",
           row_major_value(output)->defined_by<ScaleToHalf>()->least, traffic.slabs(), slabs,
           name(output));
    }
    if (flow_.parts.chain) {
      line(0, "#pragma unroll");  // Its sums are in registers, which only constants can index.
      line(0, "for (int column = 0; column < $0; column += $1) {", traffic.width, chunk);
    } else {
      line(0, "#pragma unroll 1");
      line(0, "for (int column = consumer.first_column($0); column < consumer.end_column($0, $1);",
           first_column, traffic.width);
      line(0, "     column += $0) {", chunk);
    }
    write_sources(traffic, "column", slabs);
    write_accumulators(1, index);
    write_matmuls(1, index, "column == 0", Substitute("$0 + column / $1", first_chunk, chunk));
    write_unscaling(index);
    if (const auto& chain = flow_.parts.chain) {
      line(1,
           "const Computed $0{[&](int s) { return $1(sums.slab(column / kSlabChannels + s)); }};",
           name(chain->result),
           chain->result->defined_by<Unscale>() != nullptr ? "hidden_scale.down().times" : "");
    }
    for (Value* output : traffic.row_major_outputs) {
      const std::string function = write_output_slabs(output);
      line(1, "$0.store<$1>(rows.exists, $2);", row_major(output, traffic, "column"), slabs,
           function);
    }
    for (Value* output : traffic.plane_outputs) {
      const std::string function = write_output_slabs(output);
      line(1, "consumer.store_planes<$0, $1, $2>($3, column, rows.exists, $4);",
           storage_type_name(output->element()), traffic.run(), slabs, parameter(output), function);
    }
    for (Value* output : scaled_outputs) {
      line(1, "$0_scaler.store($1, rows.in_tensor(), rows.exists, column / kSlabChannels);",
           name(output), parameter(row_major_value(output)->source(1)));
    }
    line(0, "}");
  }

  void write_tile(const Graph& body) {
    line(0, "const Rows rows(space, consumer.tile);");

    // Per-row inputs are asked for first, so that they arrive during the prologues.
    Values inputs = body.inputs();
    const auto is_read_elsewhere = [](const Value* input) {
      return input->is_weight_input() || std::ranges::any_of(input->users(), &Node::as<Unscale>);
    };
    inputs.erase(std::ranges::remove_if(inputs, is_read_elsewhere).begin(), inputs.end());
    for (Value* input : inputs) write_per_row(input);
    line(0, "consumer.take_ticket();");
    std::optional<std::size_t> last_on_planes;  // Among the sections.
    for (std::size_t index = 0; index < flow_.sections.size(); ++index) {
      if (!flow_.sections[index].plane_inputs.empty()) last_on_planes = index;
    }
    const bool refills_early = !flow_.plane_inputs.empty() && !last_on_planes;
    // Branches on planes go first, so that the next tile's planes have the longest time to arrive.
    for (const bool on_planes : {true, false}) {
      for (std::size_t index = 0; index < flow_.branches.size(); ++index) {
        if (flow_.branches[index].plane_inputs.empty() != on_planes) write_branch(index);
      }
      if (on_planes && refills_early) line(0, "consumer.refill_planes(fetch);");
    }
    line(0, "consumer.end_prologues<$0>();", refills_early);
    int columns = 0;
    int chunks = 0;
    for (std::size_t index = 0; index < flow_.sections.size(); ++index) {
      if (flow_.parts.chain && index == 0) {
        write_hidden_section(*flow_.parts.chain);
      } else {
        write_section(index, columns, chunks);
      }
      if (index == last_on_planes) line(0, "consumer.refill_planes(fetch);");
      columns += flow_.sections[index].width;
      chunks += flow_.sections[index].width / config_.chunk[index];
    }
    for (Value* input : inputs) {
      if (config_.prefetch_parts == 0 || !is_per_row(input)) continue;
      line(0, "Rows(space, consumer.next_tile()).prefetch_values<$0>($1);", flow_.axes_of(input),
           parameter(input));
    }
  }

  const ProjectionDataflow& flow_;
  const ProjectionConfig& config_;
  Precision precision_;
  std::unordered_map<const Value*, std::size_t> numbers_;
  std::unordered_map<const Traffic*, int> channel_offsets_;
  int channel_count_ = 0;
  std::int64_t parked_lines_ = 0;
  std::unordered_set<const Value*> written_;  // Per-row values.
  std::vector<const Value*> parameters_;
  std::string tile_;
};

}  // namespace

ProjectionSource write_projection(const Graph& body, const ProjectionDataflow& flow,
                                  const ProjectionConfig& config, Precision precision) {
  return ProjectionWriter(body, flow, config, precision).finish();
}

}  // namespace fuseline::cuda
