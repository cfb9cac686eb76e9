#include "backends/cuda/attention/streaming_source.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/emitter.h"
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {
namespace {

std::string declare_count(const char* name, std::int64_t value) {
  return absl::StrCat("constexpr int ", name, " = ", value, ";\n");
}

// `declarations`, and then the header that leaves them open.
std::string before_attention_header(const std::string& declarations, const char* header) {
  return absl::StrCat("namespace fuseline::cuda {\n", declarations, "}\n",
                      "#include \"backends/cuda/kernels/attention/", header, "\"\n");
}

std::string declare_problem(const AttentionBody& body, const AttentionOperands& operands) {
  return absl::StrCat(declare_type("Element", body.value->element()),
                      declare_count("kValueWidth", body.value_width),
                      declare_count("kBatchAxes", std::max<int>(std::ssize(body.batch), 1)),
                      declare_count("kSideCount", std::ssize(operands.sides)),
                      declare_flag("kHasGate", body.gate != nullptr),
                      declare_flag("kZeroIfAllHidden", body.blind != BlindQueries::kNone),
                      declare_flag("kZeroIfNan", body.blind == BlindQueries::kAnyNan));
}

std::string declare_tiles(const StreamingConfig& config) {
  return absl::StrCat(declare_count("kWarps", StreamingConfig::kWarps),
                      declare_count("kQueryFragments", config.query_fragments),
                      declare_count("kTileKeys", config.tile_keys),
                      declare_count("kStepKeys", config.step_keys),
                      declare_count("kSliceWidth", config.slice_width),
                      declare_count("kKeyPitch", config.key_pitch),
                      declare_count("kValuePitch", config.value_pitch),
                      declare_count("kStageBytes", config.stage_bytes),
                      declare_count("kResidentBlocks", config.resident_blocks));
}

std::string side_reader(int number, const AttentionOperand& side, const SideReading& reading) {
  constexpr std::array kReaders = {"PositionSide<$0, $2, $3>", "DirectSide<$0, $1, $2, $3>",
                                   "SidePerKey<$0, $1, Derived<$0>, $4>",
                                   "SideAlongKeys<$0, $1, $4, $5>",
                                   "SideAlongQueries<$0, $1, $4, $5>"};
  return absl::Substitute(kReaders.at(static_cast<std::size_t>(reading.kind)),
                          absl::StrCat("kFirstSide + ", number),
                          storage_type_name(side.value->element()), side.query_stride != 0,
                          side.key_stride != 0, reading.offset, reading.pitch);
}

// Specializes Derived for a side value that is read as kPerKey.
std::string declare_derived(int number, const AttentionOperand& side, Precision precision) {
  const Leaves leaves = [&](const Value* value) {
    return value == side.value ? std::optional<std::string>("side") : std::nullopt;
  };
  return absl::Substitute(
      "template <> struct Derived<kFirstSide + $0> {\n"
      "static FUSELINE_INLINE $1 of($2 side) {\n$3}\n"
      "};\n",
      number, compute_type_name(side.derived->element()), compute_type_name(side.value->element()),
      emit_function(side.derived, leaves, precision));
}

std::string declare_score(const AttentionBody& body, const AttentionOperands& operands,
                          const StreamingConfig& config, Precision precision) {
  std::string derivations;
  std::string parameters;
  std::string readers;
  absl::flat_hash_map<const Value*, std::string> names = {{body.products, "product"}};
  for (int i = 0; i < std::ssize(operands.sides); ++i) {
    const AttentionOperand& side = operands.sides[i];
    const bool is_derived = config.sides[i].kind == SideReading::Kind::kPerKey;
    if (is_derived) derivations += declare_derived(i, side, precision);
    const Value* read = is_derived ? side.derived : side.value;
    names[read] = absl::StrCat("side", i);
    absl::StrAppend(&parameters, ", ", compute_type_name(read->element()), " side", i);
    absl::StrAppend(&readers, ", ", side_reader(i, side, config.sides[i]));
  }
  const Leaves leaves = [&](const Value* value) {
    const auto found = names.find(value);
    return found != names.end() ? std::optional(found->second) : std::nullopt;
  };
  return absl::Substitute(
      "template <int kOperand> struct Derived;\n$0"
      "struct Formula {\n"
      "static FUSELINE_INLINE float score(float product$1) {\n$2}\n"
      "};\n"
      "using Score = ScoreFunction<Formula$3>;\n",
      derivations, parameters, emit_function(body.scores, leaves, precision), readers);
}

}  // namespace

StreamingKernels write_streaming_kernels(const AttentionBody& body,
                                         const AttentionOperands& operands,
                                         const StreamingConfig& config, Precision precision) {
  constexpr const char* kPrelude = "#include \"backends/cuda/kernels/simple.cuh\"\n";
  const std::string problem = declare_problem(body, operands);
  const std::string tiles =
      absl::StrCat(problem, declare_tiles(config), declare_count("kKeyWidth", body.key_width),
                   declare_flag("kRowsAreAligned", operands.rows_are_aligned),
                   declare_flag("kIsCausal", body.causal_offset.has_value()),
                   declare_flag("kIsStrict", precision == Precision::kStrict &&
                                                 !is_half(body.value->element())));
  const std::string score = declare_score(body, operands, config, precision);
  return {std::make_shared<const Kernel>(Kernel{
              "streaming_attention", kPrelude + before_attention_header(tiles, "dense_sides.cuh") +
                                         before_attention_header(score, "streaming.cuh")}),
          std::make_shared<const Kernel>(
              Kernel{"merge_attention", kPrelude + before_attention_header(problem, "merge.cuh")})};
}

}  // namespace fuseline::cuda
