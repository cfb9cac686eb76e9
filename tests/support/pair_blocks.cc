#include "tests/support/pair_blocks.h"

#include "ops/contract.h"
#include "tools/conformance/inputs.h"

namespace fuseline {

PairBlocks::PairBlocks(const TriangleForm& form) : PairBlocks(form, form.type, Dim::symbol("n")) {}

PairBlocks::PairBlocks(const TriangleForm& form, ElementType type, const Dim& lines,
                       const Dim& batch)
    : form_(form) {
  const Dim n = Dim::symbol("n");
  graph_.add_input("x", {type, {batch, lines, n, form.width}});
  if (form.mask) graph_.add_input("mask", {*form.mask, {batch, lines, n}});
}

Value* PairBlocks::random(Extents shape, double scale) {
  return builder_.cast(
      builder_.constant(random_tensor(form_.type, std::move(shape), ++seed_, scale)),
      x()->element());
}

Values PairBlocks::layer_norms(Values xs) {
  const std::int64_t width = xs.front()->shape().back().constant();
  Value* scale = random({width}, 1);
  Value* bias = random({width}, 1);
  for (Value*& x : xs) {
    x = builder_.add(builder_.mul(builder_.emit(Normalize{1e-5F}, {x}), scale), bias);
  }
  return xs;
}

Value* PairBlocks::linear(Value* x, std::int64_t width, double scale) {
  const std::int64_t depth = x->shape().back().constant();
  Value* product = builder_.project(x, random({depth, width}, scale / std::sqrt(depth)));
  return form_.biases ? builder_.add(product, random({width}, scale)) : product;
}

Value* PairBlocks::gated_projection(Value* z, std::int64_t width) {
  Value* gate = builder_.pointwise(PointwiseKind::kSigmoid, {linear(z, width)});
  Value* gated = builder_.mul(linear(z, width, form_.weight_scale), gate);
  if (!form_.mask) return gated;
  Value* mask = graph_.inputs()[1];
  Shape shape = mask->shape();
  shape.emplace_back(1);
  return builder_.mul(gated, builder_.cast(builder_.reshape(mask, shape), z->element()));
}

Value* PairBlocks::contract(Value* a, Value* b) {
  if (!form_.by_matmul) {
    return builder_.emit(
        form_.incoming ? Contract{"bkic", "bkjc", "bijc"} : Contract{"bikc", "bjkc", "bijc"},
        {a, b});
  }
  const std::vector<int> straight = {0, 3, 1, 2};
  const std::vector<int> crossed = {0, 3, 2, 1};
  Value* product = builder_.emit(Contract{"bcik", "bckj", "bcij"},
                                 {builder_.transpose(a, form_.incoming ? crossed : straight),
                                  builder_.transpose(b, form_.incoming ? straight : crossed)});
  return builder_.transpose(product, {0, 2, 3, 1});
}

Value* PairBlocks::triangle(Value* lines, Value* pairs) {
  using enum TriangleForm::Projections;
  const std::int64_t hidden = form_.hidden;
  const Values normalized = layer_norms(lines == pairs ? Values{lines} : Values{lines, pairs});
  Value* z = normalized.front();
  Value* a = gated_projection(z, form_.projections == kSeparate ? hidden : 2 * hidden);
  Value* b = nullptr;
  if (form_.projections == kSeparate) {
    b = gated_projection(z, hidden);
  } else if (form_.projections == kHalves) {
    b = builder_.slice(a, 3, hidden, hidden);
    a = builder_.slice(a, 3, 0, hidden);
  } else {
    const Shape& rows = lines->shape();
    Value* both = builder_.reshape(a, {rows[0], rows[1], rows[2], hidden, 2});
    a = builder_.reshape(builder_.slice(both, 4, 0, 1), {rows[0], rows[1], rows[2], hidden});
    b = builder_.reshape(builder_.slice(both, 4, 1, 1), a->shape());
  }
  Value* t = layer_norm(contract(a, b));
  Value* gate = builder_.pointwise(
      PointwiseKind::kSigmoid, {linear(normalized.back(), form_.gate_last ? form_.width : hidden)});
  return form_.gate_last ? builder_.add(pairs, builder_.mul(linear(t, form_.width), gate))
                         : linear(builder_.mul(t, gate), form_.width);
}

Value* PairBlocks::attention(Value* x) {
  using enum ElementType;
  constexpr std::int64_t kHeadWidth = 32;
  const auto turned = [&](Value* pairs) {
    return form_.incoming ? builder_.transpose(pairs, {0, 2, 1, 3}) : pairs;
  };
  const Dim batch = x->shape()[0];
  const Dim n = x->shape()[1];
  const std::int64_t heads = form_.hidden / kHeadWidth;
  Value* z = layer_norm(turned(x));
  const auto project = [&] {
    return builder_.reshape(linear(z, form_.hidden, 0.5), {batch, n, n, heads, kHeadWidth});
  };
  Value* query = project();
  Value* scores = builder_.emit(Contract{"biqhd", "bikhd", "bihqk", kFloat32}, {query, project()});
  scores = builder_.div(scores, builder_.scalar(kFloat32, std::sqrt(kHeadWidth)));
  if (form_.mask) {
    Value* mask = turned(builder_.reshape(graph_.inputs()[1], {batch, n, n, 1}));
    mask = builder_.cast(builder_.reshape(mask, {batch, n, 1, 1, n}), kFloat32);
    scores = builder_.add(scores, builder_.mul(builder_.sub(mask, builder_.scalar(kFloat32, 1)),
                                               builder_.scalar(kFloat32, 1e9)));
  }
  Value* bias = builder_.transpose(linear(z, heads, 0.5), {0, 3, 1, 2});
  scores = builder_.add(scores,
                        builder_.cast(builder_.reshape(bias, {batch, 1, heads, n, n}), kFloat32));
  Value* weights = builder_.cast(builder_.emit(Softmax{}, {scores}), z->element());
  Value* mixed = builder_.emit(Contract{"bihqk", "bikhd", "biqhd"}, {weights, project()});
  Value* gate = builder_.pointwise(PointwiseKind::kSigmoid, {linear(z, form_.hidden)});
  mixed = builder_.mul(builder_.reshape(mixed, gate->shape()), gate);
  return builder_.add(x, turned(linear(mixed, form_.width, 4)));
}

Value* PairBlocks::transition(Value* x, PointwiseKind gate, std::int64_t hidden) {
  Value* z = layer_norm(x);
  Value* activation = builder_.pointwise(gate, {linear(z, hidden)});
  if (gate != PointwiseKind::kRelu) activation = builder_.mul(activation, linear(z, hidden));
  return builder_.add(x, linear(activation, form_.width));
}

Graph PairBlocks::finish(Value* y) {
  graph_.add_output("y", y);
  graph_.tidy();
  return std::move(graph_);
}

Graph triangle_graph(const TriangleForm& form) {
  PairBlocks blocks(form);
  return blocks.finish(blocks.triangle(blocks.x()));
}

Graph triangle_attention_graph(const TriangleForm& form) {
  PairBlocks blocks(form);
  return blocks.finish(blocks.attention(blocks.x()));
}

Graph transition_graph(const TriangleForm& form, PointwiseKind gate) {
  PairBlocks blocks(form);
  return blocks.finish(blocks.transition(blocks.x(), gate, form.hidden));
}

}  // namespace fuseline
