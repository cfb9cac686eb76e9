#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>

#include "absl/strings/str_format.h"
#include "runtime/engine.h"
#include "serialization/files/files.h"
#include "tools/cli/commands.h"
#include "tools/cli/made_up.h"
#include "tools/cli/output_file.h"
#include "tools/cli/profile.h"
#include "tools/cli/timing.h"
#include "tools/cli/trace.h"
#include "tools/dump/dump.h"

namespace fuseline::cli {
namespace {

struct BenchReport {
  Target target;
  Tensors inputs;
  Span load;
  Span create;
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
               {"load_ms", report.load.us / 1e3},
               {"create_ms", report.create.us / 1e3},
               {"first_run_ms", report.timing.first.us / 1e3},
               {"calls", report.timing.calls.size()},
               {"median_us", report.timing.median_us()},
               {"min_us", report.timing.min_us()},
               {"max_us", report.timing.max_us()}};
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
  return format_table({
             {"device", absl::StrCat(describe_target(report.target), ", ", flags.precision,
                                     flags.no_fusion ? ", unfused" : "")},
             {"inputs", describe_shapes(report.inputs)},
             {"load", milliseconds(report.load.us)},
             {"create", milliseconds(report.create.us)},
             {"first run", milliseconds(report.timing.first.us)},
             {"median", absl::StrFormat("%.1f us (%d calls, from %.1f to %.1f)",
                                        report.timing.median_us(), report.timing.calls.size(),
                                        report.timing.min_us(), report.timing.max_us())},
         }) +
         profile_text(report.profile);
}

std::string report_trace(const BenchReport& report, const Flags& flags) {
  Phases phases = {
      {"load", report.load}, {"create", report.create}, {"first run", report.timing.first}};
  for (const Span& call : report.timing.calls) phases.emplace_back("run", call);
  return trace_json(absl::StrCat(flags.model, " on ", describe_target(report.target)), phases,
                    report.profile);
}

}  // namespace

void bench_command(const Flags& flags) {
  BenchReport report;
  std::optional<Model> model;
  report.load = span_of([&] { model = value_or_throw(Model::load(flags.model)); });
  require_array_output(flags, *model);
  require_trace_output(flags, *model);
  const auto [source, spec] = given_inputs(flags, *model);
  report.inputs = complete_inputs(source, spec);
  std::optional<Session> session;
  report.create = span_of([&] {
    report.target = choose_target(flags);
    session = value_or_throw(Session::create(*model, session_options(flags, report.target)));
  });
  report.timing = time_session(*session, report.inputs,
                               flags.host_data ? Device::kCpu : session->device(), flags.seconds);
  if (flags.profile || !flags.trace.empty()) {
    session.reset();  // The profile needs its memory.
    const EngineOptions options =
        engine_options(session_options(flags, report.target), report.target);
    report.profile = profile_nodes(source, options, report.inputs, flags.seconds);
  }
  if (!flags.output.empty()) write_outputs(flags, copies_on(Device::kCpu, report.timing.outputs));
  if (!flags.trace.empty()) replace_file(flags.trace, report_trace(report, flags));
  if (!flags.profile) report.profile.clear();
  std::cout << (flags.json ? report_json(report, flags) : report_text(report, flags));
}

}  // namespace fuseline::cli
