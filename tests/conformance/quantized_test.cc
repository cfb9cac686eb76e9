// Products and convolutions of bytes are exact over the whole range of their operands.
#include <random>

#include "fuseline/graph_builder.h"
#include "graph/host_tensor.h"
#include "runtime/engine.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

using enum ElementType;

enum class Bytes : std::uint8_t { kUniform, kNearLargest, kSevenBits };

struct ByteOperand {
  ElementType type;
  Extents shape;
  std::optional<Extents> zero_point;  // Its shape.
  bool is_constant = false;
};

// An integer op, and beside it the op on centred float64 values that defines it.
class QuantizedCase {
 public:
  explicit QuantizedCase(Bytes bytes = Bytes::kUniform) : bytes_(bytes) {}

  void expect_exact(const char* op, const char* real_op, const std::array<ByteOperand, 2>& operands,
                    const std::vector<GraphBuilder::Attribute>& attributes = {}) {
    std::vector<GraphBuilder::Value> given(4);
    std::vector<GraphBuilder::Value> centered;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const auto& [type, shape, zero_point, is_constant] = operands[i];
      given[i] = add(draw(type, shape, bytes_), is_constant);
      centered.push_back(as_real(given[i]));
      if (!zero_point) continue;
      given[i + 2] = add(draw(type, *zero_point, Bytes::kUniform), is_constant);
      // A vector runs along the first axis of a left matrix or of filters.
      const bool leads = zero_point->size() == 1 && (i == 0 || shape.size() == 4);
      Extents spread(shape.size(), 1);
      spread[0] = -1;
      const auto offset = as_real(given[i + 2]);
      centered[i] = graph_.node(
          "Sub", {centered[i],
                  leads ? graph_.node("Reshape", {offset, graph_.integers(spread)}) : offset});
    }
    GraphBuilder::Value exact = graph_.node(op, given, attributes);
    graph_.output("y", exact);
    const GraphSource source = source_of(value_or_throw(graph_.build()));
    graph_.output("defined",
                  graph_.node("CastLike", {graph_.node(real_op, centered, attributes), exact}));
    Engine reference(source_of(value_or_throw(graph_.build())), CheckOptions().baseline);
    const DataSet data = {op, inputs_, {{"y", reference.run(inputs_).at("defined")}}};
    expect_passed(check_case(source, {&data, 1}, configurations_of_test()));
  }

 private:
  Tensor draw(ElementType type, const Extents& shape, Bytes bytes) {
    const Tensor tensor = host_tensor(type, shape);
    // The weights of a model with a reduced range, which lie at either end of it.
    const bool is_reduced = bytes == Bytes::kSevenBits && type == kInt8;
    const std::int64_t largest = is_reduced ? 64 : type == kInt8 ? 127 : 255;
    const std::uint64_t spread = bytes == Bytes::kUniform ? 256 : is_reduced ? 2 : 3;
    for (std::int64_t i = 0; i < tensor.size(); ++i) {
      set_integer(tensor, i,
                  largest - static_cast<std::int64_t>(random_() % spread) * (is_reduced ? 128 : 1));
    }
    return tensor;
  }

  GraphBuilder::Value add(const Tensor& tensor, bool is_constant) {
    if (is_constant) return graph_.constant(tensor);
    const std::string name = absl::StrCat("x", inputs_.size());
    inputs_[name] = tensor;
    return graph_.input(name, tensor.type(), {tensor.shape().begin(), tensor.shape().end()});
  }

  GraphBuilder::Value as_real(const GraphBuilder::Value& x) {
    constexpr int kOnnxDouble = 11;
    return graph_.node("Cast", {x}, {{"to", kOnnxDouble}});
  }

  Bytes bytes_;
  std::mt19937_64 random_{1};  // NOLINT(cert-msc*): the test repeats.
  GraphBuilder graph_;
  Tensors inputs_;
};

void expect_exact_matmul(const ByteOperand& a, const ByteOperand& b,
                         Bytes bytes = Bytes::kUniform) {
  QuantizedCase(bytes).expect_exact("MatMulInteger", "MatMul", {a, b});
}

const Extents kScalar = {};

CONFORMANCE_TEST(Quantized, MatmulsOfEachSignAndZeroPoint) {
  expect_exact_matmul({kUInt8, {2, 9, 71}, kScalar}, {kInt8, {71, 35}, {}, true});
  expect_exact_matmul({kUInt8, {9, 70}, Extents{9}}, {kUInt8, {70, 35}, Extents{35}, true});
  expect_exact_matmul({kInt8, {2, 1, 7, 33}}, {kUInt8, {3, 33, 17}, kScalar});
  expect_exact_matmul({kInt8, {5, 33}, kScalar, true}, {kInt8, {33, 17}, kScalar});
}

// On a GPU these take the tensor cores: with ragged tiles, any alignment, and a depth in parts.
CONFORMANCE_TEST(Quantized, MatmulsOfSeveralTiles) {
  expect_exact_matmul({kInt8, {133, 200}}, {kInt8, {200, 140}});
  expect_exact_matmul({kUInt8, {3, 37, 67}, kScalar}, {kInt8, {3, 67, 131}, {}, true});
  expect_exact_matmul({kInt8, {2, 5, 1100}}, {kUInt8, {1100, 68}, kScalar});
}

CONFORMANCE_TEST(Quantized, MatmulsOfVectors) {
  expect_exact_matmul({kUInt8, {33}, kScalar}, {kUInt8, {2, 33, 5}, kScalar});
  expect_exact_matmul({kUInt8, {2, 5, 33}, kScalar}, {kInt8, {33}, kScalar, true});
  expect_exact_matmul({kUInt8, {33}, kScalar}, {kUInt8, {33}, kScalar});
}

// Two such products pass 16 bits, and their sums pass what float32 holds.
CONFORMANCE_TEST(Quantized, MatmulsOfTheLargestValues) {
  expect_exact_matmul({kUInt8, {19, 4501}}, {kInt8, {4501, 37}, {}, true}, Bytes::kNearLargest);
  expect_exact_matmul({kUInt8, {1, 4501}}, {kUInt8, {4501, 37}}, Bytes::kNearLargest);
}

// Two such products just fit 16 bits.
CONFORMANCE_TEST(Quantized, MatmulsOfSevenBitWeights) {
  expect_exact_matmul({kUInt8, {7, 2051}, kScalar}, {kInt8, {2051, 37}, {}, true},
                      Bytes::kSevenBits);
  expect_exact_matmul({kUInt8, {1, 6}}, {kInt8, {6, 3}, {}, true}, Bytes::kSevenBits);
}

CONFORMANCE_TEST(Quantized, ConvolutionsOfManyFilters) {
  QuantizedCase().expect_exact(
      "ConvInteger", "Conv",
      {{{kUInt8, {2, 33, 5, 6}, kScalar}, {kUInt8, {65, 33, 3, 2}, Extents{65}, true}}},
      {{"pads", {1, 0, 2, 1}}, {"strides", {2, 1}}, {"dilations", {1, 2}}});
  QuantizedCase().expect_exact("ConvInteger", "Conv",
                               {{{kInt8, {1, 130, 9}, kScalar}, {kInt8, {64, 130, 1}, {}, true}}});
  QuantizedCase(Bytes::kNearLargest)
      .expect_exact("ConvInteger", "Conv",
                    {{{kUInt8, {1, 75, 3, 3}}, {kInt8, {64, 75, 3, 3}, {}, true}}},
                    {{"pads", {1, 1, 1, 1}}});
}

// On a GPU these take the tensor cores, or cuDNN, with sums near the most that float32 holds.
CONFORMANCE_TEST(Quantized, LargeConvolutions) {
  for (const int groups : {1, 2}) {
    QuantizedCase(Bytes::kNearLargest)
        .expect_exact("ConvInteger", "Conv",
                      {{{kUInt8, {1, 28 * groups, 34, 34}}, {kUInt8, {32, 28, 3, 3}, {}, true}}},
                      {{"pads", {1, 1, 1, 1}}, {"group", groups}});
  }
  QuantizedCase().expect_exact(
      "ConvInteger", "Conv",
      {{{kUInt8, {2, 256, 24, 24}, kScalar}, {kInt8, {32, 256, 1, 1}, kScalar, true}}});
}

CONFORMANCE_TEST(Quantized, Convolutions) {
  const auto expect_exact = [](const ByteOperand& x, const ByteOperand& w, int groups,
                               Bytes bytes) {
    QuantizedCase(bytes).expect_exact("ConvInteger", "Conv", {x, w},
                                      {{"pads", {1, 1, 1, 1}}, {"group", groups}});
  };
  expect_exact({kUInt8, {2, 6, 7, 5}, kScalar}, {kUInt8, {6, 1, 3, 3}, Extents{6}, true}, 6,
               Bytes::kUniform);
  expect_exact({kUInt8, {1, 150, 4, 5}}, {kInt8, {4, 75, 3, 3}, {}, true}, 2, Bytes::kNearLargest);
  expect_exact({kUInt8, {1, 1, 24, 23}, kScalar}, {kUInt8, {2, 1, 21, 21}}, 1, Bytes::kNearLargest);
}

}  // namespace
}  // namespace fuseline
