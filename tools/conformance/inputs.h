// Made-up inputs, for checking and timing a model without data.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "runtime/graph_source.h"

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

// Two calls that keep what `spec` fixes, and differ in each size that it leaves open.
std::vector<InputSpec> with_two_sizes(const InputSpec& spec);

// "mask[2,16,16] x[2,16,16,128]"
std::string describe_shapes(const Tensors& inputs);

// The shape of every input.
std::map<std::string, Extents> input_shapes(const GraphSource& source, const InputSpec& spec);

// Every input, on the host: the given ones, and random ones for the rest.
Tensors make_inputs(const GraphSource& source, const InputSpec& spec, std::uint64_t seed = 0);

// Drawing a large tensor whole would take seconds, so its data repeats. The period is a prime, so
// no two rows are alike, and an index that wraps at a power of two reads something else.
constexpr std::int64_t kRandomPeriod = 4'000'037;

// Reals are normal, times `scale`. Integers are 0 or 1, which suits masks and indices.
Tensor random_tensor(ElementType type, Extents shape, std::uint64_t seed, double scale = 1);

}  // namespace fuseline
