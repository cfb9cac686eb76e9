#include "tools/cli/made_up.h"

#include <array>
#include <iostream>
#include <utility>

#include "runtime/specializer.h"

namespace fuseline::cli {
namespace {

// The last two are for models whose sizes must be equal although they have different names.
constexpr std::array<std::pair<int, int>, 6> kSizeGuesses = {
    {{2, 16}, {2, 64}, {2, 256}, {2, 1024}, {16, 16}, {256, 256}}};

}  // namespace

std::vector<Tensor> planning_inputs(const GraphSource& source, const InputSpec& spec) {
  const std::map<std::string, Extents> shapes = input_shapes(source, spec);
  std::vector<Tensor> inputs;
  for (const DeclaredInput& input : source.inputs) {
    const Extents& shape = shapes.at(input.name);
    if (spec.values.contains(input.name)) {
      inputs.push_back(spec.values.at(input.name));
    } else if (element_count(shape) <= kMostDecisiveBytes) {
      inputs.push_back(random_tensor(input.element, shape, 0));
    } else {
      inputs.push_back(Tensor::borrow(input.element, shape, nullptr));
    }
  }
  return inputs;
}

absl::Status try_shapes(const GraphSource& source, const InputSpec& spec) {
  return guarded([&] {
    const EngineOptions plain = {.backend = {.passes = {.fusion = false}}, .reference = true};
    Specializer(source, plain).bind(planning_inputs(source, spec));
    return absl::OkStatus();
  });
}

InputSpec with_workable_sizes(const GraphSource& source, InputSpec spec) {
  const std::vector<InputSpec> two = with_two_sizes(spec);
  if (input_shapes(source, two[0]) == input_shapes(source, two[1])) return spec;
  absl::Status first_refusal;
  for (const auto& [batch, size] : kSizeGuesses) {
    spec.open_batch = batch;
    spec.open_size = size;
    const absl::Status status = try_shapes(source, spec);
    if (!absl::IsInvalidArgument(status)) return spec;
    first_refusal.Update(status);
  }
  invalid(first_refusal.message(), " (some of these sizes are guesses: give them with --shape)");
}

Tensors complete_inputs(const GraphSource& source, const InputSpec& spec) {
  Tensors inputs = make_inputs(source, with_workable_sizes(source, spec));
  Tensors random = inputs;
  std::erase_if(random, [&](const auto& entry) { return spec.values.contains(entry.first); });
  if (!random.empty()) std::cerr << "note: random data for " << describe_shapes(random) << "\n";
  return inputs;
}

}  // namespace fuseline::cli
