#include <algorithm>
#include <bit>

#include "absl/container/flat_hash_map.h"
#include "ops/builder.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "ops/weights.h"
#include "ops/window.h"
#include "passes/outline.h"
#include "passes/passes.h"
#include "passes/windows/body.h"

namespace fuseline {
namespace {

// In multiply-adds. A smaller convolution takes less time than the transposes around it would.
constexpr double kLeastWorkWorthALayout = 1 << 23;
constexpr std::int64_t kGuessOfOpenSize = 32;

std::vector<int> channels_to_last(int rank) {
  std::vector<int> permutation = identity_permutation(rank);
  permutation.erase(permutation.begin() + 1);
  permutation.push_back(1);
  return permutation;
}

// [channels, 1, taps...] -> [taps..., 1, channels]
std::vector<int> taps_to_first(int rank) {
  std::vector<int> permutation = identity_permutation(rank);
  permutation.erase(permutation.begin(), permutation.begin() + 2);
  permutation.insert(permutation.end(), {1, 0});
  return permutation;
}

// A Transpose, unless it would move nothing.
Value* reordered(Builder& builder, Value* x, std::vector<int> permutation) {
  return keeps_order(x->shape(), permutation)
             ? builder.reshape(x, permuted(x->shape(), permutation))
             : builder.transpose(x, std::move(permutation));
}

// The same, merged with a Transpose that made `x`.
Value* in_order(Builder& builder, Value* x, std::vector<int> permutation) {
  const auto* earlier = x->defined_by<Transpose>();
  return earlier != nullptr
             ? reordered(builder, x->source(), permuted(earlier->permutation, permutation))
             : reordered(builder, x, std::move(permutation));
}

bool is_worth_a_layout(const Node& node) {
  if (node.as<Convolution>() == nullptr) return false;
  double work = 1;
  for (const auto sizes :
       {std::span(node.result()->shape()), std::span(node.operand(1)->shape()).subspan(1)}) {
    for (const Dim& size : sizes) {
      work *= static_cast<double>(size.is_constant() ? size.constant() : kGuessOfOpenSize);
    }
  }
  return work >= kLeastWorkWorthALayout;
}

// Kernels copy several channels at once, so an odd count of them, as an image has, gains zeros.
Value* with_even_channels(Builder& builder, Value* x) {
  const std::int64_t count = x->shape().back().constant();
  if (count % 2 == 0) return x;
  const std::int64_t even =
      count < 8 ? std::bit_ceil(static_cast<unsigned>(count + 1)) : round_up(count, 8);
  Shape missing = x->shape();
  missing.back() = even - count;
  Value* zeros = builder.broadcast(builder.scalar(x->element(), 0), missing);
  return builder.concat({x, zeros}, x->rank() - 1);
}

// The same for pixels, which have a kernel of their own if they are few channels wide.
Value* with_even_pixels(Builder& builder, Value* x) {
  constexpr std::int64_t kWidestPixel = 8;
  const std::int64_t count = x->shape().back().constant();
  if (count % 2 == 0 || count > kWidestPixel || is_weight(x)) return with_even_channels(builder, x);
  const auto* transpose = x->defined_by<Transpose>();
  const bool is_planar =
      transpose != nullptr && transpose->permutation == channels_to_last(x->rank());
  Value* source = is_planar ? x->source() : x;
  auto body = std::make_shared<Graph>();
  Builder inner(*body);
  Value* pixels = body->add_input("in0", source->type());
  if (is_planar) pixels = inner.emit(*transpose, {pixels});
  body->add_output("out0", with_even_channels(inner, pixels));
  body->tidy();
  return builder.emit(Fusion{kPixelPaddingFusion, std::move(body)}, {source});
}

// `op` for operands whose axis i has moved to `places[i]`. Unset if it cannot follow.
std::optional<Op> with_moved_axes(const Op& op, const std::vector<int>& places) {
  if (op.traits().is_elementwise) return op;
  if (const auto* concat = op.as<Concat>()) return Concat{places[concat->axis]};
  if (const auto* gather = op.as<Gather>()) {
    return Gather{places[gather->axis], gather->is_in_range};
  }
  if (const auto* slice = op.as<Slice>()) {
    return Slice{places[slice->axis], slice->start, slice->size, slice->step};
  }
  if (const auto* broadcast = op.as<Broadcast>()) {
    return Broadcast{permuted(broadcast->shape, inverse_permutation(places))};
  }
  if (const auto* reduce = op.as<Reduce>()) {
    std::vector<int> axes = permuted(places, reduce->axes);
    std::ranges::sort(axes);
    return Reduce{reduce->kind, std::move(axes)};
  }
  return std::nullopt;
}

// Each moved node's uses get a Transpose of its new result. That dies if they all move too.
class ChannelMover {
 public:
  ChannelMover(Graph& graph, const Capabilities& capabilities)
      : graph_(graph), capabilities_(capabilities) {}

  void visit(const Node& node) {
    Builder builder(graph_, node.name());
    const auto has_twin = [&](const Value* value) { return twins_.contains(value); };
    // A scalar constant would move into the body, and the kernels take only operands.
    const auto is_scalar = [](const Value* value) { return scalar_of(value).has_value(); };
    if (capabilities_.channels_last(node) != ChannelsLast::kNo &&
        std::ranges::none_of(node.operands(), is_scalar)) {
      if (lies_channels_last(node.operand(0)) || is_worth_a_layout(node)) {
        replace(builder, node.result(), move_windows(builder, node));
      }
    } else if (std::ranges::any_of(node.operands(), has_twin)) {
      follow(builder, node);
    }
  }

 private:
  [[nodiscard]] bool lies_channels_last(const Value* x) const {
    const auto* transpose = x->defined_by<Transpose>();
    return twins_.contains(x) ||
           (transpose != nullptr &&
            inverse_permutation(transpose->permutation) == channels_to_last(x->rank()));
  }

  Value* channels_last(Builder& builder, Value* x) {
    if (const auto twin = twins_.find(x); twin != twins_.end()) return twin->second;
    Value*& copy = copies_[x];
    if (copy == nullptr) copy = in_order(builder, x, channels_to_last(x->rank()));
    return copy;
  }

  void replace(Builder& builder, Value* value, Value* twin) {
    const Transpose to_first = {inverse_permutation(channels_to_last(twin->rank()))};
    Value* back = keeps_order(twin->shape(), to_first.permutation)
                      ? builder.emit(Reshape{value->shape()}, {twin})
                      : builder.emit(to_first, {twin});
    graph_.replace_uses(value, back);
    twins_[back] = twin;
  }

  void follow(Builder& builder, const Node& node) {
    if (const auto* transpose = node.as<Transpose>()) {
      graph_.replace_uses(node.result(),
                          in_order(builder, node.operand(0), transpose->permutation));
      return;
    }
    const int rank = node.operand(0)->rank();
    if (rank < 3) return;
    if (node.as<Reshape>() != nullptr) {
      follow_reshape(builder, node.operand(0), node.result());
      return;
    }
    const auto op = with_moved_axes(node.op(), inverse_permutation(channels_to_last(rank)));
    if (!op) return;
    Values operands = node.operands();
    for (Value*& operand : operands) operand = channels_last(builder, operand);
    replace(builder, node.result(), builder.emit(*op, operands));
  }

  // One that keeps the batch and the channels, as where an image becomes a sequence.
  void follow_reshape(Builder& builder, Value* from, Value* to) {
    const Shape& shape = to->shape();
    if (to->rank() < 3 || shape[0] != from->shape()[0] || shape[1] != from->shape()[1]) return;
    const Reshape moved = {permuted(shape, channels_to_last(to->rank()))};
    replace(builder, to, builder.emit(moved, {twins_.at(from)}));
  }

  Value* move_windows(Builder& builder, const Node& node) {
    const std::vector<int> to_last = channels_to_last(node.result()->rank());
    std::vector<Node*> members;
    const auto add = [&](const Op& op, const Values& operands) {
      return members.emplace_back(graph_.add(op, operands, node.name()))->result();
    };
    const auto* op = node.as<Convolution>();
    const bool is_dense =
        op != nullptr && op->groups == 1 && !op->transposed && !is_depthwise(node);
    Values operands;
    for (Value* operand : node.operands()) {
      const bool is_weights = !operands.empty();
      const bool is_by_taps = is_weights && is_depthwise(node);
      const std::vector<int> order = is_by_taps ? taps_to_first(operand->rank()) : to_last;
      Value* moved =
          is_by_taps ? in_order(builder, operand, order) : channels_last(builder, operand);
      if (is_dense) moved = (is_weights ? with_even_channels : with_even_pixels)(builder, moved);
      operands.push_back(add(Transpose{inverse_permutation(order)}, {moved}));
    }
    Value* sums = add(Transpose{to_last}, {add(node.op(), operands)});
    return outline(graph_, kWindowFusion, members, {sums}, Captures::kScalarConstants)->result();
  }

  Graph& graph_;
  const Capabilities& capabilities_;
  absl::flat_hash_map<const Value*, Value*> twins_;   // Of the values that have moved.
  absl::flat_hash_map<const Value*, Value*> copies_;  // Of those that have not.
};

}  // namespace

void lay_channels_last(Graph& graph, PassContext& context) {
  ChannelMover mover(graph, context.capabilities);
  for (const Node* node : std::vector(graph.nodes())) mover.visit(*node);
}

}  // namespace fuseline
