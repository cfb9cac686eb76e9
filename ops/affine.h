#pragma once

#include <map>

#include "graph/dim.h"

namespace fuseline {

// An index: `start` plus each variable times its stride.
struct Affine {
  Dim start;
  std::map<int, Dim> strides;  // By variable; none is zero.

  static Affine variable(int id) { return {0, {{id, 1}}}; }

  [[nodiscard]] Dim stride(int id) const {
    const auto found = strides.find(id);
    return found != strides.end() ? found->second : 0;
  }

  // Adds `other` times `factor`.
  Affine& add(const Affine& other, const Dim& factor) {
    if (factor == 0) return *this;
    start = start + other.start * factor;
    for (const auto& [id, step] : other.strides) {
      Dim& sum = strides[id];
      sum = sum + step * factor;
      if (sum == 0) strides.erase(id);
    }
    return *this;
  }

  friend Affine operator+(Affine a, const Dim& b) { return {a.start + b, std::move(a.strides)}; }
  friend Affine operator*(const Affine& a, const Dim& factor) { return Affine().add(a, factor); }
  bool operator==(const Affine&) const = default;
};

}  // namespace fuseline
