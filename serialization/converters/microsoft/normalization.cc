// LayerNorm and RMSNorm after a residual, or after a sum of embeddings.
#include <functional>

#include "serialization/converters/lowerings.h"
#include "serialization/converters/microsoft/microsoft.h"

namespace fuseline {
namespace {

float transformer_epsilon(const Conversion& node) { return node.real("epsilon", 1e-12F); }

// The standard op, with a scale and a bias that may be null.
Value* normalize_last_axis(Conversion& node, const char* op, Values inputs) {
  return lower_standard_op(node, op, std::move(inputs),
                           {{"epsilon", transformer_epsilon(node)}})[0];
}

// The statistics are for training, and ONNX Runtime leaves them unwritten.
Values convert_skip_layer_normalization(Conversion& node) {
  Value* sum = node.add(add_optional(node, node.input(0), 4), node.input(1));
  return {
      normalize_last_axis(node, "LayerNormalization", {sum, node.input(2), node.optional_input(3)}),
      nullptr, nullptr, sum};
}

Values convert_skip_rms_normalization(Conversion& node) {
  Value* sum = node.add(add_optional(node, node.input(0), 3), node.input(1));
  return {normalize_last_axis(node, "RMSNormalization", {sum, node.input(2)}), nullptr, nullptr,
          sum};
}

// Both forms of the op start with these inputs.
struct EmbeddingInput {
  enum : std::uint8_t {
    kWordIds,
    kSegmentIds,
    kWords,
    kPositions,
    kSegments,
    kScale,
    kBias,
    kMask
  };
};

// `decode` is given an input's index and rows of it. The second result counts each mask's ones.
Values embed_and_normalize(Conversion& node, Value* positions,
                           const std::function<Value*(int, Value*)>& decode) {
  Value* words = node.input(EmbeddingInput::kWordIds);
  require_rank(words, 2, 2);
  const auto embed = [&](int table, Value* ids) {
    return decode(table, ids != nullptr ? lower_take(node, node.input(table), ids, 0)
                                        : node.slice(node.input(table), 0, 0, words->shape()[1]));
  };
  Value* sum =
      node.add(embed(EmbeddingInput::kWords, words), embed(EmbeddingInput::kPositions, positions));
  if (Value* segments = node.optional_input(EmbeddingInput::kSegmentIds)) {
    sum = node.add(sum, embed(EmbeddingInput::kSegments, segments));
  }
  Value* lengths = node.filled(ElementType::kInt32, {words->shape()[0]}, 0);
  if (Value* mask = node.optional_input(EmbeddingInput::kMask)) {
    require_rank(mask, 2, 2);
    Value* ones = node.cast(node.equal(mask, node.number(mask, 1)), ElementType::kInt32);
    lengths = node.remove_axis(node.reduce(ReduceKind::kSum, ones, {1}), 1);
  }
  const auto whole = [&](int input) { return decode(input, node.input(input)); };
  return {normalize_last_axis(node, "LayerNormalization",
                              {sum, whole(EmbeddingInput::kScale), whole(EmbeddingInput::kBias)}),
          lengths, sum};
}

Values convert_embed_layer_normalization(Conversion& node) {
  return embed_and_normalize(node, node.optional_input(8), [](int, Value* rows) { return rows; });
}

// After the mask come the five scales, and then the five zero points.
Values convert_quantized_embed_layer_normalization(Conversion& node) {
  return embed_and_normalize(node, nullptr, [&](int input, Value* rows) {
    return lower_standard_op(node, "DequantizeLinear",
                             {rows, node.input(input + 6), node.input(input + 11)})[0];
  });
}

}  // namespace

OpFamily microsoft_normalization_ops() {
  constexpr const char* kLimit = "no mean or inv_std_var output";
  return {
      {"EmbedLayerNormalization", convert_embed_layer_normalization, 9, "epsilon mask_index_type"},
      {"QEmbedLayerNormalization", convert_quantized_embed_layer_normalization, 18,
       "epsilon mask_index_type"},
      {"SkipLayerNormalization", convert_skip_layer_normalization, 5, "epsilon", kLimit},
      {"SkipSimplifiedLayerNormalization", convert_skip_rms_normalization, 4, "epsilon", kLimit},
  };
}

}  // namespace fuseline
