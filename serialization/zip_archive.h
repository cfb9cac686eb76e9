// ZIP archives in memory.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace fuseline {

// The contents of each file, by its name.
using ZipEntries = std::map<std::string, std::string>;

ZipEntries unzip(std::string_view archive);
// Without compression.
std::string zipped(const ZipEntries& entries);

}  // namespace fuseline
