#include "tools/conformance/harness.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <map>
#include <optional>
#include <utility>

#include "backends/device.h"
#include "graph/host_tensor.h"
#include "runtime/engine.h"
#include "tools/conformance/compare.h"
#include "tools/conformance/guarded_buffer.h"

namespace fuseline {
namespace {

// Inputs with their unfused results.
struct Sample {
  Tensors inputs;
  Tensors expected;
};

struct Trial {
  const DataSet* data_set;
  Sample first;
  Sample second;  // Other values of the same shapes.
};

Tolerance tolerance_for(const EngineOptions& engine, const CheckOptions& options) {
  const PassOptions& passes = engine.backend.passes;
  return {.fast = passes.target.device == Device::kCuda && passes.precision == Precision::kFast,
          .allow_nan = options.allow_nan};
}

EngineOptions repeating_its_draws(EngineOptions options) {
  options.backend.random_keys = RandomKeys::repeating();
  return options;
}

// Reversal keeps each real input's range, so it stays valid; integers may be indices or sizes.
Tensors with_reals_reversed(Tensors inputs) {
  for (auto& [name, tensor] : inputs) {
    if (!is_real(tensor.type())) continue;
    const Tensor original = std::exchange(tensor, host_tensor(tensor.type(), tensor.shape()));
    for (std::int64_t i = 0, size = tensor.size(); i < size; ++i) {
      copy_element(original, i, tensor, size - 1 - i);
    }
  }
  return inputs;
}

// Falls back on `first` where other values make no sense to the model.
Sample second_sample(Engine& baseline, const Sample& first) {
  Sample second = {with_reals_reversed(first.inputs), {}};
  try {
    second.expected = baseline.run(second.inputs);
  } catch (const Error&) {
    return first;
  }
  const bool same_shapes = std::ranges::all_of(first.expected, [&](const auto& entry) {
    return entry.second.shape() == second.expected.at(entry.first).shape();
  });
  return same_shapes && !has_nan(second.expected) ? second : first;
}

// Throws on a fault, and otherwise raises `largest` to the error.
void require_close(const Tensors& actual, const Tensors& expected, const Tolerance& tolerance,
                   const char* what, double& largest) {
  const Comparison comparison = compare(actual, expected, tolerance);
  largest = std::max(largest, comparison.error);
  if (!comparison.fault.empty()) internal_error(what, ", ", comparison.fault);
}

// The caller's buffers for calls with one set of shapes.
class GuardedCall {
 public:
  GuardedCall(const Sample& sample, Device device, GuardedBuffer::Fit fit) {
    for (const auto& [name, tensor] : sample.inputs) {
      inputs_.try_emplace(name, tensor, device, fit);
    }
    for (const auto& [name, tensor] : sample.expected) {
      outputs_.try_emplace(name, tensor, device, fit);
    }
  }

  // The results, on the host. Throws if the call wrote anywhere else.
  Tensors run(Engine& engine, const Tensors& inputs) const {
    for (const auto& [name, buffer] : inputs_) copy_tensor(inputs.at(name), buffer.tensor());
    for (const auto& [name, buffer] : outputs_) buffer.poison();
    engine.run(tensors_in(inputs_), tensors_in(outputs_));
    for (const auto& [name, after] : read_back(inputs_)) {
      if (after.size() > 0 &&
          std::memcmp(after.data(), inputs.at(name).data(), after.size_bytes()) != 0) {
        internal_error("the call changed input '", name, "'");
      }
    }
    return read_back(outputs_);
  }

 private:
  using Buffers = std::map<std::string, GuardedBuffer>;

  static Tensors tensors_in(const Buffers& buffers) {
    Tensors tensors;
    for (const auto& [name, buffer] : buffers) tensors[name] = buffer.tensor();
    return tensors;
  }

  static Tensors read_back(const Buffers& buffers) {
    Tensors tensors;
    for (const auto& [name, buffer] : buffers) {
      if (!buffer.guards_hold()) {
        internal_error("the call wrote outside the buffer of '", name, "'");
      }
      tensors[name] = copy_of(buffer.tensor(), Device::kCpu);
    }
    return tensors;
  }

  Buffers inputs_;
  Buffers outputs_;
};

// A back end that keeps plans and captured graphs must not let them go stale.
void check_replays(Engine& engine, const Trial& trial, const Tolerance& tolerance, double& error) {
  using enum GuardedBuffer::Fit;
  const auto check = [&](const GuardedCall& call, const Sample& sample, const char* what) {
    require_close(call.run(engine, sample.inputs), sample.expected, tolerance, what, error);
  };
  const GuardedCall aligned(trial.first, engine.device(), kAligned);
  check(aligned, trial.first, "in the caller's buffers");
  check(aligned, trial.second, "with other values");
  check(aligned, trial.first, "on a third call with the same buffers");
  check(GuardedCall(trial.first, engine.device(), kAligned), trial.second, "with other pointers");
  check(GuardedCall(trial.first, engine.device(), kMisaligned), trial.first,
        "with misaligned pointers");
}

// Runs `body`, which names the data set that it is at, and turns what it throws into a verdict.
Outcome judge(const std::string& name, const std::function<void(Outcome&, std::string&)>& body) {
  Outcome outcome = {.configuration = name};
  std::string where;
  const absl::Status status = guarded([&] {
    body(outcome, where);
    return absl::OkStatus();
  });
  if (status.ok()) return outcome;
  outcome = outcome_of_error(name, status);
  if (!where.empty()) outcome.message = absl::StrCat(where, ": ", outcome.message);
  return outcome;
}

Outcome check_configuration(const GraphSource& source, const std::vector<Trial>& trials,
                            const Configuration& configuration, const CheckOptions& options) {
  if (!configuration.skip_reason.empty()) {
    return {configuration.name, Verdict::kSkipped, configuration.skip_reason};
  }
  const Tolerance tolerance = tolerance_for(configuration.options, options);
  return judge(configuration.name, [&](Outcome& outcome, std::string& where) {
    Engine engine(source, repeating_its_draws(configuration.options));
    for (const Trial& trial : trials) {
      where = trial.data_set->name;
      const Tensors results =
          configuration.is_for_sanitizer
              ? GuardedCall(trial.first, engine.device(), GuardedBuffer::Fit::kExact)
                    .run(engine, trial.first.inputs)
              : engine.run(trial.first.inputs);
      require_close(results, trial.data_set->stored, tolerance, "against the stored outputs",
                    outcome.stored_error);
      require_close(results, trial.first.expected, tolerance, "against unfused execution",
                    outcome.error);
      if (!configuration.is_for_sanitizer && !configuration.options.reference) {
        check_replays(engine, trial, tolerance, outcome.error);
      }
    }
  });
}

EngineOptions options_for(const Target& target, bool fusion, Precision precision) {
  return engine_options({.precision = precision, .fusion = fusion}, target);
}

}  // namespace

Configuration configuration_of(EngineOptions options) {
  options.backend.checked_memory = true;
  const PassOptions& passes = options.backend.passes;
  const bool for_gpu = passes.target.device == Device::kCuda;
  std::string name = options.reference ? "reference" : for_gpu ? "cuda" : "cpu";
  name += passes.fusion ? " fused" : " unfused";
  if (for_gpu) name += passes.precision == Precision::kFast ? " fast" : " strict";
  if (for_gpu && options.reference) {
    name += " for " + passes.target.name;
  } else if (passes.target.compute_capability == 90 && !passes.target.has_warpgroup_mma) {
    name += " general";
  }
  return {std::move(name), std::move(options), ""};
}

std::vector<Configuration> host_configurations() {
  const auto on_reference = [](const Target& target, Precision precision) {
    EngineOptions options = options_for(target, true, precision);
    options.reference = true;
    return configuration_of(std::move(options));
  };
  const Target cpu = find_target(Device::kCpu);
  return {configuration_of(options_for(cpu, false, Precision::kStrict)),
          configuration_of(options_for(cpu, true, Precision::kStrict)),
          on_reference(Target::h100(), Precision::kFast),
          on_reference(Target::h100(), Precision::kStrict),
          on_reference(Target::a100(), Precision::kFast)};
}

std::vector<Configuration> gpu_configurations() {
  const std::string skip_reason = why_no_gpu();
  const Target target = skip_reason.empty() ? find_target(Device::kCuda) : Target::h100();
  std::vector<Configuration> all;
  for (const bool fusion : {false, true}) {
    for (const Precision precision : {Precision::kStrict, Precision::kFast}) {
      all.push_back(configuration_of(options_for(target, fusion, precision)));
    }
  }
  if (target.has_warpgroup_mma) {
    for (const Precision precision : {Precision::kStrict, Precision::kFast}) {
      all.push_back(configuration_of(options_for(target.general(), true, precision)));
    }
  }
  for (Configuration& configuration : all) configuration.skip_reason = skip_reason;
  return all;
}

const char* name_of(Verdict verdict) {
  constexpr std::array kNames = {"passed", "FAILED", "unsupported", "skipped"};
  return kNames.at(static_cast<std::size_t>(verdict));
}

Outcome outcome_of_error(std::string configuration, const absl::Status& error) {
  return {std::move(configuration),
          absl::IsUnimplemented(error) ? Verdict::kUnsupported : Verdict::kFailed,
          std::string(error.message())};
}

std::vector<Outcome> check_case(const GraphSource& source, std::span<const DataSet> data_sets,
                                std::span<const Configuration> configurations,
                                const CheckOptions& options) {
  std::vector<Trial> trials;
  const auto run_baseline = [&](Outcome& outcome, std::string& where) {
    if (data_sets.empty()) invalid("the case has no data set");
    Engine baseline(source, repeating_its_draws(options.baseline));
    const Tolerance tolerance = tolerance_for(options.baseline, options);
    for (const DataSet& data_set : data_sets) {
      where = data_set.name;
      const Sample first = {data_set.inputs, baseline.run(data_set.inputs)};
      require_close(first.expected, data_set.stored, tolerance, "against the stored outputs",
                    outcome.stored_error);
      if (!options.allow_nan && has_nan(first.expected)) {
        invalid("the model gives NaN for these inputs, and NaN never passes");
      }
      trials.push_back({&data_set, first, second_sample(baseline, first)});
    }
  };
  std::vector<Outcome> outcomes = {judge(configuration_of(options.baseline).name, run_baseline)};
  if (outcomes.front().verdict != Verdict::kPassed) return outcomes;
  for (const Configuration& configuration : configurations) {
    outcomes.push_back(check_configuration(source, trials, configuration, options));
  }
  return outcomes;
}

}  // namespace fuseline
