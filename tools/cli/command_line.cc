#include "tools/cli/command_line.h"

#include <CLI/CLI.hpp>
#include <functional>
#include <iostream>

#include "serialization/files/draft_file.h"
#include "tools/cli/commands.h"

namespace fuseline::cli {
namespace {

constexpr int kFailureExit = 1;
constexpr int kUsageExit = 2;

void add_choice(CLI::App& app, const char* name, std::string& value, const char* help,
                const std::vector<std::string>& choices) {
  app.add_option(name, value, help)->check(CLI::IsMember(choices))->capture_default_str();
}

void add_shared_flags(CLI::App& app, Flags& flags,
                      const std::vector<std::string>& devices = {"auto", "cpu", "cuda"}) {
  add_choice(app, "--device", flags.device, "auto takes the GPU if one is usable", devices);
  add_choice(app, "--precision", flags.precision,
             "fast lets a GPU round matrix operands as TF32 does", {"fast", "strict"});
  app.add_flag("--no-fusion", flags.no_fusion, "Run every op on its own");
  app.add_option("--threads", flags.threads, "CPU threads; 0 takes one for each core")
      ->check(CLI::Range(0, 1024));
  app.add_option("--memory-limit", flags.memory_limit,
                 "The most workspace for one call, such as 2GiB")
      ->transform(CLI::AsSizeValue(true).description(""))
      ->type_name("SIZE");
  app.add_option("--shape", flags.shapes,
                 "An input's shape; its sizes carry over to the other inputs")
      ->type_name("NAME=AxBxC")
      ->allow_extra_args(false);
  app.add_option("--input", flags.inputs, "An input's data, from a .npy or .pb file")
      ->type_name("NAME=FILE")
      ->allow_extra_args(false);
  app.add_option("--inputs", flags.input_archive, "Inputs by name")->type_name("FILE.npz");
}

void add_model(CLI::App& app, Flags& flags) {
  app.add_option("MODEL", flags.model, "An ONNX file")->required()->type_name("");
}

CLI::App* add_model_command(CLI::App& app, const char* name, const char* help, Flags& flags) {
  CLI::App* command = app.add_subcommand(name, help);
  add_model(*command, flags);
  add_shared_flags(*command, flags);
  command->add_option("--output", flags.output, "Where to write the outputs")
      ->type_name("FILE.npz");
  return command;
}

// `command` returns whether it succeeded.
int parse_and_run(CLI::App& app, int argc, char** argv, const std::function<bool()>& command) {
  app.set_version_flag("--version", "Fuseline " FUSELINE_VERSION);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageExit;
  }
  remove_draft_when_interrupted();
  const absl::StatusOr<bool> succeeded = guarded([&]() -> absl::StatusOr<bool> {
    const bool result = command();
    if (!std::cout.flush()) exhausted("cannot write to standard output");
    return result;
  });
  if (!succeeded.ok()) std::cerr << "error: " << succeeded.status().message() << "\n";
  return succeeded.value_or(false) ? 0 : kFailureExit;
}

}  // namespace

int fuseline_main(int argc, char** argv) {
  Flags flags;
  CLI::App app("Runs, checks and times ONNX models.", "fuseline");
  app.require_subcommand(1);
  CLI::App* run = add_model_command(app, "run", "Run a model once", flags);
  run->add_option("--seed", flags.seed, "For the model's random ops, which otherwise differ");

  CLI::App* check =
      app.add_subcommand("check", "Compare fused with unfused execution, and with stored outputs");
  check->add_option("MODEL|FOLDER", flags.cases, "ONNX files, case folders, or folders of cases")
      ->required()
      ->type_name("");
  add_shared_flags(*check, flags);

  CLI::App* bench =
      add_model_command(app, "bench", "Time single calls, with the data on the device", flags);
  bench->add_flag("--json", flags.json, "Print JSON");
  bench->add_flag("--profile", flags.profile, "Also time each node on its own");
  bench->add_option("--trace", flags.trace, "Write a timeline that Perfetto opens")
      ->type_name("FILE.json");
  bench->add_flag("--host-data", flags.host_data,
                  "Keep the data on the host, so that the times include the transfers");
  bench->add_option("--seconds", flags.seconds, "Stop timing after about this long")
      ->check(CLI::Range(0.0, 3600.0))
      ->capture_default_str();

  CLI::App* info = app.add_subcommand(
      "info", "Describe a model without running it, or else this machine's devices");
  const CLI::Option* described =
      info->add_option("MODEL", flags.model, "An ONNX file")->type_name("");

  return parse_and_run(app, argc, argv, [&] {
    if (described->count() > 0) return model_info_command(flags);
    if (info->parsed()) info_command();
    if (check->parsed()) return check_command(flags);
    if (run->parsed()) run_command(flags);
    if (bench->parsed()) bench_command(flags);
    return true;
  });
}

int graph_dump_main(int argc, char** argv) {
  Flags flags;
  CLI::App app("Shows what Fuseline fuses in a model, what it does not, and the plan.",
               "graph-dump");
  add_model(app, flags);
  add_choice(app, "--stage", flags.stage, "How far to compile", {"imported", "fused", "plan"});
  add_choice(app, "--format", flags.format, "By default, the extension of --output, or text",
             {"text", "json", "dot", "svg", "png", "onnx"});
  app.add_option("--output", flags.output, "Where to write, instead of standard output")
      ->type_name("FILE");
  add_shared_flags(app, flags, {"auto", "cpu", "cuda", "h100", "a100"});
  return parse_and_run(app, argc, argv, [&] {
    graph_dump_command(flags);
    return true;
  });
}

}  // namespace fuseline::cli
