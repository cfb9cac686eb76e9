#include <algorithm>
#include <filesystem>
#include <iostream>
#include <map>

#include "absl/strings/str_format.h"
#include "runtime/engine.h"
#include "tools/cli/commands.h"
#include "tools/cli/made_up.h"
#include "tools/conformance/case_folder.h"
#include "tools/dump/dump.h"

namespace fuseline::cli {
namespace {

// Past this many input elements the reference back end takes minutes.
constexpr std::int64_t kMostReferenceElements = 1 << 18;

// Stored data, where the model has some beside it; made-up data where it has none or flags ask.
std::vector<DataSet> data_sets_for(const std::filesystem::path& file, const Model& model,
                                   const Flags& flags) {
  std::vector<DataSet> data_sets;
  if (file.filename() == kCaseModel) {
    data_sets = read_data_sets(std::filesystem::absolute(file).parent_path(), model);
  }
  const auto [source, given] = given_inputs(flags, model);
  if (!data_sets.empty() && given.shapes.empty() && given.values.empty()) return data_sets;
  std::vector<InputSpec> specs = with_two_sizes(with_workable_sizes(source, given));
  if (input_shapes(source, specs[0]) == input_shapes(source, specs[1]) ||
      !try_shapes(source, specs[1]).ok())
    specs.pop_back();
  for (const InputSpec& spec : specs) {
    const Tensors inputs = make_inputs(source, spec);
    data_sets.push_back({describe_shapes(inputs), inputs, {}});
  }
  return data_sets;
}

bool suits_reference(const DataSet& data_set) {
  std::int64_t elements = 0;
  for (const auto& [name, tensor] : data_set.inputs) elements += tensor.size();
  return elements <= kMostReferenceElements;
}

std::string describe_outcomes(const std::vector<Outcome>& outcomes, bool has_stored) {
  std::vector<std::vector<std::string>> rows;
  for (const Outcome& outcome : outcomes) {
    std::vector<std::string>& row = rows.emplace_back(
        std::vector<std::string>{outcome.configuration, name_of(outcome.verdict)});
    if (outcome.verdict != Verdict::kPassed) continue;
    if (has_stored) {
      row.push_back(absl::StrFormat("error %.1e against stored", outcome.stored_error));
    }
    if (rows.size() > 1) {
      row.push_back(absl::StrFormat("error %.1e against unfused", outcome.error));
    }
  }
  return format_table(rows);
}

// Prints the outcomes, and returns the worst.
Verdict check_model(const std::filesystem::path& file, const Flags& flags, const Target& target) {
  const Model model = value_or_throw(Model::load(file));
  const std::vector<DataSet> data_sets = data_sets_for(file, model, flags);

  const EngineOptions chosen = engine_options(session_options(flags, target), target);
  EngineOptions unfused = chosen;
  unfused.backend.passes.fusion = false;
  unfused.backend.memory_limit = 0;
  std::vector<Configuration> configurations = {configuration_of(chosen)};
  CheckOptions options;
  if (!std::ranges::all_of(data_sets, suits_reference)) {
    options.baseline = unfused;
    options.baseline.backend.passes.precision = Precision::kStrict;
  } else if (!flags.no_fusion) {
    configurations.insert(configurations.begin(), configuration_of(unfused));
  }

  const std::vector<Outcome> outcomes =
      check_case(source_of(model), data_sets, configurations, options);
  std::cout << describe_outcomes(outcomes, !data_sets.front().stored.empty()) << std::flush;
  Verdict worst = Verdict::kPassed;
  for (const Outcome& outcome : outcomes) {
    if (outcome.verdict == Verdict::kPassed) continue;
    std::cerr << "error: " << file.string() << ": " << outcome.configuration << ": "
              << outcome.message << "\n";
    if (worst != Verdict::kFailed) worst = outcome.verdict;
  }
  return worst;
}

std::vector<std::filesystem::path> model_files(const std::filesystem::path& path) {
  if (!std::filesystem::is_directory(path)) return {path};
  std::vector<std::filesystem::path> files = find_cases(path);
  if (files.empty()) files.push_back(path);  // Loading then says which file is missing.
  for (std::filesystem::path& file : files) file /= kCaseModel;
  return files;
}

}  // namespace

bool check_command(const Flags& flags) {
  const Target target = choose_target(flags);
  std::map<Verdict, int> counts;
  for (const std::string& path : flags.cases) {
    for (const std::filesystem::path& file : model_files(path)) {
      std::cout << file.string() << "\n" << std::flush;
      const auto verdict =
          guarded([&]() -> absl::StatusOr<Verdict> { return check_model(file, flags, target); });
      if (!verdict.ok()) std::cerr << "error: " << verdict.status().message() << "\n";
      ++counts[verdict.value_or(absl::IsUnimplemented(verdict.status()) ? Verdict::kUnsupported
                                                                        : Verdict::kFailed)];
    }
  }
  std::cout << counts[Verdict::kPassed] << " passed, " << counts[Verdict::kFailed] << " failed, "
            << counts[Verdict::kUnsupported] << " unsupported\n";
  return counts[Verdict::kFailed] + counts[Verdict::kUnsupported] == 0;
}

}  // namespace fuseline::cli
