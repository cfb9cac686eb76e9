#include "tools/cli/flags.h"

#include <iostream>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "backends/device.h"
#include "serialization/arrays/arrays.h"
#include "serialization/files/files.h"

namespace fuseline::cli {
namespace {

// A name may hold '=', and so may a path: the first split that names an input counts.
std::pair<std::string, std::string> split_assignment(const std::string& text, const char* usage,
                                                     const GraphSource& source) {
  const std::size_t first = text.find('=');
  if (first == std::string::npos) invalid("expected ", usage, ", not '", text, "'");
  for (std::size_t at = first; at != std::string::npos; at = text.find('=', at + 1)) {
    if (find_input(source, text.substr(0, at)) != nullptr) {
      return {text.substr(0, at), text.substr(at + 1)};
    }
  }
  return {text.substr(0, first), text.substr(first + 1)};
}

Extents parse_extents(const std::string& text) {
  Extents extents;
  if (text.empty()) return extents;
  for (const absl::string_view part : absl::StrSplit(text, 'x')) {
    if (!absl::SimpleAtoi(part, &extents.emplace_back()) || extents.back() < 0) {
      invalid("expected a shape such as 1x512x512x128, not '", text, "'");
    }
  }
  return extents;
}

Tensor as_declared(const Tensor& tensor, const DeclaredInput& input) {
  if (tensor.type() == input.element) return tensor;
  const std::string subject = absl::StrCat("input '", input.name, "' is ", name_of(tensor.type()));
  if (is_real(tensor.type()) && !is_real(input.element)) {
    invalid(subject, ", but the model expects ", describe_type(input));
  }
  try {
    Tensor result = converted(tensor, input.element);
    std::cerr << "note: " << subject << "; converted to " << name_of(input.element) << "\n";
    return result;
  } catch (const Error& error) {
    invalid(subject, ", and the model expects ", name_of(input.element), ": ", error.what());
  }
}

// An archive often holds more than the inputs, such as labels. One that holds none is a mistake.
Tensors inputs_in_archive(const std::string& file, const GraphSource& source) {
  std::vector<std::string> others;
  Tensors inputs = read_arrays(file, [&](const std::string& name) {
    const bool is_input = find_input(source, name) != nullptr;
    if (!is_input) others.push_back(name);
    return is_input;
  });
  if (others.empty()) return inputs;
  if (inputs.empty()) naming_file(file, [&] { input_named(source, others.front()); });
  std::cerr << "note: " << file << ": the model takes no input '" << absl::StrJoin(others, "', '")
            << "'; ignored\n";
  return inputs;
}

}  // namespace

Target choose_target(const Flags& flags) {
  if (flags.device == "h100") return Target::h100();
  if (flags.device == "a100") return Target::a100();
  if (flags.device != "auto") {
    return find_target(flags.device == "cuda" ? Device::kCuda : Device::kCpu, flags.threads);
  }
  Target target = find_target(why_no_gpu().empty() ? Device::kCuda : Device::kCpu, flags.threads);
  std::cerr << "device: " << describe_target(target)
            << (target.device == Device::kCuda ? ", as it is usable"
                                               : ", as there is no usable GPU: " + why_no_gpu())
            << "\n";
  return target;
}

SessionOptions session_options(const Flags& flags, const Target& target) {
  return {.device = target.device,
          .precision = flags.precision == "strict" ? Precision::kStrict : Precision::kFast,
          .fusion = !flags.no_fusion,
          .threads = flags.threads,
          .memory_limit = flags.memory_limit,
          .seed = flags.seed};
}

std::vector<std::pair<std::string, std::string>> input_files(const Flags& flags,
                                                             const GraphSource& source) {
  std::vector<std::pair<std::string, std::string>> files;
  files.reserve(flags.inputs.size());
  for (const std::string& text : flags.inputs) {
    files.push_back(split_assignment(text, "--input NAME=FILE", source));
  }
  return files;
}

GivenInputs given_inputs(const Flags& flags, const Model& model) {
  const GraphSource source = source_of(model);
  InputSpec spec;
  const auto add_value = [&](const std::string& name, const auto& read) {
    const DeclaredInput& input = input_named(source, name);
    if (spec.values.contains(name)) invalid("input '", name, "' is given twice");
    spec.values[name] = as_declared(read(), input);
  };
  if (!flags.input_archive.empty()) {
    for (const auto& entry : inputs_in_archive(flags.input_archive, source)) {
      add_value(entry.first, [&] { return entry.second; });
    }
  }
  for (const auto& assignment : input_files(flags, source)) {
    add_value(assignment.first, [&] { return read_array(assignment.second); });
  }
  for (const std::string& text : flags.shapes) {
    const auto [name, sizes] = split_assignment(text, "--shape NAME=1x512x512x128", source);
    const Extents& shape = spec.shapes[name] = parse_extents(sizes);
    if (const auto given = spec.values.find(name);
        given != spec.values.end() && given->second.shape() != shape) {
      invalid("--shape gives input '", name, "' the shape ", to_string(shape),
              ", but its file has ", to_string(given->second.shape()));
    }
  }
  const std::vector<std::string> fed = fed_optional_inputs(source, spec.values);
  return {fed.empty() ? source : source.feeding(fed), std::move(spec)};
}

std::string describe_target(const Target& target) {
  if (target.device == Device::kCuda) return absl::StrCat("cuda (", target.name, ")");
  return absl::StrCat("cpu (", target.processors,
                      target.processors == 1 ? " thread)" : " threads)");
}

}  // namespace fuseline::cli
