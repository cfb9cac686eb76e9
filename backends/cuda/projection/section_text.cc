// Writes a section of a projection kernel: its matmuls and their epilogue, a chunk at a time.
#include <algorithm>
#include <functional>

#include "absl/strings/str_join.h"
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/projection/tile_text.h"
#include "ops/fused/scaled.h"

namespace fuseline::cuda {
namespace {

// Each chunk prefetches its share of the next tile: a whole tile ahead for every consumer of the
// card would crowd L2.
void write_prefetch(TileText& tile, int depth, const std::string& part) {
  for (Value* input : tile.flow.streamed_inputs) {
    if (std::ranges::count(tile.config.waiting, input, &WaitingInput::input) > 0) continue;
    tile.line(depth, "Rows(space, consumer.next_tile()).prefetch<$0>($1, $2, $3);",
              tile.config.prefetch_parts, part, tile.parameter(input),
              width_of(input) * size_of(input->element()));
  }
}

// Writes the function that gives the slabs of `output` as they are stored, and returns its name.
std::string write_output_slabs(TileText& tile, Value* output) {
  const std::string function = tile.name(output) + "_slabs";
  Value* stored = row_major_value(output);
  if (stored->defined_by<ScaleToHalf>() == nullptr) {
    tile.write_slabs(1, function, before_rounding(stored));
    return function;
  }
  tile.write_slabs(1, function + "_wide", stored->source(0));
  tile.line(1, "const auto $0 = $1_scaler.scale($0_wide);", function, tile.name(output));
  return function;
}

void write_accumulators(TileText& tile, int depth, std::size_t section) {
  const auto& matmuls = tile.flow.parts.sections[section].matmuls;
  if (tile.config.is_paired && section == 0) {
    tile.line(depth, "Accumulator<2> pair;");
    for (const int s : {0, 1}) {
      tile.line(depth, "const Computed $0{[&](int) { return pair.slab($1); }};",
                tile.name(matmuls[s].result), s);
    }
    return;
  }
  for (const ProjectionBody::Matmul& matmul : matmuls) {
    tile.line(depth, "Accumulator<$0> $1;", tile.config.chunk[section] / kSlabChannels,
              tile.name(matmul.result));
  }
}

// An accumulator: of one matmul, or of two that are paired.
struct ChunkSums {
  std::string name;
  int branch;
  bool is_started;  // By a bias.
};

std::vector<ChunkSums> chunk_sums(const TileText& tile, std::size_t section) {
  const auto& matmuls = tile.flow.parts.sections[section].matmuls;
  const Values& biases = tile.flow.sections[section].biases;
  if (tile.config.is_paired && section == 0) {
    return {{"pair", 0, std::ranges::any_of(biases, std::identity())}};
  }
  std::vector<ChunkSums> sums;
  for (std::size_t m = 0; m < matmuls.size(); ++m) {
    sums.push_back({tile.name(matmuls[m].result), matmuls[m].branch, biases[m] != nullptr});
  }
  return sums;
}

// Starts the sums that have a bias, and then waits for the turn.
void write_turn(TileText& tile, int depth, std::size_t section, const std::string& column) {
  const Traffic& traffic = tile.flow.sections[section];
  const std::vector<ChunkSums> sums = chunk_sums(tile, section);
  int first = 0;
  for (std::size_t m = 0; m < traffic.biases.size(); ++m) {
    std::string start = "Zeros()";
    if (traffic.biases[m] != nullptr) {
      start = absl::Substitute("biases.from($0 + $1)", first, column);
      first += traffic.width;
    }
    if (!tile.config.is_paired && sums[m].is_started) {
      tile.line(depth, "$0.start($1);", sums[m].name, start);
    } else if (tile.config.is_paired && sums[0].is_started) {
      tile.line(depth, "pair.start<1>($0, $1);", start, m);
    }
  }
  std::vector<std::string> started;
  for (const ChunkSums& each : sums) {
    if (each.is_started) started.push_back(each.name);
  }
  tile.line(depth, "consumer.weights.take_turn($0);", absl::StrJoin(started, ", "));
}

// One turn at the tensor cores, for the chunk at `column`. `adds_hidden` is the condition under
// which a chain's sums take in the hidden values first, and `part` is the turn's number in the
// tile.
void write_matmuls(TileText& tile, int depth, std::size_t section, const std::string& column,
                   const char* adds_hidden, const std::string& part) {
  const bool is_chain = tile.flow.parts.chain.has_value();
  write_turn(tile, depth, section, column);
  std::vector<std::string> results;
  if (is_chain) {
    tile.line(depth, "if ($0) consumer.weights.accumulate(sums, hidden);", adds_hidden);
    results.emplace_back("sums");
  }
  for (const ChunkSums& sums : chunk_sums(tile, section)) {
    tile.line(depth, "consumer.weights.multiply($0, operand$1, $2);",
              results.emplace_back(sums.name), sums.branch, sums.is_started);
  }
  tile.line(depth, "consumer.weights.pass_turn();");
  if (tile.config.prefetch_parts > (is_chain && depth > 0 ? 1 : 0))
    write_prefetch(tile, depth, part);
  tile.line(depth, "consumer.weights.finish($0);", absl::StrJoin(results, ", "));
}

void write_unscaling(TileText& tile, std::size_t section) {
  for (const ProjectionBody::Matmul& matmul : tile.flow.parts.sections[section].matmuls) {
    if (matmul.result->defined_by<Unscale>() == nullptr) continue;
    tile.line(1, "unscale$0.apply_to($1.sums);", matmul.branch, tile.name(matmul.result));
  }
}

// A chunk of hidden values is added to the sums in the turn that starts the next chunk, and the
// last in the first turn of the next section.
void write_hidden_section(TileText& tile, const ProjectionBody::Chain& chain) {
  const Traffic& traffic = tile.flow.sections.front();
  const int chunk = tile.config.chunk.front();
  const int slabs = chunk / kSlabChannels;
  const auto* scaling = chain.hidden->defined_by<ScaleToHalf>();
  tile.write_per_row_values(computed_value(chain.hidden));
  if (tile.flow.residual == nullptr)
    tile.line(0, "Accumulator<$0> sums = {};", tile.flow.sections.back().slabs());
  tile.line(0, "Operand<$0, $1, $1> hidden;", storage_type_name(chain.hidden->element()), slabs);
  if (scaling != nullptr) tile.line(0, "RunningScale<$0> hidden_scale;", scaling->least);
  if (std::ranges::any_of(traffic.biases, std::identity())) {
    tile.line(
        0, "const Biases biases = consumer.biases($0);",
        tile.first_channel_float(traffic) + traffic.width * std::ssize(traffic.channel_weights));
  }
  write_accumulators(tile, 0, 0);
  write_matmuls(tile, 0, 0, "0", "false", "0");
  tile.line(0, "#pragma unroll 1");
  tile.line(0, "for (int column = 0;; column += $0) {", chunk);
  tile.write_sources(traffic, "column", slabs);
  write_unscaling(tile, 0);
  tile.write_slabs(1, "slabs", before_rounding(computed_value(chain.hidden)));
  if (scaling != nullptr) {
    tile.line(1, "hidden_scale.fill(hidden, slabs, sums.sums);");
  } else {
    tile.line(1, "hidden.fill(slabs);");
  }
  tile.line(1, "if (column == $0) break;", traffic.width - chunk);
  write_matmuls(tile, 1, 0, absl::StrCat("column + ", chunk), "true",
                absl::Substitute("1 + column / $0", chunk));
  tile.line(0, "}");
}

void write_stored_section(TileText& tile, std::size_t index) {
  int first_column = 0;
  int first_chunk = 0;
  for (std::size_t s = 0; s < index; ++s) {
    first_column += tile.flow.sections[s].width;
    first_chunk += tile.flow.sections[s].width / tile.config.chunk[s];
  }
  const Traffic& traffic = tile.flow.sections[index];
  const int chunk = tile.config.chunk[index];
  const int slabs = chunk / kSlabChannels;
  Values scaled_outputs;
  for (const Values* outputs : {&traffic.row_major_outputs, &traffic.plane_outputs}) {
    for (Value* output : *outputs) {
      tile.write_per_row_values(computed_value(output));
      if (row_major_value(output)->defined_by<ScaleToHalf>() != nullptr)
        scaled_outputs.push_back(output);
    }
  }
  for (Value* output : scaled_outputs) {
    tile.line(0, "BlockScaler<$0, $1, $2> $3_scaler;",
              row_major_value(output)->defined_by<ScaleToHalf>()->least, traffic.slabs(), slabs,
              tile.name(output));
  }
  if (tile.flow.parts.chain) {
    tile.line(0, "#pragma unroll");  // Its sums are in registers, which only constants can index.
    tile.line(0, "for (int column = 0; column < $0; column += $1) {", traffic.width, chunk);
  } else {
    tile.line(0, "#pragma unroll 1");
    tile.line(0,
              "for (int column = consumer.first_column($0); column < consumer.end_column($0, $1);",
              first_column, traffic.width);
    tile.line(0, "     column += $0) {", chunk);
  }
  tile.write_sources(traffic, "column", slabs);
  write_accumulators(tile, 1, index);
  write_matmuls(tile, 1, index, "column", "column == 0",
                absl::Substitute("$0 + column / $1", first_chunk, chunk));
  write_unscaling(tile, index);
  if (const auto& chain = tile.flow.parts.chain) {
    tile.line(
        1, "const Computed $0{[&](int s) { return $1(sums.slab(column / kSlabChannels + s)); }};",
        tile.name(chain->result),
        chain->result->defined_by<Unscale>() != nullptr ? "hidden_scale.down().times" : "");
  }
  for (Value* output : traffic.row_major_outputs) {
    const std::string function = write_output_slabs(tile, output);
    tile.line(1, "$0.store<$1>(rows.exists, $2);", tile.row_major(output, traffic, "column"), slabs,
              function);
  }
  for (Value* output : traffic.plane_outputs) {
    const std::string function = write_output_slabs(tile, output);
    tile.line(1, "consumer.store_planes<$0, $1, $2>($3, column, rows.exists, $4);",
              storage_type_name(output->element()), traffic.run(), slabs, tile.parameter(output),
              function);
  }
  for (Value* output : scaled_outputs) {
    tile.line(1, "$0_scaler.store($1, rows.in_tensor(), rows.exists, column / kSlabChannels);",
              tile.name(output), tile.parameter(row_major_value(output)->source(1)));
  }
  tile.line(0, "}");
}

}  // namespace

void write_section(TileText& tile, std::size_t index) {
  if (tile.flow.parts.chain && index == 0) {
    write_hidden_section(tile, *tile.flow.parts.chain);
  } else {
    write_stored_section(tile, index);
  }
}

}  // namespace fuseline::cuda
