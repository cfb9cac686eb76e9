// ZIP archives in memory.
#pragma once

#include <map>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

namespace fuseline {

// The contents of each file, by its name.
using ZipEntries = std::map<std::string, std::string>;

ZipEntries unzip(std::string_view archive);

// For each file, by its name, the pieces that make up its contents.
using ZipPieces = std::map<std::string, std::vector<std::string_view>>;

// As ZIP64, without compression.
void write_zip(const ZipPieces& entries, std::ostream& out);

}  // namespace fuseline
