#include "tests/support/msa_blocks.h"

#include "ops/contract.h"
#include "tests/support/pair_blocks.h"

namespace fuseline {

Graph outer_product_mean_graph(const OuterProductForm& form) {
  using enum PointwiseKind;
  const ElementType wide = form.is_mixed ? ElementType::kFloat32 : form.type;
  PairBlocks blocks({.type = form.type, .mask = ElementType::kBool, .biases = true}, form.type,
                    Dim::symbol("m"));
  Builder& builder = blocks.builder();
  const Dim batch = blocks.x()->shape()[0];
  const Dim m = blocks.x()->shape()[1];
  const Dim n = blocks.x()->shape()[2];
  Value* mask = builder.cast(builder.reshape(builder.graph().inputs()[1], {batch, m, n, 1}), wide);
  Value* z = blocks.layer_norm(blocks.x());
  const auto side = [&](std::int64_t width) {
    Value* masked = builder.mul(blocks.linear(z, width), builder.cast(mask, form.type));
    return form.is_transposed ? builder.transpose(masked, {0, 2, 1, 3}) : masked;
  };
  Value* lhs = side(form.lhs_width);
  Value* rhs = side(form.rhs_width);
  Value* outer = form.is_transposed ? builder.emit(Contract{"bjsd", "bisc", "bijcd"}, {rhs, lhs})
                                    : builder.emit(Contract{"bsic", "bsjd", "bijcd"}, {lhs, rhs});
  outer = builder.reshape(outer, {batch, n, n, form.lhs_width * form.rhs_width});

  Value* both = builder.mul(mask, builder.reshape(mask, {batch, m, 1, n}));
  Value* count = builder.reshape(builder.reduce(ReduceKind::kSum, both, {1}), {batch, n, n, 1});
  Value* mean = builder.div(builder.cast(outer, wide),
                            builder.pointwise(kMax, {count, builder.scalar(wide, 1)}));
  Value* update = blocks.linear(builder.cast(mean, form.type), form.channels);
  if (!form.is_mixed) return blocks.finish(update);
  Value* pairs = builder.graph().add_input("pairs", {wide, update->shape()});
  return blocks.finish(builder.cast(builder.add(pairs, builder.cast(update, wide)), form.type));
}

Graph pair_weighted_averaging_graph(const AveragingForm& form) {
  PairBlocks blocks({.type = form.type, .width = form.width, .mask = std::nullopt}, form.type,
                    Dim::symbol("m"), form.batch);
  Builder& builder = blocks.builder();
  const Dim m = blocks.x()->shape()[1];
  const Dim n = blocks.x()->shape()[2];
  Value* pairs = builder.graph().add_input("pairs", {form.type, {form.batch, n, n, 32}});
  Value* logits = blocks.linear(blocks.layer_norm(pairs), form.heads);
  Value* weights = builder.emit(Softmax{}, {builder.transpose(logits, {0, 3, 1, 2})});

  const std::int64_t hidden = form.heads * form.head_width;
  Value* z = blocks.layer_norm(blocks.x());
  Value* values =
      builder.reshape(blocks.linear(z, hidden), {form.batch, m, n, form.heads, form.head_width});
  Value* means = builder.emit(Contract{"bhij", "bsjhd", "bsihd"}, {weights, values});
  Value* gate = builder.pointwise(PointwiseKind::kSigmoid, {blocks.linear(z, hidden)});
  Value* gated = builder.mul(builder.reshape(means, gate->shape()), gate);
  return blocks.finish(form.has_output_projection
                           ? builder.add(blocks.x(), blocks.linear(gated, form.width, 4))
                           : gated);
}

}  // namespace fuseline
