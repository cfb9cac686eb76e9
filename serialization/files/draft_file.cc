#include "serialization/files/draft_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"

namespace fuseline {
namespace {

constinit std::atomic<const char*> newest_hidden_name = nullptr;

void remove_draft_and_die(int signal) {
  if (const char* name = newest_hidden_name.load()) unlink(name);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

DraftFile::DraftFile(std::filesystem::path target, bool may_be_nameless)
    : target_(std::move(target)),
      hidden_(target_.parent_path() /
              absl::StrCat(".fuseline-", absl::Hex(std::random_device()()))),
      path_(hidden_) {
  constexpr mode_t kReadAndWrite = 0666;  // Less the umask.
  const std::filesystem::path descriptors = "/proc/self/fd";
  if (std::error_code absent; may_be_nameless && std::filesystem::exists(descriptors, absent)) {
    const std::filesystem::path folder = target_.parent_path() / ".";
    nameless_ = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kReadAndWrite);
  }
  if (nameless_ >= 0) path_ = descriptors / std::to_string(nameless_);
  newest_hidden_name = hidden_.c_str();
}

DraftFile::~DraftFile() {
  unlink(hidden_.c_str());
  const char* own = hidden_.c_str();
  newest_hidden_name.compare_exchange_strong(own, nullptr);
  if (nameless_ >= 0) close(nameless_);
}

std::error_code DraftFile::replace_target() {
  namespace fs = std::filesystem;
  // A link cannot replace a file, so a nameless draft takes the hidden name for a moment.
  if (nameless_ >= 0 &&
      linkat(AT_FDCWD, path_.c_str(), AT_FDCWD, hidden_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    return {errno, std::generic_category()};
  }
  std::error_code error;
  if (const fs::file_status old = fs::status(target_, error); fs::exists(old)) {
    fs::permissions(hidden_, old.permissions(), error);
  }
  fs::rename(hidden_, target_, error);
  return error;
}

void remove_draft_when_interrupted() {
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ}) {
    // One that is ignored, as under nohup, stays so.
    const auto before = std::signal(signal, remove_draft_and_die);
    if (before != SIG_DFL) std::signal(signal, before);
  }
}

}  // namespace fuseline
