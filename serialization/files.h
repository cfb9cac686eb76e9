#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace fuseline {

// The whole of a file. Errors do not name it.
std::string read_file(const std::filesystem::path& path);

// Has `write` fill a new file beside `path`, which then takes its place in one step. If anything
// fails, `path` is as it was. A device or a pipe is written in place.
void replace_file(const std::filesystem::path& path,
                  const std::function<void(std::ostream&)>& write);
void replace_file(const std::filesystem::path& path, std::string_view contents);

// What a file that starts with these bytes is, such as "an HTML page", if it is of a kind that
// people mistake for a model or an array. Otherwise empty.
std::string recognize_file(std::string_view contents);

}  // namespace fuseline
