#include "tools/cli/output_file.h"

#include <filesystem>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "serialization/arrays/arrays.h"
#include "serialization/files/files.h"
#include "serialization/model_source.h"

namespace fuseline::cli {
namespace {

// In lower case. A name without one, such as /dev/stdout, promises no format.
std::string extension_of(const std::string& file) {
  return absl::AsciiStrToLower(std::filesystem::path(file).extension().string());
}

}  // namespace

void require_safe_output(const std::string& output, const Flags& flags, const Model& model) {
  if (output.empty()) return;
  require_other_file(output, flags.model, "the model itself");
  for (const std::filesystem::path& weights : ModelAccess::source(model).onnx.external_files) {
    require_other_file(output, weights, "the model's external data");
  }
  require_other_file(output, flags.input_archive, "the file of --inputs");
  for (const auto& [name, file] : input_files(flags, source_of(model))) {
    require_other_file(output, file, absl::StrCat("the file of input '", name, "'"));
  }
  require_replaceable(output);
  const std::filesystem::path folder = std::filesystem::path(output).parent_path();
  if (!folder.empty() && !std::filesystem::is_directory(folder)) {
    invalid("cannot write ", output, ": there is no folder ", folder.string());
  }
}

void require_array_output(const Flags& flags, const Model& model) {
  require_safe_output(flags.output, flags, model);
  const std::string extension = extension_of(flags.output);
  if (!extension.empty() && extension != ".npz" && extension != ".npy") {
    invalid("cannot write ", flags.output, ": outputs are written as .npz or .npy, not as ",
            extension);
  }
  const std::vector<std::string> names = model.output_names();
  if (const std::size_t count = std::set(names.begin(), names.end()).size();
      extension == ".npy" && count != 1) {
    invalid(flags.output, " can hold one array, but the model has ", count,
            " outputs: name a .npz");
  }
}

void require_trace_output(const Flags& flags, const Model& model) {
  if (flags.trace.empty()) return;
  require_safe_output(flags.trace, flags, model);
  const std::string extension = extension_of(flags.trace);
  if (!extension.empty() && extension != ".json") {
    invalid("cannot write ", flags.trace, ": a trace is written as .json, not as ", extension);
  }
  if (!flags.output.empty() &&
      std::filesystem::weakly_canonical(std::filesystem::absolute(flags.trace)) ==
          std::filesystem::weakly_canonical(std::filesystem::absolute(flags.output))) {
    invalid("cannot write ", flags.trace, ": it is also the file of --output");
  }
}

void write_outputs(const Flags& flags, const Tensors& outputs) {
  if (extension_of(flags.output) == ".npy") {
    write_npy(flags.output, outputs.begin()->second);
  } else if (!flags.output.empty()) {
    write_npz(flags.output, outputs);
  }
}

std::string dump_format(const Flags& flags) {
  // An empty format is one that people expect of such a file, and that is not written.
  static const std::map<std::string, std::string> kFormats = {
      {".json", "json"}, {".dot", "dot"}, {".gv", "dot"}, {".svg", "svg"}, {".onnx", "onnx"},
      {".csv", ""},      {".gif", ""},    {".jpeg", ""},  {".jpg", ""},    {".npy", ""},
      {".npz", ""},      {".pdf", ""},    {".png", "png"}};
  const std::string extension = extension_of(flags.output);
  const auto promised = kFormats.find(extension);
  if (promised == kFormats.end()) {
    if (!flags.format.empty()) return flags.format;
    if (extension.empty() || extension == ".txt" || extension == ".log") return "text";
  } else if (!promised->second.empty()) {
    if (flags.format.empty() || flags.format == promised->second) return promised->second;
    invalid("cannot write ", flags.output, ": its name says ", promised->second,
            ", but --format says ", flags.format);
  }
  invalid("cannot write ", flags.output,
          ": a graph is written as .txt, .json, .dot, .svg, .png or .onnx, not as ", extension);
}

}  // namespace fuseline::cli
