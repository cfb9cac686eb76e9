// A loop nest as the CUDA text of a `Body` for loop.cuh, records.cuh or reduce.cuh in kernels/.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "backends/cuda/codegen/pack_layout.h"
#include "backends/target.h"

namespace fuseline::cuda {

// What a body takes from its kernel's parameters.
struct BodyParameter {
  enum class Kind : std::uint8_t { kSource, kResult, kSize, kMultiplier, kShift };

  Kind kind;
  std::string type;
  const Value* source = nullptr;  // An input of the body, or a constant in it.
  int result = 0;
  Dim size;  // The size itself, or the one to divide by.

  bool operator==(const BodyParameter&) const = default;
};

struct BodyText {
  std::vector<BodyParameter> parameters;  // The members p0, p1 and so on.
  std::string members;                    // All the others.
};

BodyText write_body(const LoopNest& nest, const PackLayout& layout, Precision precision);

}  // namespace fuseline::cuda
