// What a model may ask of the importer. Each limit is far above what real models need.
#pragma once

#include <cstdint>

namespace fuseline {

constexpr int kNewestOpset = 29;
constexpr int kMostAxes = 16;
// Of subgraphs and function calls together.
constexpr int kMostNesting = 24;
// With functions and unrolled loops expanded.
constexpr std::int64_t kMostNodes = 1'000'000;
// The elements of an input whose values decide shapes or control flow.
constexpr std::int64_t kMostDecidingElements = 256;

}  // namespace fuseline
