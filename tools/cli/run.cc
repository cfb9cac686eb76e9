#include <algorithm>
#include <cmath>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "graph/host_tensor.h"
#include "runtime/engine.h"
#include "tools/cli/commands.h"
#include "tools/cli/made_up.h"
#include "tools/cli/output_file.h"
#include "tools/dump/dump.h"

namespace fuseline::cli {
namespace {

constexpr std::int64_t kMostValuesShown = 10;

std::string summarize_values(const Tensor& tensor) {
  const std::int64_t size = tensor.size();
  if (size <= kMostValuesShown) {
    return is_real(tensor.type()) ? absl::StrJoin(reals_of(tensor), " ")
                                  : absl::StrJoin(integers_of(tensor), " ");
  }
  double least = std::nan("");
  double most = least;
  double sum = 0;
  for (std::int64_t i = 0; i < size; ++i) {
    const double value = real_at(tensor, i);
    least = std::fmin(least, value);
    most = std::fmax(most, value);
    sum += value;
  }
  return absl::StrFormat("min %g, mean %g, max %g", least, sum / static_cast<double>(size), most);
}

}  // namespace

void run_command(const Flags& flags) {
  const Model model = value_or_throw(Model::load(flags.model));
  require_array_output(flags, model);
  const auto [source, spec] = given_inputs(flags, model);
  // A forgotten input is an error, unless --shape asks for made-up data.
  const Tensors inputs = flags.shapes.empty() ? spec.values : complete_inputs(source, spec);
  const Target target = choose_target(flags);
  const EngineOptions options = engine_options(session_options(flags, target), target);
  const Tensors outputs = Engine(source_of(model), options).run(inputs);
  write_outputs(flags, outputs);
  std::vector<std::vector<std::string>> rows;
  for (const std::string& name : model.output_names()) {
    rows.push_back(
        {name, type_of(outputs.at(name)).to_string(), summarize_values(outputs.at(name))});
  }
  std::cout << format_table(rows);
}

}  // namespace fuseline::cli
