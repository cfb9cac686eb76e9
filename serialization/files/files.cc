#include "serialization/files/files.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "serialization/files/draft_file.h"

namespace fuseline {
namespace {

[[noreturn]] void fail_on_file(const std::string& action, std::error_code error) {
  const bool is_missing = error == std::errc::no_such_file_or_directory;
  throw Error(is_missing ? absl::StatusCode::kNotFound : absl::StatusCode::kInvalidArgument,
              absl::StrCat("cannot ", action, ": ", error.message()));
}

std::error_code last_file_error() { return {errno, std::generic_category()}; }

void write_in_place(const std::filesystem::path& path,
                    const std::function<void(std::ostream&)>& write) {
  std::ofstream file(path, std::ios::binary);
  if (file) write(file);
  if (file) file.close();
  if (!file) fail_on_file("write the file", last_file_error());
}

// Protobuf's tags are control characters, and so are parts of the other formats' first bytes.
bool is_text(std::string_view start) {
  const auto is_control = [](char c) { return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c); };
  return !start.empty() && std::ranges::none_of(start, is_control);
}

// A failed download leaves a page, or the server's complaint, which is worth showing.
std::string describe_text(std::string start) {
  constexpr std::size_t kMostShown = 60;
  const std::string lower = absl::AsciiStrToLower(start);
  if (absl::StrContains(lower, "<!doctype html") || absl::StrContains(lower, "<html")) {
    return "an HTML page";
  }
  std::ranges::replace_if(start, std::not_fn(absl::ascii_isprint), ' ');
  absl::RemoveExtraAsciiWhitespace(&start);
  return absl::StrCat("text that begins '", start.substr(0, kMostShown), "'");
}

}  // namespace

std::string read_file(const std::filesystem::path& path, std::size_t most_bytes) {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail_on_file("open the file", last_file_error());
  const auto require_within = [&](std::size_t bytes) {
    if (bytes > most_bytes) invalid("the file is larger than the limit of ", most_bytes, " bytes");
  };
  std::string contents;
  std::error_code no_size;
  if (const std::size_t bytes = std::filesystem::file_size(path, no_size); !no_size) {
    require_within(bytes);
    contents.reserve(bytes);
  }
  std::array<char, 1 << 16> block;
  while (file.read(block.data(), block.size()) || file.gcount() > 0) {
    contents.append(block.data(), file.gcount());
    require_within(contents.size());
  }
  if (file.bad()) fail_on_file("read the file", last_file_error());
  return contents;
}

std::string read_file_start(const std::filesystem::path& path, std::size_t bytes) {
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return {};
  std::string start(bytes, '\0');
  std::ifstream file(path, std::ios::binary);
  start.resize(file.read(start.data(), std::ssize(start)).gcount());
  return start;
}

void require_replaceable(const std::filesystem::path& path) {
  namespace fs = std::filesystem;
  const auto refuse = [&](const auto&... why) {
    invalid("cannot write ", path.string(), ": ", why...);
  };
  std::error_code absent;
  const fs::file_status old = fs::status(path, absent);
  if (fs::is_directory(old)) refuse("it is a folder");
  // A rename would pass over the file's permissions, and so does the superuser.
  constexpr fs::perms kWritable =
      fs::perms::owner_write | fs::perms::group_write | fs::perms::others_write;
  if (fs::is_regular_file(old) &&
      ((old.permissions() & kWritable) == fs::perms::none || access(path.c_str(), W_OK) != 0)) {
    refuse("it is read-only");
  }
}

void require_other_file(const std::filesystem::path& path, const std::filesystem::path& other,
                        std::string_view what) {
  if (std::error_code absent; std::filesystem::equivalent(path, other, absent)) {
    invalid("cannot write ", path.string(), ": it is ", std::string(what));
  }
}

void replace_file(const std::filesystem::path& path,
                  const std::function<void(std::ostream&)>& write) {
  namespace fs = std::filesystem;
  require_replaceable(path);
  naming_file(path, [&] {
    std::error_code error;
    const fs::file_status old = fs::status(path, error);
    if (fs::exists(old) && !fs::is_regular_file(old)) {
      write_in_place(path, write);
      return;
    }
    // A link stays a link to the file that it names.
    DraftFile draft(fs::exists(old) ? fs::canonical(path) : path);
    write_in_place(draft.path(), write);
    error = draft.replace_target();
    if (error) fail_on_file("write the file", error);
  });
}

void replace_file(const std::filesystem::path& path, std::string_view contents) {
  replace_file(path, [&](std::ostream& file) { file << contents; });
}

std::string recognize_file(std::string_view contents) {
  using namespace std::string_view_literals;
  const std::string_view start = contents.substr(0, 1024);
  const auto has_at = [&](std::size_t offset, std::string_view text) {
    return offset <= start.size() && start.substr(offset).starts_with(text);
  };
  if (start.starts_with("version https://git-lfs")) {
    return "a Git LFS pointer (fetch the real file with 'git lfs pull')";
  }
  if (is_text(start)) return describe_text(std::string(start));
  if (start.starts_with("PK\3\4")) {
    const bool is_torch = start.find("data.pkl") != std::string_view::npos;
    return is_torch ? "a PyTorch checkpoint" : "a ZIP archive";
  }
  if (start.starts_with("\x80\x02") || start.starts_with("\x80\x03") ||
      start.starts_with("\x80\x04") || start.starts_with("\x80\x05")) {
    return "a Python pickle, such as a PyTorch checkpoint";
  }
  if (has_at(4, "\0\0\0\0{\""sv)) return "a safetensors file";
  if (has_at(2, "\0\0TFL3"sv)) return "a TensorFlow Lite model";
  if (has_at(2, "\0\0ORTM"sv)) return "a model in ONNX Runtime's own format";
  if (start.starts_with("GGUF")) return "a GGUF model";
  if (start.starts_with("\x89HDF")) return "an HDF5 file, such as a Keras model";
  if (start.starts_with("\x93NUMPY")) return "a NumPy array";
  if (start.starts_with("\x1f\x8b")) return "a gzip archive";
  return {};
}

}  // namespace fuseline
