// Binds an attention fusion to its sizes.
#include <algorithm>

#include "backends/cpu/attention/side_values.h"
#include "backends/cpu/attention/streamed_attention.h"
#include "backends/cpu/kernels/online_softmax.h"

namespace fuseline::cpu {
namespace {

// Heads that share keys and values read them once, as if they were the queries of one head.
void take_shared_heads_as_queries(AttentionProblem& problem) {
  if (problem.queries != 1) return;
  if (problem.causal_offset) {
    problem.keys = std::clamp<std::int64_t>(*problem.causal_offset + 1, 0, problem.keys);
    problem.causal_offset.reset();
  }
  const std::size_t rank = problem.batch.size();
  for (std::size_t axis = rank; axis-- > 0;) {
    const bool is_shared =
        problem.key.access.strides[axis] == 0 && problem.value.access.strides[axis] == 0;
    if (!is_shared || problem.batch[axis] == 1) continue;
    const auto swap_strides = [&](Stream& stream) {
      std::swap(stream.access.strides[axis], stream.access.strides[rank]);
    };
    std::swap(problem.batch[axis], problem.queries);
    swap_strides(problem.query);
    swap_strides(problem.result);
    if (problem.gate) swap_strides(*problem.gate);
    std::ranges::for_each(problem.sides, swap_strides);
    return;
  }
}

// Without its score function. Streams number the body's inputs, and then its `output`.
AttentionProblem problem_of(const AttentionBody& body, const Sizes& sizes, int output) {
  const auto read = [&](Value* value) {
    const StridedView view = view_for_reading(value);
    return stream_of(view.base->index(), view, sizes);
  };
  AttentionProblem problem = {.batch = evaluate(body.batch, sizes),
                              .queries = body.queries.evaluate(sizes),
                              .keys = body.keys.evaluate(sizes),
                              .key_width = body.key_width,
                              .value_width = body.value_width,
                              .type = body.key->element(),
                              .blind = body.blind,
                              .query = read(body.query),
                              .key = read(body.key),
                              .value = read(body.value),
                              .result = stream_of(output, view_for_writing(body.result), sizes),
                              .scale = scale_program(body),
                              .finish = finish_program(body)};
  if (body.gate != nullptr) problem.gate = read(body.gate);
  if (body.causal_offset) problem.causal_offset = body.causal_offset->evaluate(sizes);
  // Over no keys at all, the result is an empty sum.
  if (problem.keys == 0) problem.blind = BlindQueries::kAllHidden;
  return problem;
}

// The biases that come last are left to the softmax, which adds them as it seeks the maximum.
void add_score_function(AttentionProblem& problem, const AttentionBody& body, SidePlanner sides) {
  const auto is_bias = [&](Value* value) {
    const SideValue* side = sides.find(value);
    return side != nullptr && side->type == ElementType::kFloat32 &&
           side->stream.access.strides.back() == 1;
  };
  std::vector<Stream> biases;
  Value* scores = body.scores;
  while (biases.size() < kMostBiases && is_pointwise(scores, PointwiseKind::kAdd)) {
    const int bias = is_bias(scores->source(1)) ? 1 : 0;
    if (!is_bias(scores->source(bias))) break;
    biases.insert(biases.begin(), sides.find(scores->source(bias))->stream);
    scores = scores->source(1 - bias);
  }

  // The products are view 0, and lie in no stream.
  const SideValue products = {{}, ElementType::kFloat32};
  ScoreFormula formula(
      [&](Value* value) { return value == body.products ? &products : sides.find(value); });
  formula.compute(body.products);
  formula.program.keep(0, formula.compute(scores), ElementType::kFloat32);
  problem.score = std::move(formula.program).build();
  problem.sides.assign(formula.streams.begin() + 1, formula.streams.end());
  problem.sides.insert(problem.sides.end(), biases.begin(), biases.end());
  problem.biases = biases.size();
}

Step attention_step(const AttentionBody& body, int inputs, const Sizes& sizes, int threads) {
  AttentionProblem problem = problem_of(body, sizes, inputs);
  SideBuffers sides;
  add_score_function(problem, body, SidePlanner(body, sizes, threads, inputs + 1, sides));
  take_shared_heads_as_queries(problem);
  const StreamedAttention attention(std::move(problem), threads);

  ScratchLayout scratch;
  scratch.add_array<std::byte*>(inputs + 1 + std::ssize(sides.buffers));
  const std::int64_t sides_at = scratch.add(sides.scratch.bytes());
  const std::int64_t attention_at = scratch.add(attention.scratch_bytes());
  return {"streamed attention", attention.detail(), scratch.bytes(),
          [sides, attention, sides_at, attention_at](const Frame& frame) {
            auto** buffers = reinterpret_cast<std::byte**>(frame.scratch);
            sides.fill(buffers, frame.write_addresses(buffers), frame.scratch + sides_at);
            attention.run(buffers, frame.scratch + attention_at);
          },
          sides.held_bytes()};
}

}  // namespace

Lowering lower_attention(const Graph& body) {
  return [parts = analyze_attention(body), inputs = static_cast<int>(body.inputs().size())](
             const Sizes& sizes, int threads) {
    return attention_step(parts, inputs, sizes, threads);
  };
}

}  // namespace fuseline::cpu
