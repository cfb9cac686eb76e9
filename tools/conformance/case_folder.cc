#include "tools/conformance/case_folder.h"

#include <algorithm>

#include "serialization/arrays/arrays.h"

namespace fuseline {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> sorted_entries(const fs::path& folder, const std::string& prefix) {
  std::vector<fs::path> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.path().filename().string().starts_with(prefix)) entries.push_back(entry.path());
  }
  std::ranges::sort(entries);
  return entries;
}

fs::path numbered_file(const fs::path& folder, const std::string& role, std::size_t number) {
  return folder / absl::StrCat(role, "_", number, ".pb");
}

Tensors read_numbered(const fs::path& folder, const std::string& role,
                      const std::vector<std::string>& names) {
  if (const fs::path extra = numbered_file(folder, role, names.size()); fs::exists(extra)) {
    invalid(extra.string(), " is one too many: the model has ", names.size(), " ", role, "s");
  }
  Tensors tensors;
  for (std::size_t i = 0; i < names.size(); ++i) {
    tensors[names[i]] = read_array(numbered_file(folder, role, i));
  }
  return tensors;
}

// Further files give optional inputs. Their order is then open, so each file's own name counts.
std::vector<std::string> names_of_input_files(const fs::path& folder, const Model& model) {
  std::vector<std::string> names = model.input_names();
  const std::size_t required = names.size();
  for (const std::string& name : model.optional_input_names()) {
    if (fs::exists(numbered_file(folder, "input", names.size()))) names.push_back(name);
  }
  for (std::size_t i = 0; names.size() > required && i < names.size(); ++i) {
    std::string stored = stored_array_name(numbered_file(folder, "input", i));
    if (!stored.empty()) names[i] = std::move(stored);
  }
  return names;
}

}  // namespace

std::vector<fs::path> find_cases(const fs::path& folder) {
  if (fs::exists(folder / kCaseModel)) return {folder};
  std::vector<fs::path> cases;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_directory() && fs::exists(entry.path() / kCaseModel)) cases.push_back(entry);
  }
  std::ranges::sort(cases);
  return cases;
}

std::vector<DataSet> read_data_sets(const fs::path& folder, const Model& model) {
  std::vector<DataSet> data_sets;
  for (const fs::path& path : sorted_entries(folder, "test_data_set_")) {
    DataSet data_set = {
        path.filename(), read_numbered(path, "input", names_of_input_files(path, model)), {}};
    if (!sorted_entries(path, "output_").empty()) {
      data_set.stored = read_numbered(path, "output", model.output_names());
    }
    data_sets.push_back(std::move(data_set));
  }
  return data_sets;
}

}  // namespace fuseline
