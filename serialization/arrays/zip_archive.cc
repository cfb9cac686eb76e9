#include "serialization/arrays/zip_archive.h"

#include <zip.h>

#include <array>
#include <memory>
#include <utility>

#include "graph/error.h"

namespace fuseline {
namespace {

// Deflate, which NumPy uses, cannot pack more tightly than this.
constexpr std::size_t kMostCompression = 1032;

using ZipSource = std::unique_ptr<zip_source_t, decltype(&zip_source_free)>;
using ZipHandle = std::unique_ptr<zip_t, decltype(&zip_discard)>;

ZipSource zip_source_over(const std::vector<std::string_view>& pieces) {
  std::vector<zip_buffer_fragment_t> fragments;
  for (const std::string_view piece : pieces) {
    // NOLINTNEXTLINE(*-const-cast): libzip only reads it.
    auto* data = reinterpret_cast<zip_uint8_t*>(const_cast<char*>(piece.data()));
    if (!piece.empty()) fragments.push_back({data, piece.size()});
  }
  ZipSource source(
      zip_source_buffer_fragment_create(fragments.data(), fragments.size(), 0, nullptr),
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

// Passes what `read` gives to `use`, a block at a time.
template <class Read, class Use>
void drain_zip_stream(Read read, Use use, std::size_t most_bytes = -1) {
  std::array<char, 1 << 16> block;
  while (const zip_int64_t count = read(block.data(), block.size())) {
    if (count < 0 || count > most_bytes) invalid("the archive is truncated or damaged");
    most_bytes -= count;
    use(std::string_view(block.data(), count));
  }
}

}  // namespace

ZipEntries unzip(std::string_view archive) {
  const ZipSource source = zip_source_over({archive});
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
    // It grows only as data arrives, so a size that an archive merely claims costs nothing.
    std::string contents;
    drain_zip_stream(
        [&](char* block, std::size_t size) { return zip_fread(file.get(), block, size); },
        [&](std::string_view block) { contents += block; }, entry.size);
    entries[entry.name] = std::move(contents);
  }
  return entries;
}

void write_zip(const ZipPieces& entries, std::ostream& out) {
  // libzip writes nothing at all for an empty archive, which is just this closing record.
  if (entries.empty()) {
    out << std::string("PK\5\6").append(18, '\0');
    return;
  }
  const ZipSource source = zip_source_over({});
  ZipHandle zip = open_zip(source, ZIP_TRUNCATE);
  const auto require = [&](bool succeeded) {
    if (!succeeded) internal_error("cannot pack an archive: ", zip_strerror(zip.get()));
  };
  for (const auto& [name, pieces] : entries) {
    const ZipSource entry = zip_source_over(pieces);
    const zip_int64_t index = zip_file_add(zip.get(), name.c_str(), entry.get(), 0);
    require(index >= 0);
    zip_source_keep(entry.get());
    require(zip_set_file_compression(zip.get(), index, ZIP_CM_STORE, 0) == 0);
  }
  require(zip_close(zip.get()) == 0);
  std::ignore = zip.release();  // Closing has freed it.
  if (zip_source_open(source.get()) != 0) internal_error("cannot read a packed archive");
  drain_zip_stream(
      [&](char* block, std::size_t size) { return zip_source_read(source.get(), block, size); },
      [&](std::string_view block) { out << block; });
}

}  // namespace fuseline
