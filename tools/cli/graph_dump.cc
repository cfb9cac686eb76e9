#include <iostream>

#include "runtime/engine.h"
#include "runtime/large_weights.h"
#include "serialization/export/export.h"
#include "serialization/files/files.h"
#include "serialization/model_source.h"
#include "tools/cli/commands.h"
#include "tools/cli/made_up.h"
#include "tools/cli/output_file.h"
#include "tools/dump/dump.h"

namespace fuseline::cli {
namespace {

void note_made_up_facts(const InputFacts& facts, const InputSpec& spec) {
  for (const auto& [name, value] : facts.values) {
    if (spec.values.contains(name)) continue;
    std::cerr << "note: the graph depends on the data of input '" << name
              << "', which is made up here; give it with --input\n";
  }
}

void note_why_shapes_are_fixed(const InputFacts& facts, const GraphSource& source) {
  if (facts.shapes.empty()) return;
  try {
    source.import({.values = facts.values, .size_names_differ = facts.size_names_differ});
  } catch (const UnknownSize& need) {
    std::cerr << "note: the model is compiled anew for each shape: " << need.what() << "\n";
  }
}

// The graph and all of its sizes, as a call on the CPU finds them for the given or made-up data.
Binding bind_by_running(Specializer& specializer, const InputSpec& spec) {
  const GraphSource& source = specializer.source();
  const Tensors inputs = complete_inputs(source, spec);
  const auto found = Engine(source, engine_options({}, Target())).bind(inputs);
  std::vector<Tensor> ordered;
  for (const DeclaredInput& input : source.inputs) ordered.push_back(inputs.at(input.name));
  Binding binding = *specializer.bind(ordered, 0, found->variant->facts.sizes);
  binding.sizes.insert(found->sizes.begin(), found->sizes.end());
  return binding;
}

std::string render(const Dump& dump, const Variant& variant, const std::string& format) {
  if (format == "json") return to_json(dump);
  if (format == "dot") return to_dot(dump);
  if (format == "svg" || format == "png") return to_picture(dump, format);
  if (format == "onnx") {
    Graph whole = dump.graph.clone();
    restore_large_weights(whole, variant.weights);
    return export_onnx(whole, variant.facts.values);
  }
  return to_text(dump);
}

}  // namespace

void graph_dump_command(const Flags& flags) {
  const Model model = value_or_throw(Model::load(flags.model));
  require_safe_output(flags.output, flags, model);
  const std::string format = dump_format(flags);
  const auto [source, spec] = given_inputs(flags, model);
  const bool imported = flags.stage == "imported";
  const bool planned = flags.stage == "plan";
  const Target target = imported ? Target() : choose_target(flags);
  EngineOptions options = engine_options(session_options(flags, target), target);
  if (imported) options.backend.passes.fusion = false;
  options.reference = !planned && flags.memory_limit == 0;  // Nothing needs lowering.

  Specializer specializer(source, options);
  Binding binding = {.variant = specializer.general_variant()};
  std::map<std::string, Extents> shapes;
  if (planned || binding.variant == nullptr || !spec.shapes.empty() || !spec.values.empty()) {
    const InputSpec workable = with_workable_sizes(source, spec);
    shapes = input_shapes(source, workable);
    binding = *specializer.bind(planning_inputs(source, workable));
  }
  if (binding.variant->waits_for_sizes() &&
      (planned || binding.variant->graph->outputs().empty())) {
    binding = bind_by_running(specializer, spec);
  }
  const Variant& variant = *binding.variant;
  note_made_up_facts(variant.facts, spec);
  note_why_shapes_are_fixed(variant.facts, source);

  Dump dump = {*variant.graph,  flags.stage, imported ? "" : target.name,
               variant.remarks, {},          shapes};
  dump.modules = ModuleNames(ModelAccess::source(model).onnx.graph);
  if (planned) dump.plan = variant.executable->describe(binding.sizes);
  if (flags.output.empty()) {
    std::cout << render(dump, variant, format);
  } else {
    replace_file(flags.output, render(dump, variant, format));
  }
}

}  // namespace fuseline::cli
