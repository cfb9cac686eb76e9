// What a converter, which lowers one ONNX op onto the IR, works with.
//
// To add an op, write its converter in its family's file under converters/, and give it a row in
// the table that ends that file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ops/builder.h"
#include "serialization/import/import_limits.h"
#include "serialization/onnx/onnx_model.h"

namespace fuseline {

class Scope;

// One ONNX node, and the builder that its IR nodes are added through. Errors need not name the
// node: the importer does.
class Conversion : public Builder {
 public:
  Conversion(Scope& scope, const OnnxNode& node, Values inputs);

  [[nodiscard]] const std::string& op() const { return node_.op; }
  [[nodiscard]] int opset() const;
  [[nodiscard]] Scope& scope() const { return scope_; }

  // One that is left out is null.
  [[nodiscard]] const Values& inputs() const { return inputs_; }
  [[nodiscard]] Value* input(int index) const;
  [[nodiscard]] Value* optional_input(int index) const;
  // The inputs from this one on, none of which may be left out.
  [[nodiscard]] Values inputs_from(int first) const;
  [[nodiscard]] int output_count() const { return static_cast<int>(node_.outputs.size()); }
  [[nodiscard]] bool wants_output(int index) const;

  // The contents of a value that decides the graph's structure. Where they depend on the sizes or
  // the data of the model's inputs, these throw what makes the import start again with such facts.
  [[nodiscard]] Tensor known(Value* value) const;
  [[nodiscard]] Extents known_integers(Value* value) const;
  [[nodiscard]] double known_scalar(Value* value) const;
  // Of integers, which may stay symbolic. Those that only the data can tell become symbols too.
  [[nodiscard]] Shape known_sizes(Value* value) const;
  [[nodiscard]] Dim known_size(Value* value) const;

  // `T` is an alternative of OnnxAttribute. An attribute of another type is an error.
  template <class T>
  [[nodiscard]] std::optional<T> find(const std::string& name) const {
    const OnnxAttribute* attribute = find_attribute(name);
    if (attribute == nullptr) return std::nullopt;
    if (const T* value = std::get_if<T>(attribute)) return *value;
    invalid("attribute '", name, "' has the wrong type");
  }
  template <class T>
  [[nodiscard]] T required(const std::string& name) const {
    if (std::optional<T> value = find<T>(name)) return *std::move(value);
    invalid("attribute '", name, "' is missing");
  }
  [[nodiscard]] std::int64_t integer(const std::string& name, std::int64_t fallback) const;
  [[nodiscard]] bool flag(const std::string& name, bool fallback = false) const;
  [[nodiscard]] float real(const std::string& name, float fallback) const;
  [[nodiscard]] std::string text(const std::string& name, const std::string& fallback) const;
  // A list that older opsets give as an attribute and newer ones as an input.
  [[nodiscard]] std::optional<Shape> list(const std::string& name, int input_index) const;
  // The list "axes": distinct, and counted from the start.
  [[nodiscard]] std::optional<std::vector<int>> axes(int input_index, int rank) const;

  // A scalar with the element type of `like`.
  Value* number(const Value* like, double value) { return scalar(like->element(), value); }
  Value* filled(ElementType type, Shape shape, double value);
  // A 16-bit real as float32, so that a formula of several steps rounds only once.
  Value* widened(Value* x);
  Value* unary(PointwiseKind kind, Value* x) { return pointwise(kind, {x}); }
  Value* less(Value* a, Value* b) { return pointwise(PointwiseKind::kLess, {a, b}); }
  Value* equal(Value* a, Value* b) { return pointwise(PointwiseKind::kEqual, {a, b}); }
  Value* select(Value* condition, Value* a, Value* b);
  Value* clamp(Value* x, double lowest, double highest);
  // 0, 1, ... along `axis` of an int64 tensor whose other axes have size 1.
  Value* iota(const Dim& size, int axis = 0, int rank = 1);
  // The vector `x` along `axis` of a tensor whose other axes have size 1.
  Value* along(Value* x, int axis, int rank);
  Value* insert_axis(Value* x, int axis);
  // The axis must have size 1.
  Value* remove_axis(Value* x, int axis);
  // Like `transpose`, but a large weight is left as it lies, for a product to read it so.
  Value* reorder_axes(Value* x, std::vector<int> permutation);
  Value* move_axis(Value* x, int from, int to);
  Value* reverse(Value* x, int axis);

 private:
  [[nodiscard]] const OnnxAttribute* find_attribute(const std::string& name) const;

  Scope& scope_;
  const OnnxNode& node_;
  Values inputs_;
};

// Returns the node's outputs in order. Those that are not wanted may be null or missing.
using Converter = Values (*)(Conversion& node);

// An axis that may count from the end, as one that counts from the start.
int resolve_axis(std::int64_t axis, int rank);
// The product of the sizes of axes first, ..., end - 1.
Dim size_between(const Value* x, int first, int end);
std::vector<int> axes_between(int first, int end);
void require_rank(const Value* x, int least, int most = kMostAxes);

}  // namespace fuseline
