#include "backends/cuda/attention/streaming.h"

#include <algorithm>
#include <limits>

#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {
namespace {

// Places among the kernel's operands.
constexpr int kKeyOperand = 1;
constexpr int kValueOperand = 2;
constexpr int kFirstSideOperand = 5;

}  // namespace

// An axis of the scores, with the stride of each of the kernel's operands.
struct ScoreAxis {
  std::int64_t extent = 1;
  Extents strides;
};

// See kernels/attention/problem.cuh.
struct StreamingAttention::Problem {
  std::vector<ScoreAxis> batch;  // In the end, innermost first.
  ScoreAxis queries;
  ScoreAxis keys;
  Extents offsets;
  std::int64_t causal_offset = 0;
  std::int64_t splits = 1;
  std::int64_t split_keys = 0;

  [[nodiscard]] std::int64_t batch_count() const {
    std::int64_t count = 1;
    for (const ScoreAxis& axis : batch) count *= axis.extent;
    return count;
  }
  [[nodiscard]] std::int64_t rows() const { return batch_count() * queries.extent; }

  [[nodiscard]] Extents packed() const {
    Extents packed;
    for (const ScoreAxis& axis : batch) packed.push_back(axis.extent);
    packed.insert(packed.end(), {queries.extent, keys.extent, causal_offset, splits, split_keys});
    for (std::size_t operand = 0; operand < offsets.size(); ++operand) {
      packed.push_back(offsets[operand]);
      for (const ScoreAxis& axis : batch) packed.push_back(axis.strides[operand]);
      packed.insert(packed.end(), {queries.strides[operand], keys.strides[operand]});
    }
    return packed;
  }
};

StreamingAttention::StreamingAttention(const AttentionBody& body, const PassOptions& options)
    : body_(body),
      operands_(body),
      in_order_({operands_.query, operands_.key, operands_.value,
                 operands_.gate.value_or(operands_.query), operands_.result}),
      config_(choose_streaming_config(body, operands_, options)),
      kernels_(write_streaming_kernels(body, operands_, config_, options.precision)),
      target_(options.target) {
  std::ranges::copy(operands_.sides, std::back_inserter(in_order_));
}

std::vector<std::shared_ptr<const Kernel>> StreamingAttention::kernels() const {
  return {kernels_.attention, kernels_.merge};
}

std::int64_t StreamingAttention::scratch_bytes(const Sizes& sizes) const {
  const Problem problem = split_problem_at(sizes);
  const std::int64_t partials = problem.splits > 1 ? problem.splits * problem.rows() : 0;
  return partials * (body_.value_width + 2) * size_of(ElementType::kFloat32);
}

void StreamingAttention::plan(const NodePlanner& planner) const {
  const Problem problem = split_problem_at(planner.sizes);
  KernelLaunch launch = launch_of(problem, planner);
  planner.add(launch);
  if (problem.splits == 1) return;
  const auto elements = static_cast<std::int32_t>(problem.rows() * body_.value_width);
  launch.arguments.back() = elements;
  planner.add(launch_of_threads(kernels_.merge, elements, std::move(launch.arguments)));
}

KernelLaunch StreamingAttention::whole_launch(const NodePlanner& planner) const {
  return launch_of(problem_at(planner.sizes), planner);
}

StreamingAttention::Problem StreamingAttention::problem_at(const Sizes& sizes) const {
  Problem problem = {.batch = std::vector<ScoreAxis>(std::max<std::size_t>(body_.batch.size(), 1)),
                     .queries = {body_.queries.evaluate(sizes)},
                     .keys = {body_.keys.evaluate(sizes)}};
  for (const AttentionOperand& operand : in_order_) {
    problem.offsets.push_back(operand.offset.evaluate(sizes));
    problem.queries.strides.push_back(operand.query_stride.evaluate(sizes));
    problem.keys.strides.push_back(operand.key_stride.evaluate(sizes));
    for (std::size_t axis = 0; axis < body_.batch.size(); ++axis) {
      problem.batch[axis].extent = body_.batch[axis].evaluate(sizes);
      problem.batch[axis].strides.push_back(operand.batch_strides[axis].evaluate(sizes));
    }
  }
  problem.batch.front().strides.resize(in_order_.size());
  problem.causal_offset = std::clamp(body_.causal_offset.value_or(body_.keys).evaluate(sizes),
                                     -problem.queries.extent, problem.keys.extent);
  take_heads_as_queries(problem);
  put_shared_axis_first(problem);
  problem.split_keys = problem.keys.extent;
  return problem;
}

// Heads that share their keys, and have one query each, read them once as the queries of one head.
void StreamingAttention::take_heads_as_queries(Problem& problem) const {
  if (problem.queries.extent != 1 || problem.causal_offset < 0 ||
      std::ranges::count(config_.sides, SideReading::Kind::kAlongQueries, &SideReading::kind) > 0) {
    return;
  }
  const auto heads = std::ranges::find_if(problem.batch, [](const ScoreAxis& axis) {
    return axis.extent > 1 && axis.strides[kKeyOperand] == 0 && axis.strides[kValueOperand] == 0 &&
           std::all_of(axis.strides.begin() + kFirstSideOperand, axis.strides.end(),
                       std::logical_not());
  });
  if (heads == problem.batch.end()) return;
  std::swap(*heads, problem.queries);
  problem.keys.extent = std::min(problem.keys.extent, problem.causal_offset + 1);
  problem.causal_offset = problem.keys.extent;
}

// Blocks that read the same tiles of a bias then run together, and find them in L2.
void StreamingAttention::put_shared_axis_first(Problem& problem) const {
  std::ranges::reverse(problem.batch);
  const auto is_shared = [&](const ScoreAxis& axis) {
    for (std::size_t side = kFirstSideOperand; side < in_order_.size(); ++side) {
      if (in_order_[side].is_dense() && axis.strides[side] != 0) return false;
    }
    return axis.extent > 1;
  };
  const auto shared = std::ranges::find_if(problem.batch, is_shared);
  if (shared != problem.batch.end()) std::rotate(problem.batch.begin(), shared, shared + 1);
}

std::int64_t StreamingAttention::block_count(const Problem& problem) const {
  return problem.splits * ceil_div(problem.queries.extent, config_.tile_queries()) *
         ceil_div(body_.value_width, config_.slice_width) * problem.batch_count();
}

// Splits the keys among as many blocks as the card would otherwise have room to spare for.
StreamingAttention::Problem StreamingAttention::split_problem_at(const Sizes& sizes) const {
  constexpr std::int64_t kLeastSplitKeys = 128;
  constexpr std::int64_t kLeastKeysToRepayMerge = 768;
  Problem problem = problem_at(sizes);
  const std::int64_t keys = problem.keys.extent;
  const std::int64_t blocks = block_count(problem);
  if (keys < kLeastKeysToRepayMerge || blocks == 0 || blocks > target_.processors) return problem;
  const int room =
      target_.processors *
      std::min(config_.resident_blocks, target_.shared_memory_bytes / config_.shared_bytes());
  const std::int64_t wanted = std::clamp<std::int64_t>(room / blocks, 1, keys / kLeastSplitKeys);
  problem.split_keys = round_up(ceil_div(keys, wanted), config_.tile_keys);
  problem.splits = ceil_div(keys, problem.split_keys);
  return problem;
}

KernelLaunch StreamingAttention::launch_of(const Problem& problem,
                                           const NodePlanner& planner) const {
  // The kernel adds two positions, and a tile's length, in 32 bits.
  constexpr std::int64_t kMostPositions = std::numeric_limits<int>::max() / 2 - 1024;
  const std::int64_t blocks = block_count(problem);
  if (std::max({blocks, problem.queries.extent, problem.keys.extent}) > kMostPositions) {
    exhausted("an attention of ", problem.rows(), " queries over ", problem.keys.extent,
              " keys is too large for the GPU");
  }
  Locations buffers;
  for (const AttentionOperand& operand : in_order_) {
    buffers.push_back(operand.input ? planner.operand(*operand.input) : planner.result(0));
  }
  buffers.push_back(problem.splits > 1 ? planner.scratch() : planner.result(0));
  for (const AttentionOperand& side : operands_.sides) buffers.push_back(side.end(planner));
  buffers.push_back(planner.result(0));
  return {.kernel = kernels_.attention,
          .grid = {static_cast<int>(blocks), 1, 1},
          .threads = StreamingConfig::kThreads,
          .shared_bytes = config_.shared_bytes(),
          .is_dependent_launch = true,
          .arguments = {problem.packed(), buffers, static_cast<float>(body_.scale)}};
}

}  // namespace fuseline::cuda
