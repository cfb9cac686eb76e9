#pragma once

#include <concepts>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "graph/type.h"

namespace fuseline {

class Graph;

// One reference evaluation. All tensors are on the host; the results are allocated, to be filled.
struct Evaluation {
  std::span<const Tensor> operands;
  std::span<const Tensor> results;
  const Sizes& sizes;
};

// An op is a small value struct with:
//   name()         what it is called;
//   infer(types)   its result types, or an exception that says what is wrong with the operands;
//   evaluate(e)    its plain definition, which every back end is tested against;
//   attributes()   if it has any: all of them as text, so that equal text means an equal op;
//   regions()      if it has any: the graphs nested in it, which see only their own inputs.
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
  };

  template <class T>
  struct Holder final : Interface {
    explicit Holder(T definition) : op(std::move(definition)) {}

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
