#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>

#include "absl/strings/str_format.h"
#include "runtime/engine.h"
#include "tools/cli/commands.h"
#include "tools/cli/made_up.h"
#include "tools/cli/output_file.h"
#include "tools/cli/profile.h"
#include "tools/cli/timing.h"
#include "tools/dump/dump.h"

namespace fuseline::cli {
namespace {

struct BenchReport {
  Target target;
  Tensors inputs;
  double load_us = 0;
  double create_us = 0;
  Timing timing;
  std::vector<NodeProfile> profile;
};

std::string report_json(const BenchReport& report, const Flags& flags) {
  using Json = nlohmann::ordered_json;
  Json shapes = Json::object();
  for (const auto& [name, tensor] : report.inputs) shapes[name] = tensor.shape();
  Json json = {{"device", report.target.device == Device::kCuda ? "cuda" : "cpu"},
               {"device_name", report.target.name},
               {"precision", flags.precision},
               {"fusion", !flags.no_fusion},
               {"shapes", shapes},
               {"load_ms", report.load_us / 1e3},
               {"create_ms", report.create_us / 1e3},
               {"first_run_ms", report.timing.first_us / 1e3},
               {"calls", report.timing.calls_us.size()},
               {"median_us", report.timing.median_us()},
               {"min_us", report.timing.calls_us.front()},
               {"max_us", report.timing.calls_us.back()}};
  for (const NodeProfile& node : report.profile) {
    json["profile"].push_back({{"node", node.node},
                               {"actions", node.actions},
                               {"median_us", node.median_us},
                               {"bytes", node.bytes},
                               {"flops", node.flops}});
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string profile_text(const std::vector<NodeProfile>& profile) {
  if (profile.empty()) return "";
  std::vector<std::vector<std::string>> rows = {
      {"        us", "    GB/s", " GFLOP/s", "node", "runs as"}};
  for (const NodeProfile& node : profile) {
    const auto rate = [&](double amount) {
      return amount > 0 ? absl::StrFormat("%8.1f", amount / node.median_us / 1e3) : "       -";
    };
    rows.push_back({absl::StrFormat("%10.1f", node.median_us),
                    rate(static_cast<double>(node.bytes)), rate(node.flops), node.node,
                    node.actions});
  }
  return "\n" + format_table(rows);
}

std::string report_text(const BenchReport& report, const Flags& flags) {
  const auto milliseconds = [](double us) { return absl::StrFormat("%.1f ms", us / 1e3); };
  const std::vector<double>& calls = report.timing.calls_us;
  return format_table({
             {"device", absl::StrCat(describe_target(report.target), ", ", flags.precision,
                                     flags.no_fusion ? ", unfused" : "")},
             {"inputs", describe_shapes(report.inputs)},
             {"load", milliseconds(report.load_us)},
             {"create", milliseconds(report.create_us)},
             {"first run", milliseconds(report.timing.first_us)},
             {"median",
              absl::StrFormat("%.1f us (%d calls, from %.1f to %.1f)", report.timing.median_us(),
                              calls.size(), calls.front(), calls.back())},
         }) +
         profile_text(report.profile);
}

}  // namespace

void bench_command(const Flags& flags) {
  BenchReport report;
  std::optional<Model> model;
  report.load_us = microseconds_of([&] { model = value_or_throw(Model::load(flags.model)); });
  require_array_output(flags, *model);
  const auto [source, spec] = given_inputs(flags, *model);
  report.inputs = complete_inputs(source, spec);
  std::optional<Session> session;
  report.create_us = microseconds_of([&] {
    report.target = choose_target(flags);
    session = value_or_throw(Session::create(*model, session_options(flags, report.target)));
  });
  report.timing = time_session(*session, report.inputs,
                               flags.host_data ? Device::kCpu : session->device(), flags.seconds);
  if (flags.profile) {
    session.reset();  // The profile needs its memory.
    const EngineOptions options =
        engine_options(session_options(flags, report.target), report.target);
    report.profile = profile_nodes(source, options, report.inputs, flags.seconds);
  }
  if (!flags.output.empty()) write_outputs(flags, copies_on(Device::kCpu, report.timing.outputs));
  std::cout << (flags.json ? report_json(report, flags) : report_text(report, flags));
}

}  // namespace fuseline::cli
