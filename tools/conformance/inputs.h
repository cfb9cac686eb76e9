// Made-up inputs, for checking and timing a model without data.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "backends/graph_source.h"

namespace fuseline {

// What is fixed about the inputs of one call. Sizes fixed for one input carry over to the others.
struct InputSpec {
  std::map<std::string, Extents> shapes;  // By input.
  Sizes sizes;                            // By symbol.
  Tensors values;                         // Inputs that are given, on the host.
  // For symbols that stay open: the first for those that lead some input, the second for the rest.
  std::int64_t open_batch = 2;
  std::int64_t open_size = 16;
};

// The shape of every input.
std::map<std::string, Extents> input_shapes(const GraphSource& source, const InputSpec& spec);

// Every input, on the host: the given ones, and random ones for the rest.
Tensors make_inputs(const GraphSource& source, const InputSpec& spec, std::uint64_t seed = 0);

// Reals are normal, times `scale`. Integers are 0 or 1, which suits masks and indices.
Tensor random_tensor(ElementType type, Extents shape, std::uint64_t seed, double scale = 1);

}  // namespace fuseline
