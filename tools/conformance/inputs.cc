#include "tools/conformance/inputs.h"

#include <algorithm>
#include <cstring>
#include <random>
#include <utility>

#include "graph/host_tensor.h"

namespace fuseline {
namespace {

// Import finds out which of the declared symbols must be equal, or constant.
std::vector<DeclaredInput> inputs_as_imported(const GraphSource& source) {
  try {
    return inputs_of(source.import({}));
  } catch (const Error&) {
    return source.inputs;
  }
}

// The sizes that the given shapes fix. They need only suit the model as it is declared.
Sizes fixed_sizes(const GraphSource& source, const std::vector<DeclaredInput>& imported,
                  const std::map<std::string, Extents>& shapes, Sizes sizes) {
  for (const auto& [name, extents] : shapes) {
    require_fixed_sizes(input_named(source, name), extents);
  }
  for (const std::vector<DeclaredInput>* inputs : {&source.inputs, &imported}) {
    for (const DeclaredInput& input : *inputs) {
      const auto given = shapes.find(input.name);
      if (given == shapes.end() || !input.shape) continue;
      for (std::size_t axis = 0; axis < input.shape->size(); ++axis) {
        if (const auto symbol = (*input.shape)[axis].as_symbol()) {
          sizes.try_emplace(*symbol, given->second.at(axis));
        }
      }
    }
  }
  return sizes;
}

}  // namespace

std::vector<InputSpec> with_two_sizes(const InputSpec& spec) {
  InputSpec other = spec;
  other.open_batch += 1;
  other.open_size += 3;
  return {spec, other};
}

std::string describe_shapes(const Tensors& inputs) {
  std::string text;
  for (const auto& [name, tensor] : inputs) {
    absl::StrAppend(&text, text.empty() ? "" : " ", name, to_string(tensor.shape()));
  }
  return text;
}

std::map<std::string, Extents> input_shapes(const GraphSource& source, const InputSpec& spec) {
  std::map<std::string, Extents> shapes = spec.shapes;
  for (const auto& [name, tensor] : spec.values) shapes[name] = tensor.shape();
  const std::vector<DeclaredInput> inputs =
      shapes.size() < source.inputs.size() ? inputs_as_imported(source) : source.inputs;
  Sizes sizes = fixed_sizes(source, inputs, shapes, spec.sizes);
  for (const DeclaredInput& input : inputs) {
    if (shapes.contains(input.name)) continue;
    if (!input.shape) {
      invalid("the model leaves the rank of input '", input.name, "' open: give its shape");
    }
    for (std::size_t axis = 0; axis < input.shape->size(); ++axis) {
      if (const auto symbol = (*input.shape)[axis].as_symbol()) {
        const bool is_batch = axis == 0 && input.shape->size() > 1;
        sizes.try_emplace(*symbol, is_batch ? spec.open_batch : spec.open_size);
      }
    }
    shapes[input.name] = evaluate(*input.shape, sizes);
  }
  return shapes;
}

Tensors make_inputs(const GraphSource& source, const InputSpec& spec, std::uint64_t seed) {
  const std::map<std::string, Extents> shapes = input_shapes(source, spec);
  Tensors inputs = spec.values;
  for (const DeclaredInput& input : source.inputs) {
    seed = seed * 31 + 1;
    if (inputs.contains(input.name)) continue;
    inputs[input.name] = random_tensor(input.element, shapes.at(input.name), seed);
  }
  return inputs;
}

Tensor random_tensor(ElementType type, Extents shape, std::uint64_t seed, double scale) {
  Tensor tensor = host_tensor(type, std::move(shape));
  std::mt19937_64 generator(seed);
  std::normal_distribution<float> normal;
  const bool real = is_real(type);
  const std::int64_t drawn = std::min(tensor.size(), kRandomPeriod);
  for (std::int64_t i = 0; i < drawn; ++i) {
    set_real(tensor, i, real ? normal(generator) * scale : static_cast<double>(generator() % 2));
  }
  auto* data = static_cast<char*>(tensor.data());
  const std::int64_t period = drawn * size_of(type);
  for (std::int64_t filled = period; filled < tensor.size_bytes(); filled += period) {
    std::memcpy(data + filled, data, std::min(period, tensor.size_bytes() - filled));
  }
  return tensor;
}

}  // namespace fuseline
