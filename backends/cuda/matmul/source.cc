#include "backends/cuda/matmul/source.h"

#include <algorithm>

#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/emitter.h"
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

constexpr const char* kMatmulKernelText = R"(#include "backends/cuda/kernels/simple.cuh"

namespace fuseline::cuda::matmul {
$0}

#include "backends/cuda/kernels/matmul/kernel.cuh"

namespace fuseline::cuda::matmul {

$1struct Epilogues {
template <class F>
static FUSELINE_INLINE void visit(int index, F f) {
$2}
};

extern "C" __global__ void __launch_bounds__($3, $4)
    fused_matmul(const __grid_constant__ Maps maps, const __grid_constant__ Tensors tensors,
                 const __grid_constant__ Shape shape) {
  run<Epilogues>({maps, tensors, shape});
}

}
)";

// The members of a struct for kernels/matmul/epilogue.cuh.
constexpr const char* kMatmulEpilogueText = R"(static constexpr int kMatmuls = $0;
static FUSELINE_INLINE void fetch_columns(const Chunk& chunk) {
$1}
static FUSELINE_INLINE void fetch(const Chunk& chunk) {
$2}
static FUSELINE_INLINE void finish(const Chunk& chunk, const float* sums0, const float* sums1) {
$3}
)";

// A Reshape changes no element. Nor need a 16-bit product be rounded, like any other 16-bit
// arithmetic, if it went through float32 only to meet an exact scalar.
bool is_idle_in_epilogue(const Value* value) {
  if (value->defined_by<Reshape>() != nullptr) return true;
  if (!only_rounds(value->producer()) || !is_pointwise(value->source(), PointwiseKind::kMul)) {
    return false;
  }
  const Value* factor = value->source()->source(0);
  return scalar_of(value->source()->source(1)) && factor->defined_by<Cast>() != nullptr &&
         factor->source()->element() == value->element();
}

std::string matmul_stores_text(const Graph& graph, const MatmulBody::Section& section,
                               Precision precision) {
  const auto leaves = [&](const Value* value) -> std::optional<std::string> {
    const auto matmul = std::ranges::find(section.matmuls, value->producer());
    if (matmul != section.matmuls.end()) {
      return absl::Substitute("sums$0[i]", matmul - section.matmuls.begin());
    }
    const auto side = std::ranges::find(section.sides, value, &MatmulSide::value);
    if (side == section.sides.end()) return std::nullopt;
    return absl::Substitute("side$0[i]", side - section.sides.begin());
  };
  std::string text;
  for (std::size_t tensor = section.sides.size(); const int position : section.outputs) {
    const Value* output = graph.outputs()[position];
    const Value* exact = only_rounds(output->producer()) ? output->source() : output;
    absl::SubstituteAndAppend(&text, "chunk.store<$0>($1, [&](int i) {\n$2});\n",
                              storage_type_name(output->element()), tensor++,
                              emit_function(exact, leaves, precision, is_idle_in_epilogue));
  }
  return text;
}

std::string matmul_epilogue_text(const MatmulBody::Section& section, const Dim& rows,
                                 std::span<const int> offsets, const std::string& stores) {
  std::string column_fetches;
  std::string fetches;
  std::string reads;
  for (std::size_t tensor = 0; const MatmulSide& side : section.sides) {
    const char* kind = side.rows == 1 ? "kOne" : side.rows == rows ? "kAll" : "kRepeated";
    const auto append = [&](std::string& text, const char* format) {
      absl::SubstituteAndAppend(&text, absl::string_view(format),
                                storage_type_name(side.value->element()), kind, tensor,
                                offsets[tensor]);
    };
    if (!side.has_columns) {
      append(reads, "const auto side$2 = chunk.rows<$0, Rows::$1>($2);\n");
    } else if (side.rows == 1) {
      append(column_fetches, "chunk.fetch_columns<$0>($2, $3);\n");
      append(reads, "const auto side$2 = chunk.columns<$0>($3);\n");
    } else {
      append(fetches, "chunk.fetch<$0, Rows::$1>($2, $3);\n");
      append(reads, "const auto side$2 = chunk.fetched<$0>($3);\n");
    }
    ++tensor;
  }
  return absl::Substitute(kMatmulEpilogueText, section.matmuls.size(), column_fetches, fetches,
                          reads + stores);
}

std::string matmul_declarations(const MatmulBody& body, const MatmulForm& form,
                                const SideLayout& sides) {
  std::size_t maps = 0;
  std::size_t tensors = 0;
  for (const MatmulBody::Section& section : body.sections) {
    maps += 1 + section.matmuls.size();
    tensors += section.sides.size() + section.outputs.size();
  }
  return absl::StrCat(
      declare_type("Element", body.type), declare_flag("kWeightsByRows", body.weights_by_rows),
      declare_flag("kTakesTurns", form.takes_turns),
      absl::Substitute(
          "constexpr int kConsumers = $0, kBlocks = $1, kLeastWidth = $2, kMostWidth = $3;\n"
          "constexpr int kSections = $4, kMaps = $5, kTensors = $6;\n"
          "constexpr int kColumnBytes = $7, kSideBytes = $8, kSideDepth = $9;\n",
          form.consumers, form.blocks, form.least_width, form.most_width, body.sections.size(),
          maps, tensors, sides.column_bytes, sides.chunk_bytes, sides.depth));
}

}  // namespace

MatmulKernel write_matmul_kernel(const Graph& graph, const MatmulBody& body, const MatmulForm& form,
                                 Precision precision) {
  const SideLayout sides(body, form);
  MatmulKernel written;
  std::vector<std::string> distinct;
  for (std::size_t index = 0; const MatmulBody::Section& section : body.sections) {
    const std::string text = matmul_epilogue_text(section, body.rows, sides.offsets[index++],
                                                  matmul_stores_text(graph, section, precision));
    if (std::ranges::count(distinct, text) == 0) distinct.push_back(text);
    written.epilogues.push_back(
        static_cast<int>(std::ranges::find(distinct, text) - distinct.begin()));
  }
  std::string structs;
  std::string choice;
  for (std::size_t i = 0; i < distinct.size(); ++i) {
    absl::SubstituteAndAppend(&structs, "struct Epilogue$0 {\n$1};\n\n", i, distinct[i]);
    if (i + 1 < distinct.size()) absl::SubstituteAndAppend(&choice, "if (index == $0) ", i);
    absl::SubstituteAndAppend(&choice, "return f(Epilogue$0{});\n", i);
  }
  written.kernel = std::make_shared<const Kernel>(
      Kernel{"fused_matmul",
             absl::Substitute(kMatmulKernelText, matmul_declarations(body, form, sides), structs,
                              choice, form.threads(), form.blocks_per_processor),
             /*reliefs=*/2});
  return written;
}

}  // namespace fuseline::cuda
