#include "ops/contract.h"
#include "ops/indexing.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "serialization/export/body_writer.h"

namespace fuseline {
namespace {

// What an op needs of a signed integer that stands in for its own.
enum class StandIn : std::uint8_t {
  kNone,     // It takes every integer as it is.
  kBits,     // The same low bits.
  kOrdered,  // The same value.
};

StandIn stand_in_for(const Pointwise& op, ElementType element) {
  using enum PointwiseKind;
  switch (op.kind) {
    case kNeg:
    case kPow:
    case kSelect:
      return StandIn::kBits;
    case kMin:
    case kMax:
    case kRelu:
      return size_of(element) < 4 ? StandIn::kOrdered : StandIn::kNone;
    case kLess:
    case kLessOrEqual:
      return element == ElementType::kBool ? StandIn::kOrdered : StandIn::kNone;
    default:
      return StandIn::kNone;
  }
}

StandIn stand_in_for(const Node& node, ElementType element) {
  if (const auto* pointwise = node.as<Pointwise>()) return stand_in_for(*pointwise, element);
  if (const auto* reduce = node.as<Reduce>()) {
    const bool wraps = reduce->kind == ReduceKind::kSum || reduce->kind == ReduceKind::kProduct;
    if (wraps) return StandIn::kBits;
    // The extremes of no elements are those of the type.
    return reduce->kind != ReduceKind::kMean && size_of(element) == 1 ? StandIn::kNone
                                                                      : StandIn::kOrdered;
  }
  if (node.as<TopK>() != nullptr) return StandIn::kOrdered;
  return node.as<Contract>() != nullptr || node.as<CumSum>() != nullptr ? StandIn::kBits
                                                                        : StandIn::kNone;
}

}  // namespace

ElementType working_type(const Node& node, ElementType element) {
  using enum ElementType;
  if (is_real(element)) return is_half(element) ? kFloat32 : element;
  const StandIn stand_in = stand_in_for(node, element);
  if (stand_in == StandIn::kNone || element == kInt32) return element;
  if (size_of(element) < 4) return kInt32;
  return element == kUInt64 && stand_in == StandIn::kOrdered ? kUInt64 : kInt64;
}

}  // namespace fuseline
