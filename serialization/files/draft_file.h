#pragma once

#include <filesystem>

namespace fuseline {

// A new file that takes the place of `target` in one step, or else vanishes. Until then it has no
// name, so that not even a killed process leaves it behind. Where the file system cannot do that,
// as NFS cannot, it has a hidden one beside the target.
class DraftFile {
 public:
  explicit DraftFile(std::filesystem::path target, bool may_be_nameless = true);
  DraftFile(const DraftFile&) = delete;
  DraftFile& operator=(const DraftFile&) = delete;
  ~DraftFile();

  // What to open to write it.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  // It gets the permissions of a file that it replaces.
  [[nodiscard]] std::error_code replace_target();

 private:
  std::filesystem::path target_;
  std::filesystem::path hidden_;
  std::filesystem::path path_;
  int nameless_ = -1;  // A file descriptor.
};

// For a program that writes one draft at a time. The signals that would end the process now remove
// a draft with a hidden name first.
void remove_draft_when_interrupted();

}  // namespace fuseline
