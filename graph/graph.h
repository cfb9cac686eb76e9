#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "graph/op.h"

namespace fuseline {

// Short lists are inline, so that a node is one block of memory. Walks over a large graph are bound
// by cache misses.
using Users = absl::InlinedVector<Node*, 2>;

// A tensor in SSA form: an input of a graph, or a result of a node.
class Value {
 public:
  [[nodiscard]] const Type& type() const { return type_; }
  [[nodiscard]] ElementType element() const { return type_.element; }
  [[nodiscard]] const Shape& shape() const { return type_.shape; }
  [[nodiscard]] int rank() const { return type_.rank(); }

  // Null for an input of the graph.
  [[nodiscard]] Node* producer() const { return producer_; }
  // The position among the producer's results, or among the graph's inputs.
  [[nodiscard]] int index() const { return index_; }
  // Whether it is an input that `Graph::add_weight` made.
  [[nodiscard]] bool is_weight_input() const { return is_weight_input_; }
  // One entry for each use as an operand.
  [[nodiscard]] const Users& users() const { return users_; }
  [[nodiscard]] bool is_output() const { return output_uses_ > 0; }
  [[nodiscard]] bool is_used() const { return is_output() || !users_.empty(); }
  [[nodiscard]] bool has_one_use() const { return users_.size() + output_uses_ == 1; }

  // The producer's op as a `T`, or null.
  template <class T>
  [[nodiscard]] const T* defined_by() const;
  // An operand of the producer.
  [[nodiscard]] Value* source(int index = 0) const;

 private:
  friend class Graph;
  Value(Type type, Node* producer, int index)
      : type_(std::move(type)), producer_(producer), index_(index) {}

  Type type_;
  Node* producer_;
  int index_;
  int output_uses_ = 0;
  bool is_weight_input_ = false;
  Users users_;
};

Types types_of(const Values& values);

class Node {
 public:
  [[nodiscard]] const Op& op() const { return op_; }
  template <class T>
  [[nodiscard]] const T* as() const {
    return op_.as<T>();
  }

  // The name of the model's node that this one came from. It is for messages, and may repeat.
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const Values& operands() const { return operands_; }
  [[nodiscard]] Value* operand(int index) const { return operands_.at(index); }
  [[nodiscard]] const Values& results() const { return results_; }
  [[nodiscard]] Value* result(int index = 0) const { return results_.at(index); }
  [[nodiscard]] bool is_used() const;

 private:
  friend class Graph;
  Node(Op op, Values operands, std::string name)
      : op_(std::move(op)), operands_(std::move(operands)), name_(std::move(name)) {}

  Op op_;
  Values operands_;
  Values results_;
  absl::InlinedVector<Value, 1> storage_;  // Never grows.
  std::string name_;
  std::int64_t mark_ = 0;  // How far the latest `Graph::tidy` has got with it.
};

template <class T>
const T* Value::defined_by() const {
  return producer_ != nullptr ? producer_->as<T>() : nullptr;
}

inline Value* Value::source(int index) const { return producer_->operand(index); }

// A symbol that no input has. It takes the value of an int64 scalar that the graph computes, and
// the graph is right only if that is not negative.
struct ComputedSize {
  std::string symbol;
  Value* value;
};

// A function from tensors to tensors, without side effects.
//
// Edits only append nodes and redirect uses, so they invalidate no pointer. `tidy` then restores
// the order of execution and frees what is dead; outside a pass, a graph is always tidy.
class Graph {
 public:
  Value* add_input(std::string name, Type type);
  // An input of fixed shape that holds a model's parameter. Each call reads it where it lies.
  Value* add_weight(std::string name, Type type);
  void add_output(std::string name, Value* value);
  // Infers the result types; throws if the operands do not suit the op.
  Node* add(Op op, Values operands, std::string name = {});

  // `value` may depend on the sizes that were computed before, and on no later one. It counts as
  // an output, and in a tidy graph it comes before any node that uses the symbol.
  void add_computed_size(std::string symbol, Value* value);
  // Records that the graph is right only for sizes that make `size` zero or more.
  void assume_nonnegative(const Dim& size);

  // Redirects every use of `from`, outputs too, except the use by `except`. Types must be equal.
  void replace_uses(Value* from, Value* to, const Node* except = nullptr);
  // Removes that input, and gives its uses `value`.
  void replace_last_input(Value* value);
  void set_operand(Node* node, int index, Value* value);
  // Keeps the outputs at these positions, in this order.
  void keep_outputs(std::span<const int> positions);
  // If `node` is unused, drops its uses of its operands, and so on upward, so that counts of uses
  // stay exact between calls of `tidy`. A released node must not be used again.
  void release_if_unused(Node* node);
  // Frees dead nodes and orders the rest depth first from the outputs. Throws on a cycle.
  void tidy();

  // Copies the nodes of `other` into this graph, fed by `arguments`, and returns its outputs.
  Values inline_graph(const Graph& other, const Values& arguments);
  [[nodiscard]] Graph clone() const;

  [[nodiscard]] const Values& inputs() const { return inputs_; }
  [[nodiscard]] const Values& outputs() const { return outputs_; }
  [[nodiscard]] const std::vector<std::string>& input_names() const { return input_names_; }
  [[nodiscard]] const std::vector<std::string>& output_names() const { return output_names_; }
  [[nodiscard]] const std::vector<Dim>& assumptions() const { return assumptions_; }
  [[nodiscard]] const std::vector<ComputedSize>& computed_sizes() const { return computed_sizes_; }
  // Grows with every change to the nodes or the outputs.
  [[nodiscard]] std::int64_t edits() const { return edits_; }
  // `add` invalidates iterators, so a pass that edits walks a copy.
  [[nodiscard]] const std::vector<Node*>& nodes() const { return nodes_; }

 private:
  Values inputs_;
  Values outputs_;
  std::vector<std::string> input_names_;
  std::vector<std::string> output_names_;
  std::vector<Dim> assumptions_;
  std::vector<ComputedSize> computed_sizes_;
  std::vector<Node*> nodes_;
  std::vector<std::unique_ptr<Value>> input_storage_;
  std::vector<std::unique_ptr<Node>> node_storage_;
  std::int64_t edits_ = 0;
  std::int64_t edits_when_tidied_ = 0;
  std::int64_t last_mark_ = 0;
};

}  // namespace fuseline
