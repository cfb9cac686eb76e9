// Products, LSTMs and embeddings whose weights are quantized.
#include <algorithm>
#include <bit>

#include "graph/host_tensor.h"
#include "ops/shared_copy.h"
#include "serialization/converters/lowerings.h"
#include "serialization/converters/microsoft/microsoft.h"

namespace fuseline {
namespace {

Values convert_matmul_integer_to_float(Conversion& node) {
  Value* y =
      lower_scaled_integer_matmul(node, {node.input(0), node.input(2), node.optional_input(4)},
                                  {node.input(1), node.input(3), node.optional_input(5)});
  return {add_optional(node, y, 6)};
}

Values convert_dynamic_quantize_matmul(Conversion& node) {
  const Values a = lower_standard_op(node, "DynamicQuantizeLinear", {node.input(0)});
  Value* y = lower_scaled_integer_matmul(node, {a[0], a[1], a[2]},
                                         {node.input(1), node.input(2), node.optional_input(3)});
  return {add_optional(node, y, 4)};
}

// From [directions, inputs, gates], with a scale for each direction or for each of its gates.
Value* dequantized_gate_weights(Conversion& node, int steps, int scale) {
  require_rank(node.input(steps), 3, 3);
  const auto spread = [&](int input) {
    Value* x = node.cast(node.input(input), ElementType::kFloat32);
    require_rank(x, 1, 2);
    return x->rank() == 1 ? node.along(x, 0, 3) : node.insert_axis(x, 2);
  };
  Value* weights = node.cast(node.transpose(node.input(steps), {0, 2, 1}), ElementType::kFloat32);
  return node.mul(node.sub(weights, spread(scale + 1)), spread(scale));
}

template <class T>
void copy_attributes(const Conversion& node, std::initializer_list<const char*> names,
                     OnnxAttributes& copies) {
  for (const char* name : names) {
    if (std::optional<T> value = node.find<T>(name)) copies[name] = *std::move(value);
  }
}

// The inputs and states stay as they are, where ONNX Runtime rounds them to bytes for speed.
Values convert_dynamic_quantize_lstm(Conversion& node) {
  Values inputs = node.inputs();
  inputs.resize(8);
  inputs[1] = dequantized_gate_weights(node, 1, 8);
  inputs[2] = dequantized_gate_weights(node, 2, 10);
  OnnxAttributes attributes;
  copy_attributes<std::int64_t>(node, {"hidden_size", "input_forget"}, attributes);
  copy_attributes<float>(node, {"clip"}, attributes);
  copy_attributes<std::string>(node, {"direction"}, attributes);
  copy_attributes<std::vector<float>>(node, {"activation_alpha", "activation_beta"}, attributes);
  copy_attributes<std::vector<std::string>>(node, {"activations"}, attributes);
  return lower_standard_op(node, "LSTM", std::move(inputs), std::move(attributes));
}

std::int64_t packed_bits(const Conversion& node) {
  const std::int64_t bits = node.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) unsupported(bits, " bits are not supported");
  return bits;
}

// The constant inputs of a MatMulNBits. Each row has blocks of steps, with a scale and a zero point
// for each block. Narrow integers are packed from a byte's low bits up, and rows start on bytes.
class BlockQuantizedRows {
 public:
  explicit BlockQuantizedRows(const Conversion& node)
      : rows_(node.required<std::int64_t>("N")),
        columns_(node.required<std::int64_t>("K")),
        block_(node.required<std::int64_t>("block_size")),
        bits_(packed_bits(node)) {
    if (rows_ < 1 || columns_ < 1 || block_ < 16 || !std::has_single_bit<std::uint64_t>(block_)) {
      invalid("N, K or block_size is not possible");
    }
    blocks_ = (columns_ - 1) / block_ + 1;
    steps_ = read(node, 1, "B", Dim(rows_) * blocks_ * (block_ / 8) * bits_);
    if (steps_.type() != ElementType::kUInt8) invalid("B must be uint8");
    scales_ = reals_of(read(node, 2, "scales", Dim(rows_) * blocks_));
    read_zero_points(node);
    read_blocks_of_columns(node);
  }

  // [N, K]
  [[nodiscard]] Tensor dequantized(ElementType type) const {
    const Tensor weights = host_tensor(type, {rows_, columns_});
    for (std::int64_t row = 0; row < rows_; ++row) {
      for (std::int64_t column = 0; column < columns_; ++column) {
        const std::int64_t block = row * blocks_ + block_of_column_[column];
        const double step = unpacked(steps_, row * blocks_ * block_ + column);
        set_real(weights, row * columns_ + column, (step - zero_points_[block]) * scales_[block]);
      }
    }
    return weights;
  }

 private:
  static Tensor read(const Conversion& node, int input, const char* name, const Dim& count) {
    Tensor tensor = node.known(node.input(input));
    if (count != tensor.size()) {
      invalid(name, " has ", tensor.size(), " elements, but must have ", count.to_string());
    }
    return tensor;
  }

  [[nodiscard]] double unpacked(const Tensor& bytes, std::int64_t index) const {
    const unsigned byte = static_cast<const std::uint8_t*>(bytes.data())[index * bits_ / 8];
    return (byte >> (index * bits_ % 8)) & ((1U << bits_) - 1);
  }

  void read_zero_points(const Conversion& node) {
    const Value* given = node.optional_input(3);
    if (given == nullptr) {
      zero_points_.assign(scales_.size(), 1 << (bits_ - 1));
    } else if (given->element() != ElementType::kUInt8) {
      zero_points_ = reals_of(read(node, 3, "zero_points", std::ssize(scales_)));
    } else {
      const std::int64_t pitch = round_up(blocks_, 8 / bits_);
      const Tensor bytes = read(node, 3, "zero_points", rows_ * (pitch * bits_ / 8));
      for (std::int64_t i = 0; i < std::ssize(scales_); ++i) {
        zero_points_.push_back(unpacked(bytes, i / blocks_ * pitch + i % blocks_));
      }
    }
  }

  void read_blocks_of_columns(const Conversion& node) {
    Value* given = node.optional_input(4);
    if (given == nullptr) {
      for (std::int64_t i = 0; i < columns_; ++i) block_of_column_.push_back(i / block_);
      return;
    }
    block_of_column_ = node.known_integers(given);
    const auto is_block = [&](std::int64_t block) { return block >= 0 && block < blocks_; };
    if (std::ssize(block_of_column_) < columns_ ||
        !std::ranges::all_of(block_of_column_, is_block)) {
      invalid("g_idx does not name a block for each of the ", columns_, " columns");
    }
  }

  const std::int64_t rows_;
  const std::int64_t columns_;
  const std::int64_t block_;
  const std::int64_t bits_;
  std::int64_t blocks_ = 0;  // In a row.
  Tensor steps_;
  std::vector<double> scales_;
  std::vector<double> zero_points_;
  Extents block_of_column_;
};

// The input keeps its own type, which is at least as exact as any accuracy_level asks.
Values convert_matmul_n_bits(Conversion& node) {
  refuse_flag(node, "weight_prepacked");
  Value* x = node.input(0);
  require_real(x->type());
  Value* rows = node.constant(shared_copy(BlockQuantizedRows(node).dequantized(x->element())));
  return {add_optional(node, node.project(x, node.move_axis(rows, 1, 0)), 5)};
}

// The narrow integers along the last axis of `bytes`, as float32.
Value* unpack_last_axis(Conversion& node, Value* bytes, std::int64_t bits) {
  if (bytes->element() != ElementType::kUInt8) invalid("packed integers must be uint8");
  Shape shape = bytes->shape();
  shape.back() = shape.back() * (8 / bits);
  Value* shifts = node.cast(node.mul(node.iota(8 / bits), node.size(bits)), ElementType::kUInt8);
  Value* shifted =
      node.pointwise(PointwiseKind::kShiftRight, {node.insert_axis(bytes, bytes->rank()), shifts});
  Value* steps =
      node.pointwise(PointwiseKind::kAnd, {shifted, node.number(bytes, (1 << bits) - 1)});
  return node.cast(node.reshape(steps, shape), ElementType::kFloat32);
}

// Rows that are packed as MatMulNBits has them. Only those that are taken are unpacked.
Values convert_gather_block_quantized(Conversion& node) {
  const int rank = node.input(0)->rank();
  require_rank(node.input(0), 2);
  require_rank(node.input(2), rank, rank);
  if (resolve_axis(node.integer("gather_axis", 0), rank) != 0 ||
      resolve_axis(node.integer("quantize_axis", 1), rank) != rank - 1) {
    unsupported("only the first axis can be gathered, and only the last quantized");
  }
  const std::int64_t bits = packed_bits(node);
  const std::int64_t block = node.integer("block_size", 128);
  if (block < 1) invalid("block_size must be positive");
  const auto taken = [&](int input) {
    return lower_take(node, node.input(input), node.input(1), 0);
  };
  Value* steps = unpack_last_axis(node, taken(0), bits);
  const int last = steps->rank() - 1;
  const auto spread = [&](Value* x) {
    return node.slice(lower_repeat(node, x, last, block), last, 0, steps->shape().back());
  };
  Value* zero_point = node.optional_input(3) != nullptr
                          ? spread(unpack_last_axis(node, taken(3), bits))
                          : node.number(steps, 1 << (bits - 1));
  Value* scale = spread(node.cast(taken(2), ElementType::kFloat32));
  return {node.cast(node.mul(node.sub(steps, zero_point), scale), node.input(2)->element())};
}

}  // namespace

Value* lower_scaled_integer_matmul(Conversion& node, const QuantizedMatrix& a,
                                   const QuantizedMatrix& b) {
  Value* sums =
      lower_standard_op(node, "MatMulInteger", {a.steps, b.steps, a.zero_point, b.zero_point})[0];
  const auto factor = [&](Value* scale) {
    return node.widened(element_count(scale->shape()) == 1 ? node.reshape(scale, {}) : scale);
  };
  Value* unit = node.mul(factor(a.scale), factor(b.scale));
  return node.cast(node.mul(node.cast(sums, unit->element()), unit), a.scale->element());
}

OpFamily microsoft_quantized_ops() {
  return {
      {"DynamicQuantizeLSTM", convert_dynamic_quantize_lstm, 12,
       "activation_alpha activation_beta activations clip direction hidden_size input_forget"},
      {"DynamicQuantizeMatMul", convert_dynamic_quantize_matmul, 5},
      {"GatherBlockQuantized", convert_gather_block_quantized, 4,
       "bits block_size gather_axis quantize_axis",
       "uint8 data, gathered along its first axis and quantized along its last"},
      {"MatMulIntegerToFloat", convert_matmul_integer_to_float, 7},
      {"MatMulNBits", convert_matmul_n_bits, 6,
       "K N accuracy_level bits block_size weight_prepacked",
       "constant weights of 2, 4 or 8 bits, not prepacked"},
  };
}

}  // namespace fuseline
