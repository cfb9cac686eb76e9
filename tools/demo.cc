// What tools/demo runs: two models, each fused and unfused on the best device.
#include <iostream>

#include "absl/strings/str_format.h"
#include "examples/models.h"
#include "runtime/engine.h"
#include "tools/cli/flags.h"
#include "tools/cli/timing.h"
#include "tools/conformance/compare.h"
#include "tools/dump/dump.h"

namespace fuseline::cli {
namespace {

constexpr double kDemoSeconds = 0.3;

void show_plan(const Model& model, const Tensors& inputs, const Target& target) {
  const auto binding = Engine(source_of(model), engine_options({}, target)).bind(inputs);
  const Variant& variant = *binding->variant;
  const Dump dump = {
      *variant.graph, "plan", target.name, {}, variant.executable->describe(binding->sizes), {}};
  std::cout << "  " << headline(dump) << "\n";
  for (const std::string& fusion : describe_fusions(dump.graph)) {
    std::cout << "    " << fusion << "\n";
  }
}

void demonstrate(const char* title, const Model& model, const Sizes& sizes, const Target& target) {
  const Tensors inputs = make_inputs(source_of(model), {.sizes = sizes});
  std::cout << "\n" << title << ", on " << describe_shapes(inputs) << "\n";
  show_plan(model, inputs, target);
  std::cout.flush();
  const auto time = [&](const SessionOptions& options) {
    const Session session = value_or_throw(Session::create(model, options));
    return time_session(session, inputs, session.device(), kDemoSeconds);
  };
  const Timing fused = time({});
  const Timing unfused = time({.precision = Precision::kStrict, .fusion = false});
  const Comparison comparison =
      compare(copies_on(Device::kCpu, fused.outputs), copies_on(Device::kCpu, unfused.outputs),
              {.fast = target.device == Device::kCuda});
  if (!comparison.fault.empty()) internal_error("against unfused execution, ", comparison.fault);
  std::cout << absl::StrFormat("  error against unfused float32: %.1e of the largest value\n",
                               comparison.error)
            << absl::StrFormat("  time: %.3f ms fused, %.3f ms unfused\n", fused.median_us() / 1e3,
                               unfused.median_us() / 1e3);
}

absl::Status run_demo() {
  const Target target = choose_target({});
  const bool on_gpu = target.device == Device::kCuda;
  demonstrate("Triangle multiplicative update", value_or_throw(examples::triangle_block(128, 128)),
              {{"batch", 1}, {"n", on_gpu ? 512 : 128}}, target);
  demonstrate("Six LSTM layers and a linear one",
              value_or_throw(examples::lstm_classifier(128, 256, 6, 10)),
              {{"batch", 10}, {"steps", on_gpu ? 512 : 128}}, target);
  return absl::OkStatus();
}

}  // namespace
}  // namespace fuseline::cli

int main() {
  const absl::Status status = fuseline::guarded(fuseline::cli::run_demo);
  if (!status.ok()) std::cerr << "error: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
