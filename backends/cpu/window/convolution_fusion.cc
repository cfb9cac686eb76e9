#include "backends/cpu/window/convolution_fusion.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "backends/cpu/window/convolution.h"
#include "ops/fused/loop_body.h"
#include "ops/source.h"
#include "passes/outline.h"

namespace fuseline::cpu {
namespace {

constexpr std::size_t kMostFollowers = 32;
constexpr std::int64_t kWidestFusedPool = 8;

bool follows_elementwise(const Node& node, const Shape& shape) {
  const auto suits = [&](const Value* operand) {
    const auto plane = std::span(operand->shape()).subspan(2);
    return std::ranges::equal(plane, std::span(shape).subspan(2)) ||
           std::ranges::all_of(plane, [](const Dim& size) { return size == 1; });
  };
  return is_elementwise(node) && node.result()->shape() == shape &&
         std::ranges::all_of(node.operands(), suits);
}

// The user of `value`, if it is the only one, and a Pool whose windows tile the plane.
Node* tiling_pool_of(const Value* value) {
  if (!value->has_one_use() || value->is_output() || value->element() != ElementType::kFloat32) {
    return nullptr;
  }
  const auto tiles = [](const Window& window) {
    return window.span() == window.size && window.stride == window.size &&
           window.size <= kWidestFusedPool && window.pad_before == 0 && window.pad_after == 0;
  };
  const auto* pool = value->users()[0]->as<Pool>();
  return pool != nullptr && std::ranges::all_of(pool->windows, tiles) ? value->users()[0] : nullptr;
}

using Positions = absl::flat_hash_map<const Node*, std::size_t>;

// The anchor, and the most elementwise ops after it of which only the last has other users.
std::vector<Node*> with_followers(Node* anchor, const Positions& positions) {
  std::vector<Node*> members = {anchor};
  std::vector<Node*> waiting;
  std::size_t closed = 1;
  while (members.size() <= kMostFollowers) {
    for (Node* user : members.back()->result()->users()) {
      if (follows_elementwise(*user, anchor->result()->shape())) waiting.push_back(user);
    }
    if (waiting.empty()) break;
    members.push_back(
        std::ranges::min(waiting, {}, [&](Node* node) { return positions.at(node); }));
    std::erase(waiting, members.back());
    if (escaping_values(members) == Values{members.back()->result()}) closed = members.size();
  }
  members.resize(closed);
  return members;
}

// The operand that `node` adds to each channel of `sums`, if it is their only user.
const Value* bias_of(const Node& node, const Value* sums) {
  if (!is_pointwise(node.result(), PointwiseKind::kAdd) || !sums->has_one_use()) return nullptr;
  Shape channels(sums->rank(), 1);
  channels[1] = sums->shape()[1];
  const Value* other = node.operand(node.operand(0) == sums ? 1 : 0);
  return other->producer() == nullptr && other->shape() == channels ? other : nullptr;
}

// If `result` is a binary op of this kind with a finite constant: its other operand, and that.
std::pair<const Value*, double> with_constant(const Value* result, PointwiseKind kind) {
  for (int i = 0; i < 2 && is_pointwise(result, kind); ++i) {
    const std::optional<double> constant = scalar_of(result->source(i));
    if (constant && std::isfinite(*constant)) return {result->source(1 - i), *constant};
  }
  return {nullptr, 0};
}

// Whether `result` only limits its operand to a range, which is then applied to `bounds`.
bool tighten(Bounds& bounds, const Value* result) {
  const auto limit = [&](auto pick, double value) {
    bounds = {pick(bounds.lowest, static_cast<float>(value)),
              pick(bounds.highest, static_cast<float>(value))};
    return true;
  };
  if (is_pointwise(result, PointwiseKind::kRelu)) return limit(scalar::maximum<float>, 0);
  if (const auto [x, lowest] = with_constant(result, PointwiseKind::kMax); x != nullptr) {
    return limit(scalar::maximum<float>, lowest);
  }
  const auto [x, highest] = with_constant(result, PointwiseKind::kMin);
  return x != nullptr && limit(scalar::minimum<float>, highest);
}

// Whether `value` is a function of `x` alone that never falls, and is NaN just where `x` is.
bool rises_with(const Value* value, const Value* x) {
  using enum PointwiseKind;
  if (value == x) return true;
  if (is_pointwise(value, kRelu)) return rises_with(value->source(), x);
  for (const PointwiseKind kind : {kMin, kMax, kAdd}) {
    if (const Value* operand = with_constant(value, kind).first) return rises_with(operand, x);
  }
  if (!is_pointwise(value, kSelect) || !is_pointwise(value->source(0), kLess)) return false;
  // A leaky ReLU.
  const auto [scaled, slope] = with_constant(value->source(1), kMul);
  const Value* is_negative = value->source(0);
  return slope > 0 && scaled == value->source(2) && is_negative->source(0) == scaled &&
         scalar_of(is_negative->source(1)) == 0 && rises_with(scaled, x);
}

std::vector<Node*> elementwise_nodes(const Graph& graph) {
  std::vector<Node*> nodes = graph.nodes();
  std::erase_if(nodes, [](const Node* node) { return !is_elementwise(*node); });
  return nodes;
}

}  // namespace

void fuse_convolutions(Graph& graph, PassContext& /*context*/) {
  Positions positions;
  for (const Node* node : graph.nodes()) positions.emplace(node, positions.size());
  for (Node* node : std::vector(graph.nodes())) {
    // A scalar constant would move into the body.
    const auto is_scalar = [](const Value* operand) { return scalar_of(operand).has_value(); };
    if (!may_run_directly(*node) || std::ranges::any_of(node->operands(), is_scalar)) continue;
    std::vector<Node*> members = with_followers(node, positions);
    if (Node* pool = tiling_pool_of(members.back()->result())) members.push_back(pool);
    if (members.size() == 1) continue;
    outline(graph, kConvolutionFusion, members, {members.back()->result()},
            Captures::kScalarConstants);
    graph.release_if_unused(members.back());
  }
}

Graph convolution_in_parts(const Node& fusion) {
  Graph body = graph_of(fusion);
  if (const std::vector<Node*> loop = elementwise_nodes(body); loop.size() > 1) {
    outline(body, kLoopFusion, loop, escaping_values(loop), Captures::kAllConstants);
    body.tidy();
  }
  return body;
}

FusedConvolution::FusedConvolution(const Node& node) : anchor(&node) {
  const Graph* body = fusion_body(node, kConvolutionFusion);
  if (body == nullptr) return;
  anchor = *std::ranges::find_if(
      body->nodes(), [](const Node* member) { return member->as<Convolution>() != nullptr; });
  input = anchor->operand(0)->index();
  weights = anchor->operand(1)->index();
  pool = body->outputs()[0]->defined_by<Pool>();

  std::vector<Node*> followers = elementwise_nodes(*body);
  const Value* sums = anchor->result();
  if (const Value* added = followers.empty() ? nullptr : bias_of(*followers[0], sums)) {
    bias = added->index();
    sums = followers[0]->result();
    followers.erase(followers.begin());
  }
  while (!followers.empty() && sums->has_one_use() && sums->users()[0] == followers[0] &&
         tighten(bounds, followers[0]->result())) {
    sums = followers[0]->result();
    followers.erase(followers.begin());
  }
  if (followers.empty()) return;

  TileProgram::Builder builder;
  absl::flat_hash_map<const Value*, int> registers = {{sums, builder.load(0, sums->element())}};
  for (const Node* follower : followers) {
    std::vector<int> arguments;
    for (const Value* operand : follower->operands()) {
      const auto [entry, is_new] = registers.try_emplace(operand);
      if (is_new && operand->producer() != nullptr) {
        entry->second = builder.constant(*constant_of(operand));
      } else if (is_new) {
        entry->second = builder.load(static_cast<int>(operands.size()) + 2, operand->element());
        operands.push_back(operand->index());
      }
      arguments.push_back(entry->second);
    }
    registers[follower->result()] = builder.apply(*follower, std::move(arguments));
  }
  const Value* last = followers.back()->result();
  builder.store(1, registers.at(last), last->element());
  pools_first = pool != nullptr && pool->kind == PoolKind::kMax && rises_with(last, sums);
  program = std::move(builder).build();
}

}  // namespace fuseline::cpu
