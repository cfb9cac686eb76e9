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
std::string output_extension(const Flags& flags) {
  return absl::AsciiStrToLower(std::filesystem::path(flags.output).extension().string());
}

}  // namespace

void require_safe_output(const Flags& flags, const Model& model) {
  if (flags.output.empty()) return;
  require_other_file(flags.output, flags.model, "the model itself");
  for (const std::filesystem::path& weights : ModelAccess::source(model).onnx.external_files) {
    require_other_file(flags.output, weights, "the model's external data");
  }
  require_other_file(flags.output, flags.input_archive, "the file of --inputs");
  for (const auto& [name, file] : input_files(flags, source_of(model))) {
    require_other_file(flags.output, file, absl::StrCat("the file of input '", name, "'"));
  }
  require_replaceable(flags.output);
  const std::filesystem::path folder = std::filesystem::path(flags.output).parent_path();
  if (!folder.empty() && !std::filesystem::is_directory(folder)) {
    invalid("cannot write ", flags.output, ": there is no folder ", folder.string());
  }
}

void require_array_output(const Flags& flags, const Model& model) {
  require_safe_output(flags, model);
  const std::string extension = output_extension(flags);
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

void write_outputs(const Flags& flags, const Tensors& outputs) {
  if (output_extension(flags) == ".npy") {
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
      {".npz", ""},      {".pdf", ""},    {".png", ""}};
  const std::string extension = output_extension(flags);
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
          ": a graph is written as .txt, .json, .dot, .svg or .onnx, not as ", extension);
}

}  // namespace fuseline::cli
