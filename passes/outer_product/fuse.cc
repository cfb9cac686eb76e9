#include <algorithm>
#include <optional>

#include "ops/contract.h"
#include "ops/movement.h"
#include "ops/weights.h"
#include "passes/outer_product/body.h"
#include "passes/outline.h"
#include "passes/passes.h"
#include "passes/projection/body.h"

namespace fuseline {
namespace {

// The node that alone reads `value`, if it is elementwise and keeps its shape.
Node* sole_elementwise_user(const Value* value) {
  if (!value->has_one_use() || value->is_output()) return nullptr;
  Node* user = value->users().front();
  return is_elementwise(*user) && user->result()->shape() == value->shape() ? user : nullptr;
}

// Whether `value`, which is broadcast to the pairs of `flat`, has all of the batch's axes or none.
bool has_whole_batch(const Value* value, const Value* flat) {
  const auto batch = std::span(value->shape()).first(value->rank() - 3);
  return element_count(batch) == 1 ||
         std::ranges::equal(batch, std::span(flat->shape()).first(batch.size()));
}

// Whether `node` only casts the outer products `flat`, or scales each pair's by one factor.
bool commutes_with_projection(const Node& node, const Value* flat) {
  if (node.as<Cast>() != nullptr) {
    return node.result()->element() == ElementType::kFloat32 || is_half(node.result()->element());
  }
  const Value* other = node.operands().back() == flat ? node.operand(0) : node.operands().back();
  const bool scales = is_pointwise(node.result(), PointwiseKind::kMul) ||
                      (is_pointwise(node.result(), PointwiseKind::kDiv) && node.operand(0) == flat);
  return scales && is_per_row(other) && has_whole_batch(other, flat);
}

// Summed outer products on their way to a projection.
struct OuterProducts {
  const Node* contraction;
  Value* flat;
  std::vector<const Node*> scalings;  // Mul and Div.
  Value* projected;
};

// Whether `op` gives [batch..., i, j, c, d], where i and c come from one side, and j and d from the
// other.
bool sums_outer_products(const Contract& op) {
  if (op.result.size() < 4 || op.summed().size() != 1 || op.is_scaled()) return false;
  const std::string last = op.result.substr(op.result.size() - 4);
  const std::string first_side = {last[0], last[2]};
  const std::string second_side = {last[1], last[3]};
  return (op.lhs_free() == first_side && op.rhs_free() == second_side) ||
         (op.rhs_free() == first_side && op.lhs_free() == second_side);
}

std::optional<OuterProducts> find_outer_products(const Node& node) {
  const auto* op = node.as<Contract>();
  if (op == nullptr || !sums_outer_products(*op) || !node.result()->has_one_use() ||
      node.result()->is_output() || node.result()->users().front()->as<Reshape>() == nullptr) {
    return std::nullopt;
  }
  OuterProducts found = {&node, node.result()->users().front()->result()};
  Shape flat = node.result()->shape();
  flat.rbegin()[1] = flat.rbegin()[1] * flat.back();
  flat.pop_back();
  if (found.flat->shape() != flat) return std::nullopt;

  Value* value = found.flat;
  while (const Node* user = sole_elementwise_user(value)) {
    if (!commutes_with_projection(*user, value)) return std::nullopt;
    if (user->as<Cast>() == nullptr) found.scalings.push_back(user);
    value = user->result();
  }
  if (!value->has_one_use() || value->is_output()) return std::nullopt;
  found.projected = value->users().front()->result();
  return is_projection(found.projected) ? std::optional(found) : std::nullopt;
}

std::optional<std::string> outer_product_obstacle(const OuterProducts& products,
                                                  const Capabilities& capabilities) {
  const ElementType type = products.contraction->operand(0)->element();
  if (!is_half(type) || products.flat->element() != type ||
      products.projected->source(1)->element() != type) {
    return "its outer products and their weight are not of one 16-bit type";
  }
  for (const Dim& width : std::span(products.contraction->result()->shape()).last(2)) {
    if (std::ranges::count(capabilities.outer_product_widths, width) == 0) {
      return absl::StrCat("no kernel takes outer products with a side of ", width.to_string());
    }
  }
  if (!products.projected->shape().back().is_multiple_of(2)) return "it has an odd width";
  return std::nullopt;
}

// The contraction on operands of [batch..., s, position, channel], with i and c on the left.
Value* contract_in_order(const Node& node, Builder& builder) {
  Contract op = *node.as<Contract>();
  Values operands = node.operands();
  if (op.lhs_free().front() != op.result.rbegin()[3]) {
    std::swap(op.lhs, op.rhs);
    std::swap(operands[0], operands[1]);
  }
  const Contract ordered = {op.batch() + op.summed() + op.lhs_free(),
                            op.batch() + op.summed() + op.rhs_free(), op.result};
  operands[0] = builder.transpose(operands[0], permutation_between(op.lhs, ordered.lhs));
  operands[1] = builder.transpose(operands[1], permutation_between(op.rhs, ordered.rhs));
  return builder.graph().add(ordered, operands, node.name())->result();
}

// Projects first and scales afterwards, in float32. Returns the nodes of the fusion up to there.
std::vector<Node*> project_before_scaling(const OuterProducts& products, Graph& graph) {
  const Node& projection = *products.projected->producer();
  Builder builder(graph, projection.name());
  Value* outer = contract_in_order(*products.contraction, builder);
  Value* flat = builder.reshape(outer, products.flat->shape());
  Contract op = *projection.as<Contract>();
  op.result_type = ElementType::kFloat32;
  Value* value = builder.emit(op, {flat, projection.operand(1)});

  std::vector<Node*> members = live_weight_nodes({projection.operand(1)});
  members.insert(members.end(), {outer->producer(), flat->producer(), value->producer()});
  for (const Node* scaling : products.scalings) {
    Value* factor = scaling->operand(is_per_row(scaling->operand(1)) ? 1 : 0);
    value = builder.emit(scaling->op(), {value, builder.cast(factor, ElementType::kFloat32)});
  }
  graph.replace_uses(products.projected, builder.cast(value, products.projected->element()));
  graph.release_if_unused(products.projected->producer());
  return members;
}

void add_epilogue(std::vector<Node*>& members) {
  constexpr std::size_t kMostMembers = 64;
  while (Node* user = sole_elementwise_user(members.back()->result())) {
    const ElementType type = user->result()->element();
    const auto fits = [&](const Value* operand) {
      return has_whole_batch(operand, user->result());
    };
    if (members.size() >= kMostMembers || !(type == ElementType::kFloat32 || is_half(type)) ||
        !std::ranges::all_of(user->operands(), fits)) {
      return;
    }
    members.push_back(user);
  }
}

}  // namespace

void fuse_outer_products(Graph& graph, PassContext& context) {
  for (const Node* node : std::vector(graph.nodes())) {
    if (node->results().size() != 1 || !node->is_used()) continue;
    const std::optional<OuterProducts> products = find_outer_products(*node);
    if (!products) continue;
    if (const auto obstacle = outer_product_obstacle(*products, context.capabilities)) {
      context.remark(*node, "not fused with its projection: " + *obstacle);
      continue;
    }
    std::vector<Node*> members = project_before_scaling(*products, graph);
    add_epilogue(members);
    outline(graph, kOuterProductFusion, members, {members.back()->result()},
            Captures::kAllConstants);
    graph.release_if_unused(members.back());
  }
}

}  // namespace fuseline
