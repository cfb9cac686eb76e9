// What a model may ask of the importer. Each limit is far above what real models need.
#pragma once

#include <cstdint>

namespace fuseline {

constexpr int kNewestOpset = 29;
constexpr int kMostAxes = 16;
// Of subgraphs and function calls together.
constexpr int kMostNesting = 24;
// With functions and unrolled loops expanded, both before and after conversion to the IR.
constexpr std::int64_t kMostNodes = 1'000'000;
// The elements of all constants that import computes: so many, and more for each stored one.
constexpr std::int64_t kMostComputedElements = 1 << 27;
constexpr std::int64_t kComputedPerStored = 32;
// The elements of an input whose values decide shapes or control flow.
constexpr std::int64_t kMostDecidingElements = 256;

}  // namespace fuseline
