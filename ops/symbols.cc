#include "ops/symbols.h"

#include "ops/division.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "ops/suppression.h"

namespace fuseline {

std::set<std::string> symbols_of(const Node& node) {
  std::set<std::string> symbols;
  for (const Value* result : node.results()) {
    for (const Dim& size : result->shape()) symbols.merge(size.symbols());
  }
  if (const auto* value = node.as<SizeValue>()) symbols.merge(value->size.symbols());
  if (const auto* slice = node.as<Slice>()) symbols.merge(slice->start.symbols());
  if (const auto* divisor = node.as<CheckedDivisor>()) symbols.merge(divisor->quotients.symbols());
  if (const auto* op = node.as<SuppressOverlaps>()) symbols.merge(op->most_per_class.symbols());
  for (const Graph* region : node.op().regions()) {
    for (const Node* inner : region->nodes()) symbols.merge(symbols_of(*inner));
  }
  return symbols;
}

}  // namespace fuseline
