#include "serialization/import/computed_sizes.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"

namespace fuseline {

void SizeFacts::learn(const std::string& symbol, std::int64_t computed) {
  const auto [entry, is_new] = entries_.try_emplace(symbol);
  std::optional<std::int64_t>& value = entry->second;
  if (is_new) {
    if (computed >= 0) value = computed;
  } else if (value) {
    *value ^= computed;
  } else if (computed >= 0) {
    value = -1 - computed;
  } else {
    entries_.erase(entry);
  }
}

std::string SizeFacts::to_string() const {
  return absl::StrJoin(entries_, ", ", [](std::string* text, const auto& entry) {
    absl::StrAppend(text, entry.first, entry.second ? absl::StrCat(" = ", *entry.second) : " < 0");
  });
}

void ComputedSizes::restart(const Types& inputs) {
  taken_.clear();
  counts_.clear();
  defined_.clear();
  has_clamped_ = false;
  for (const Type& input : inputs) {
    for (const Dim& size : input.shape) taken_.merge(size.symbols());
  }
}

Dim ComputedSizes::define(Graph& graph, Value* value, const std::string& label, Origin origin) {
  std::string name;
  while (name.empty() || !taken_.insert(name).second) {
    name = absl::StrCat(label, "#", counts_[label]++);
  }
  const Dim symbol = Dim::symbol(name);
  Builder builder(graph, label);
  const auto fact = facts_.entries().find(name);
  const bool has_fact = fact != facts_.entries().end();
  if (has_fact && fact->second) {
    graph.add_computed_size(
        name, builder.pointwise(PointwiseKind::kXor, {value, builder.size(*fact->second)}));
    graph.assume_nonnegative(0 - symbol);
    return *fact->second;
  }
  graph.add_computed_size(
      name, has_fact ? builder.pointwise(PointwiseKind::kComplement, {value}) : value);
  Dim size = symbol;
  if (const auto guess = guesses_.find(name); guess != guesses_.end() && is_known(guess->second)) {
    size = guess->second;
    graph.assume_nonnegative(size - symbol);
    graph.assume_nonnegative(symbol - size);
  }
  defined_.emplace(name, Definition{defined_.size(), std::move(origin)});
  return has_fact ? -1 - size : size;
}

bool ComputedSizes::is_known(const Dim& size) const {
  return std::ranges::all_of(size.symbols(),
                             [&](const std::string& name) { return taken_.contains(name); });
}

bool ComputedSizes::is_computed(const Dim& size) const {
  return std::ranges::any_of(size.symbols(),
                             [&](const std::string& name) { return defined_.contains(name); });
}

std::set<std::string> ComputedSizes::data_symbols(const Dim& size) const {
  std::set<std::string> names = size.symbols();
  std::erase_if(names, [&](const std::string& name) {
    return !defined_.contains(name) || !origin_of(name).is_data;
  });
  return names;
}

std::set<std::string> ComputedSizes::data_symbols() const {
  std::set<std::string> names;
  for (const auto& [name, definition] : defined_) {
    if (definition.origin.is_data) names.insert(name);
  }
  return names;
}

bool ComputedSizes::clamps(const Dim& size) {
  if (bounds_lie_inside_ || data_symbols(size).empty()) return false;
  return has_clamped_ = true;
}

// A size can stand for a symbol if it is known by the time that the symbol is computed.
bool ComputedSizes::guess(const Dim& symbol, const Dim& size) {
  const auto found = defined_.find(symbol.as_symbol().value_or(""));
  if (found == defined_.end()) return false;
  const auto comes_earlier = [&](const std::string& name) {
    return !defined_.contains(name) || defined_.at(name).position < found->second.position;
  };
  return std::ranges::all_of(size.symbols(), comes_earlier) &&
         guesses_.try_emplace(found->first, size).second;
}

bool ComputedSizes::guess_equal(const Dim& a, const Dim& b) {
  // Solves a = b for a symbol, where it has a coefficient of 1 or -1.
  return std::ranges::any_of((a - b).symbols(), [&](const std::string& name) {
    const Dim symbol = Dim::symbol(name);
    return guess(symbol, symbol - a + b) || guess(symbol, symbol + a - b);
  });
}

bool ComputedSizes::guess_bounds_lie_inside() {
  if (!has_clamped_) return false;
  guesses_.clear();
  return bounds_lie_inside_ = true;
}

}  // namespace fuseline
