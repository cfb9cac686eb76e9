#pragma once

#include <concepts>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "graph/type.h"

namespace fuseline {

class Builder;
class Graph;
class Node;
class RangeFinder;
class Value;

using Values = absl::InlinedVector<Value*, 2>;

// One reference evaluation. All tensors are on the host; the results are allocated, to be filled.
struct Evaluation {
  std::span<const Tensor> operands;
  std::span<const Tensor> results;
  const Sizes& sizes;
};

// What passes and back ends ask of an op that they do not know by name.
struct OpTraits {
  // Each element of the result follows from the operands' elements at the same index.
  bool is_elementwise = false;
  // Each element of the result is one of an operand, and sizes alone decide which.
  bool only_moves = false;
  // Its work can be far more than its tensors suggest, so constant folding leaves it to back ends.
  bool is_costly = false;
};

// A guess that each channel of a value lies about `spread` from `center`. Both are float32 weights.
// Null stands for zero, and two nulls for no guess.
struct Range {
  Value* center = nullptr;
  Value* spread = nullptr;
};

// An op is a small value struct with:
//   name()         what it is called;
//   infer(types)   its result types, or an exception that says what is wrong with the operands;
//   evaluate(e)    its plain definition, which every back end is tested against;
// and with those of these that apply to it:
//   attributes()   all of them as text, so that equal text means an equal op;
//   regions()      the graphs nested in it, which see only their own inputs;
//   kTraits        its OpTraits;
//   range(n, f)    the Range of its result at node `n`, by which precision passes choose scales;
//   expand(b, x)   its results for the operands `x`, built from simpler ops. That is how it is
//                  exported, and how it runs on a back end that has no kernel for it.
template <class T>
concept OpDefinition = requires(const T op, const Types& types, const Evaluation& evaluation) {
  { op.name() } -> std::convertible_to<std::string>;
  { op.infer(types) } -> std::same_as<Types>;
  op.evaluate(evaluation);
};

// Any op, immutable and cheap to copy.
class Op {
 public:
  template <OpDefinition T>
    requires(!std::same_as<T, Op>)
  Op(T op)  // NOLINT(google-explicit-constructor)
      : self_(std::make_shared<const Holder<T>>(std::move(op))) {}

  [[nodiscard]] std::string name() const { return self_->name(); }
  [[nodiscard]] std::string attributes() const { return self_->attributes(); }
  [[nodiscard]] Types infer(const Types& operands) const { return self_->infer(operands); }
  void evaluate(const Evaluation& evaluation) const { self_->evaluate(evaluation); }
  [[nodiscard]] std::vector<const Graph*> regions() const { return self_->regions(); }
  [[nodiscard]] const OpTraits& traits() const { return self_->traits; }
  Range range(const Node& node, RangeFinder& finder) const { return self_->range(node, finder); }
  [[nodiscard]] bool has_expansion() const { return self_->has_expansion; }
  Values expand(Builder& builder, const Values& operands) const {
    return self_->expand(builder, operands);
  }

  // The op as a `T`, or null if it is another one.
  template <class T>
  [[nodiscard]] const T* as() const {
    const Interface& self = *self_;
    return typeid(self) == typeid(Holder<T>) ? &static_cast<const Holder<T>&>(self).op : nullptr;
  }

 private:
  struct Interface {
    virtual ~Interface() = default;
    [[nodiscard]] virtual std::string name() const = 0;
    [[nodiscard]] virtual std::string attributes() const = 0;
    [[nodiscard]] virtual Types infer(const Types& operands) const = 0;
    virtual void evaluate(const Evaluation& evaluation) const = 0;
    [[nodiscard]] virtual std::vector<const Graph*> regions() const = 0;
    virtual Range range(const Node& node, RangeFinder& finder) const = 0;
    virtual Values expand(Builder& builder, const Values& operands) const = 0;

    OpTraits traits;
    bool has_expansion = false;
  };

  template <class T>
  struct Holder final : Interface {
    explicit Holder(T definition) : op(std::move(definition)) {
      if constexpr (requires { T::kTraits; }) traits = T::kTraits;
      has_expansion = requires { &T::expand; };
    }

    [[nodiscard]] std::string name() const override { return op.name(); }
    [[nodiscard]] std::string attributes() const override {
      if constexpr (requires { op.attributes(); }) return op.attributes();
      return {};
    }
    [[nodiscard]] Types infer(const Types& operands) const override { return op.infer(operands); }
    void evaluate(const Evaluation& evaluation) const override { op.evaluate(evaluation); }
    [[nodiscard]] std::vector<const Graph*> regions() const override {
      if constexpr (requires { op.regions(); }) return op.regions();
      return {};
    }
    Range range(const Node& node, RangeFinder& finder) const override {
      if constexpr (requires { &T::range; }) return op.range(node, finder);
      return {};
    }
    Values expand(Builder& builder, const Values& operands) const override {
      if constexpr (requires { &T::expand; }) return op.expand(builder, operands);
      return {};
    }

    T op;
  };

  std::shared_ptr<const Interface> self_;
};

// Checks that shape rules share. Each throws a message fit for the user.
void require_operand_count(const Types& operands, int count);
void require_axis(int axis, int rank);
void require_same_element(const Type& a, const Type& b);
void require_real(const Type& type);

}  // namespace fuseline
