#include <algorithm>
#include <span>

#include "absl/container/flat_hash_set.h"
#include "ops/contract.h"
#include "ops/fused/planes.h"
#include "ops/fused/scaled.h"
#include "ops/weights.h"
#include "passes/outline.h"
#include "passes/passes.h"
#include "passes/projection/body.h"

namespace fuseline {
namespace {

const Graph* projection_of(const Node* node) {
  return node != nullptr ? fusion_body(*node, kProjectionFusion) : nullptr;
}

std::int64_t weights_in(const Graph& body) {
  std::int64_t count = 0;
  for (const Node* node : body.nodes()) {
    if (node->as<Contract>() != nullptr) {
      count += element_count(node->operand(1)->shape()).constant();
    }
  }
  return count;
}

Shape rows_written(const Value* output) {
  const Value* value = output->defined_by<ToPlanes>() != nullptr ? output->source() : output;
  return {value->shape().begin(), value->shape().end() - 1};
}

// Some results of a fusion, and the part of its body that gives them.
struct FusionPart {
  FusionPart(const Node& fusion, std::vector<int> kept)
      : positions(std::move(kept)), body(projection_of(&fusion)->clone()) {
    body.keep_outputs(positions);
    body.tidy();
  }

  std::vector<int> positions;
  Graph body;
};

// Whether `moved`, with its own copy of the prologue, reads no more than it would have written.
bool saves_traffic(const Node& producer, const FusionPart& moved, const Node& consumer) {
  std::int64_t saved = 0;
  for (const Value* output : moved.body.outputs()) saved += output->shape().back().constant();
  for (const Value* input : moved.body.inputs()) {
    const Value* operand = producer.operand(input->index());
    if (!input->is_used() || is_weight(operand) ||
        std::ranges::count(consumer.operands(), operand) > 0) {
      continue;
    }
    const Node& user = *input->users().front();
    const Value* read = user.as<FromPlanes>() != nullptr ? user.result() : input;
    if (!read->shape().back().is_constant()) return false;
    saved -= read->shape().back().constant();
  }
  return saved >= 0;
}

bool has_chain(const Graph& body) {
  absl::flat_hash_set<const Node*> after_matmul;
  for (const Node* node : body.nodes()) {
    const bool is_matmul = node->as<Contract>() != nullptr && !is_weight(node->result());
    const bool follows = std::ranges::any_of(node->operands(), [&](const Value* operand) {
      return after_matmul.contains(operand->producer());
    });
    if (is_matmul && follows) return true;
    if (is_matmul || follows) after_matmul.insert(node);
  }
  return false;
}

// Whether all that `producer` gives is hidden values: the operand of one matmul of `consumer`.
bool is_hidden_chain(const Node& producer, const Node& consumer, const HiddenChainLimits& limits) {
  const Graph& body = *projection_of(&consumer);
  if (has_chain(*projection_of(&producer)) || has_chain(body)) return false;
  const ProjectionBody first = analyze_projection(*projection_of(&producer));
  const ProjectionBody second = analyze_projection(body);
  if (first.sections.size() != 1 || first.sections[0].outputs.size() != 1 ||
      second.sections.size() != 1 || second.has_planes) {
    return false;
  }

  const Value* stored = producer.result(first.sections[0].outputs[0]);
  const Value* hidden =
      body.inputs()[std::ranges::find(consumer.operands(), stored) - consumer.operands().begin()];
  if (hidden->has_one_use() && hidden->users().front()->as<Unscale>() != nullptr) {
    hidden = hidden->users().front()->result();
  }
  if (!hidden->has_one_use() || hidden->users().front()->as<Contract>() == nullptr) return false;

  std::int64_t operand_width = -first.sections[0].width;
  for (const ProjectionBody* parts : {&first, &second}) {
    for (const auto& branch : parts->branches) {
      operand_width += branch.operand->shape().back().constant();
    }
  }
  return operand_width <= limits.most_operand_width &&
         second.sections[0].width <= limits.most_result_width;
}

// Makes a fusion of the nodes from position `first` on, which give `results`.
Node* outline_from(Graph& graph, std::ptrdiff_t first, const Values& results) {
  return outline(graph, kProjectionFusion, {graph.nodes().begin() + first, graph.nodes().end()},
                 results, Captures::kAllConstants);
}

// Returns the fusion that takes the consumer's place, or null if nothing is gained.
Node* chain(Graph& graph, Node& producer, Node& consumer, const ProjectionLimits& limits) {
  const Graph& first = *projection_of(&producer);
  const Graph& second = *projection_of(&consumer);
  std::vector<int> links;
  std::vector<int> others;
  for (const Value* result : producer.results()) {
    const Value* inner = first.outputs()[result->index()];
    const bool is_link = !result->is_output() && result->has_one_use() &&
                         result->users().front() == &consumer &&
                         inner->defined_by<ToPlanes>() == nullptr &&
                         rows_written(inner) == rows_written(second.outputs()[0]);
    (is_link ? links : others).push_back(result->index());
  }
  if (links.empty()) return nullptr;
  if (limits.hidden_chain &&
      !(others.empty() && is_hidden_chain(producer, consumer, *limits.hidden_chain))) {
    return nullptr;
  }
  const FusionPart moved(producer, links);
  const FusionPart rest(producer, others);
  const bool repeats_a_matmul = weights_in(moved.body) + weights_in(rest.body) > weights_in(first);
  if (repeats_a_matmul ||
      weights_in(moved.body) + weights_in(second) > limits.most_chained_weights ||
      (!others.empty() && !saves_traffic(producer, moved, consumer))) {
    return nullptr;
  }

  const std::ptrdiff_t first_added = std::ssize(graph.nodes());
  const auto replace_results = [&](const FusionPart& part, const Values& values) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      graph.replace_uses(producer.result(part.positions[i]), values[i]);
    }
  };
  if (!others.empty()) {
    const Values results = graph.inline_graph(rest.body, producer.operands());
    replace_results(rest, outline_from(graph, first_added, results)->results());
  }
  const std::ptrdiff_t start = std::ssize(graph.nodes());
  replace_results(moved, graph.inline_graph(moved.body, producer.operands()));
  Node* chained = outline_from(graph, start, graph.inline_graph(second, consumer.operands()));
  for (Value* result : consumer.results()) {
    graph.replace_uses(result, chained->result(result->index()));
  }
  // The next chain needs exact uses, and a `tidy` for each would take quadratic time.
  graph.release_if_unused(&consumer);
  graph.release_if_unused(&producer);
  for (Node* added : std::span(graph.nodes()).subspan(first_added)) graph.release_if_unused(added);
  return chained;
}

Node* chain_any_producer(Graph& graph, Node& consumer, const ProjectionLimits& limits) {
  for (const Value* operand : consumer.operands()) {
    if (projection_of(operand->producer()) == nullptr) continue;
    if (Node* chained = chain(graph, *operand->producer(), consumer, limits)) return chained;
  }
  return nullptr;
}

}  // namespace

// A step releases only the consumer and what comes before it, so the walk stays valid.
void chain_projections(Graph& graph, PassContext& context) {
  const ProjectionLimits& limits = context.capabilities.projection.value();
  for (Node* node : std::vector(graph.nodes())) {
    while (projection_of(node) != nullptr) node = chain_any_producer(graph, *node, limits);
  }
}

}  // namespace fuseline
