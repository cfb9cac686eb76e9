#include "serialization/zip_archive.h"

#include <zip.h>

#include <array>
#include <memory>

#include "graph/error.h"

namespace fuseline {
namespace {

// Deflate, which NumPy uses, cannot pack more tightly than this.
constexpr std::size_t kMostCompression = 1032;

using ZipSource = std::unique_ptr<zip_source_t, decltype(&zip_source_free)>;
using ZipHandle = std::unique_ptr<zip_t, decltype(&zip_discard)>;

ZipSource zip_source_over(std::string_view bytes) {
  ZipSource source(zip_source_buffer_create(bytes.data(), bytes.size(), 0, nullptr),
                   zip_source_free);
  if (source == nullptr) throw std::bad_alloc();
  return source;
}

ZipHandle open_zip(const ZipSource& source, int flags) {
  ZipHandle archive(zip_open_from_source(source.get(), flags, nullptr), zip_discard);
  if (archive == nullptr) invalid("the archive is truncated or damaged");
  zip_source_keep(source.get());  // The archive has taken over one reference.
  return archive;
}

// Grows only as data arrives, so a size that an archive merely claims costs nothing.
template <class Read>
std::string read_zip_stream(Read read, std::size_t most_bytes = -1) {
  std::string contents;
  std::array<char, 1 << 16> block;
  while (const zip_int64_t count = read(block.data(), block.size())) {
    if (count < 0 || count > most_bytes - contents.size()) {
      invalid("the archive is truncated or damaged");
    }
    contents.append(block.data(), count);
  }
  return contents;
}

}  // namespace

ZipEntries unzip(std::string_view archive) {
  const ZipSource source = zip_source_over(archive);
  const ZipHandle zip = open_zip(source, ZIP_RDONLY);
  ZipEntries entries;
  std::size_t room = kMostCompression * archive.size();
  for (zip_int64_t index = 0; index < zip_get_num_entries(zip.get(), 0); ++index) {
    zip_stat_t entry;
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(
        zip_fopen_index(zip.get(), index, 0), zip_fclose);
    if (file == nullptr || zip_stat_index(zip.get(), index, 0, &entry) != 0) {
      invalid("cannot unpack: ", zip_strerror(zip.get()));
    }
    if (entry.size > room) {
      invalid("the archive claims to unpack to more than ", kMostCompression, " times its size");
    }
    room -= entry.size;
    entries[entry.name] = read_zip_stream(
        [&](char* block, std::size_t size) { return zip_fread(file.get(), block, size); },
        entry.size);
  }
  return entries;
}

std::string zipped(const ZipEntries& entries) {
  // libzip writes nothing at all for an empty archive, which is just this closing record.
  if (entries.empty()) return std::string("PK\5\6").append(18, '\0');
  const ZipSource source = zip_source_over({});
  ZipHandle zip = open_zip(source, ZIP_TRUNCATE);
  const auto require = [&](bool succeeded) {
    if (!succeeded) internal_error("cannot pack an archive: ", zip_strerror(zip.get()));
  };
  for (const auto& [name, contents] : entries) {
    const ZipSource entry = zip_source_over(contents);
    const zip_int64_t index = zip_file_add(zip.get(), name.c_str(), entry.get(), 0);
    require(index >= 0);
    zip_source_keep(entry.get());
    require(zip_set_file_compression(zip.get(), index, ZIP_CM_STORE, 0) == 0);
  }
  require(zip_close(zip.get()) == 0);
  std::ignore = zip.release();  // Closing has freed it.
  if (zip_source_open(source.get()) != 0) internal_error("cannot read a packed archive");
  return read_zip_stream(
      [&](char* block, std::size_t size) { return zip_source_read(source.get(), block, size); });
}

}  // namespace fuseline
