// Decides which sections share a launch, and which are left to the library.
#include <algorithm>
#include <map>

#include "ops/contract.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/source.h"
#include "ops/weights.h"
#include "passes/matmul/body.h"
#include "passes/matmul/sections.h"
#include "passes/outline.h"
#include "passes/passes.h"

namespace fuseline {
namespace {

void lay_float32_constants_along_depth(Graph& graph, const PassContext& context) {
  std::map<const Value*, Value*> turned;
  for (const Node* node : std::vector(graph.nodes())) {
    if (!suits_matmul_kernel(*node, context) || is_half(node->result()->element()) ||
        !has_weights_by_rows(*node)) {
      continue;
    }
    Builder builder(graph, node->name());
    Value*& matrix = turned[node->operand(1)];
    if (matrix == nullptr) matrix = builder.transpose(node->operand(1), {1, 0});
    Contract op = *node->as<Contract>();
    std::swap(op.rhs[0], op.rhs[1]);
    graph.replace_uses(node->result(), builder.emit(op, {node->operand(0), matrix}));
  }
  graph.tidy();
}

// What `rows` is made from by normalisations, casts and arithmetic with weights.
const Value* origin_of_rows(const Value* rows) {
  const Node* node = rows->producer();
  if (node == nullptr || (!is_elementwise(*node) && node->as<Normalize>() == nullptr)) return rows;
  const auto is_computed = [](const Value* operand) { return !is_weight(operand); };
  if (std::ranges::count_if(node->operands(), is_computed) != 1) return rows;
  return origin_of_rows(*std::ranges::find_if(node->operands(), is_computed));
}

using MatmulLaunch = std::vector<MatmulSection>;

// Siblings have rows of one origin. Any others stay apart, as they may be meant to save memory by
// running one after another.
std::vector<MatmulLaunch> gather_siblings(std::vector<MatmulSection> sections, int most) {
  std::vector<MatmulLaunch> launches;
  std::map<std::pair<int, const Value*>, std::vector<std::size_t>> families;
  for (MatmulSection& section : sections) {
    const Node& matmul = *section.matmuls.front();
    std::vector<std::size_t>& family = families[{section.level, origin_of_rows(matmul.operand(0))}];
    auto found = std::ranges::find_if(family, [&](std::size_t launch) {
      const Node& other = *launches[launch].front().matmuls.front();
      return std::ssize(launches[launch]) < most &&
             other.operand(0)->type() == matmul.operand(0)->type() &&
             has_weights_by_rows(other) == has_weights_by_rows(matmul);
    });
    if (found == family.end()) {
      found = family.insert(found, launches.size());
      launches.emplace_back();
    }
    launches[*found].push_back(std::move(section));
  }
  return launches;
}

// Such a matmul is all latency, which the kernel hides by fetching its weights early.
bool is_one_short_row(const Node& matmul) {
  constexpr std::int64_t kMostWeights = 1 << 22;
  const Value* row = matmul.operand(0);
  return is_half(row->element()) && element_count(row->shape()) == row->shape().back() &&
         element_count(matmul.operand(1)->shape()).constant() <= kMostWeights;
}

bool is_one_library_call(const MatmulLaunch& launch) {
  if (launch.size() > 1 || launch.front().results.size() > 1) return false;
  if (is_one_short_row(*launch.front().matmuls.front())) return false;
  const Value* sums = launch.front().matmuls.front()->result();
  const Value* result = launch.front().results.front();
  if (!is_pointwise(result, PointwiseKind::kAdd)) return result == sums;
  return (result->source(0) == sums && is_channel_weight(result->source(1))) ||
         (result->source(1) == sums && is_channel_weight(result->source(0)));
}

}  // namespace

void fuse_matmuls(Graph& graph, PassContext& context) {
  lay_float32_constants_along_depth(graph, context);
  std::vector<MatmulLaunch> launches = gather_siblings(
      find_matmul_sections(graph, context), context.capabilities.matmul.value().most_sections);
  std::erase_if(launches, is_one_library_call);
  for (const MatmulLaunch& launch : launches) {
    std::vector<Node*> members;
    Values results;
    for (const MatmulSection& section : launch) {
      std::ranges::copy(section.nodes(), std::back_inserter(members));
      std::ranges::copy(section.results, std::back_inserter(results));
    }
    outline(graph, kMatmulFusion, members, results, Captures::kScalarConstants);
  }
}

}  // namespace fuseline
