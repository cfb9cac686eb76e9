#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "graph/error.h"

namespace fuseline {

// Runs `body`, and puts the file's name before the message of any Error from it.
template <class Body>
auto naming_file(const std::filesystem::path& path, Body&& body) {
  try {
    return body();
  } catch (const Error& error) {
    throw Error(error.code(), absl::StrCat(path.string(), ": ", error.what()));
  }
}

// The whole of a file, which may have at most `most_bytes`. Errors do not name it.
std::string read_file(const std::filesystem::path& path, std::size_t most_bytes = -1);
// Up to `bytes` from the start of a regular file; nothing for any other.
std::string read_file_start(const std::filesystem::path& path, std::size_t bytes);

// These two throw, naming `path`, if it should not be written: it is a folder or is read-only, or
// it is the file `other` under any name, which the message calls `what`.
void require_replaceable(const std::filesystem::path& path);
void require_other_file(const std::filesystem::path& path, const std::filesystem::path& other,
                        std::string_view what);

// Has `write` fill a new file, which then takes the place of `path` in one step. If anything fails,
// `path` is as it was. A device or a pipe is written in place.
void replace_file(const std::filesystem::path& path,
                  const std::function<void(std::ostream&)>& write);
void replace_file(const std::filesystem::path& path, std::string_view contents);

// What a file that starts with these bytes is, such as "an HTML page", if it is of a kind that
// people mistake for a model or an array. Otherwise empty.
std::string recognize_file(std::string_view contents);

}  // namespace fuseline
