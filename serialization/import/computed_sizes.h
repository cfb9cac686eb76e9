#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "ops/builder.h"
#include "serialization/import/import.h"

namespace fuseline {

// Gives symbols to the sizes that a graph computes from tensors, over the attempts at one import.
//
// A symbol is named after the node that needs it, so that facts about it hold in the next import.
class ComputedSizes {
 public:
  // What a size depends on.
  struct Origin {
    bool is_data = false;  // As against sizes of inputs alone.
    // The small integer inputs, if it depends on no other data.
    std::vector<std::string> settings;
  };

  explicit ComputedSizes(const SizeFacts& facts) : facts_(facts) {}

  // Begins an attempt, with a graph that has these inputs.
  void restart(const Types& inputs);

  // The size that the int64 scalar `value` holds.
  Dim define(Graph& graph, Value* value, const std::string& label, Origin origin);

  [[nodiscard]] bool is_computed(const Dim& size) const;
  // The symbols in `size` that the data decides.
  [[nodiscard]] std::set<std::string> data_symbols(const Dim& size) const;
  [[nodiscard]] std::set<std::string> data_symbols() const;
  [[nodiscard]] const Origin& origin_of(const std::string& symbol) const {
    return defined_.at(symbol).origin;
  }

  // Whether a bound that involves `size` should be clamped to its axis by a minimum. That covers
  // all data, but may hide that two sizes are equal.
  bool clamps(const Dim& size);

  // Each of these changes a guess for the next attempt, if it can, so as to get past a conflict.
  bool guess_equal(const Dim& a, const Dim& b);
  bool guess_bounds_lie_inside();

 private:
  struct Definition {
    std::size_t position;
    Origin origin;
  };

  bool guess(const Dim& symbol, const Dim& size);
  [[nodiscard]] bool is_known(const Dim& size) const;

  const SizeFacts& facts_;
  std::map<std::string, Dim> guesses_;
  bool bounds_lie_inside_ = false;

  // Of this attempt.
  std::set<std::string> taken_;  // The names of all symbols.
  std::map<std::string, int> counts_;
  std::map<std::string, Definition> defined_;
  bool has_clamped_ = false;
};

}  // namespace fuseline
