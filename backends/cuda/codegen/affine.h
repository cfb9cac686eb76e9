#pragma once

#include <map>

#include "graph/dim.h"

namespace fuseline::cuda {

// An index: `start` plus each variable times its stride.
struct Affine {
  Dim start;
  std::map<int, Dim> strides;  // By variable; none is zero.

  static Affine variable(int id) { return {0, {{id, 1}}}; }

  [[nodiscard]] Dim stride(int id) const {
    const auto found = strides.find(id);
    return found != strides.end() ? found->second : 0;
  }

  Affine& operator+=(const Affine& other) {
    start = start + other.start;
    for (const auto& [id, step] : other.strides) {
      strides[id] = strides[id] + step;
      if (strides[id] == 0) strides.erase(id);
    }
    return *this;
  }

  friend Affine operator+(Affine a, const Dim& b) { return a += {b}; }

  friend Affine operator*(Affine a, const Dim& factor) {
    if (factor == 0) return {};
    a.start = a.start * factor;
    for (auto& [id, step] : a.strides) step = step * factor;
    return a;
  }

  bool operator==(const Affine&) const = default;
};

}  // namespace fuseline::cuda
