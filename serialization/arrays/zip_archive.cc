// The records are those of PKWARE's APPNOTE, and zlib does the rest. Every package of libzip links
// OpenSSL, which the wheel would then have to carry.
#include "serialization/arrays/zip_archive.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "graph/error.h"

namespace fuseline {
namespace {

constexpr std::string_view kZipFileMagic = "PK\3\4";
constexpr std::string_view kZipListingMagic = "PK\1\2";
constexpr std::string_view kZipEndMagic = "PK\5\6";
constexpr std::string_view kZip64EndMagic = "PK\6\6";
constexpr std::string_view kZip64LocatorMagic = "PK\6\7";
constexpr std::size_t kZipEndBytes = 22;
constexpr std::size_t kZip64LocatorBytes = 20;
constexpr std::uint64_t kZip64Version = 45;
constexpr std::uint64_t kZip64ExtraTag = 1;
// In a field of 32 bits, this says that ZIP64 has the value.
constexpr std::uint64_t kSeeZip64 = 0xFFFF'FFFF;
constexpr std::uint64_t kZipEncryptedFlag = 1;
constexpr std::uint64_t kZipUtf8Flag = 1 << 11;
constexpr std::uint64_t kZipStored = 0;
// Deflate, which NumPy uses, cannot pack more tightly than this.
constexpr std::size_t kMostCompression = 1032;

void require_intact_zip(bool is_intact) {
  if (!is_intact) invalid("the archive is truncated or damaged");
}

std::uint64_t zip_checksum(std::string_view bytes, std::uint64_t before = 0) {
  if (bytes.empty()) return before;  // zlib would start again at a null pointer.
  return crc32_z(before, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

// Takes fields off the front of some bytes.
class ZipFields {
 public:
  explicit ZipFields(std::string_view bytes) : rest_(bytes) {}
  ZipFields(std::string_view archive, std::uint64_t offset, std::string_view magic)
      : rest_(archive) {
    bytes(offset);
    expect(magic);
  }

  [[nodiscard]] bool empty() const { return rest_.empty(); }
  void expect(std::string_view magic) { require_intact_zip(bytes(magic.size()) == magic); }

  std::string_view bytes(std::uint64_t count) {
    require_intact_zip(count <= rest_.size());
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  std::uint64_t number(int width) {
    std::uint64_t value = 0;
    for (int shift = 0; const unsigned char byte : bytes(width)) {
      value |= std::uint64_t{byte} << std::exchange(shift, shift + 8);
    }
    return value;
  }

 private:
  std::string_view rest_;
};

// What the archive's directory says of a file.
struct ZipListing {
  std::string_view name;
  std::uint64_t flags = kZipUtf8Flag;
  std::uint64_t method = kZipStored;
  std::uint64_t checksum = 0;
  std::uint64_t size = 0;
  std::uint64_t packed_size = 0;
  std::uint64_t offset = 0;
};

std::string_view find_zip_directory(std::string_view archive) {
  const std::size_t end_offset = archive.rfind(kZipEndMagic, archive.size() - kZipEndBytes);
  ZipFields end(archive, end_offset, kZipEndMagic);
  int width = 4;
  if (end_offset >= kZip64LocatorBytes &&
      archive.substr(end_offset - kZip64LocatorBytes).starts_with(kZip64LocatorMagic)) {
    ZipFields locator(archive, end_offset - kZip64LocatorBytes, kZip64LocatorMagic);
    locator.bytes(4);  // The disk.
    end = ZipFields(archive, locator.number(8), kZip64EndMagic);
    end.bytes(36);  // The record's size, versions, disks and counts.
    width = 8;
  } else {
    end.bytes(8);  // Disks and counts.
  }
  const std::uint64_t size = end.number(width);
  const std::uint64_t offset = end.number(width);
  // Otherwise this is the end of another archive, within one that was cut short.
  require_intact_zip(
      offset <= end_offset && size <= end_offset - offset &&
      archive.substr(offset + size).starts_with(width == 8 ? kZip64EndMagic : kZipEndMagic));
  return archive.substr(offset, size);
}

ZipListing read_zip_listing(ZipFields& directory) {
  ZipListing file;
  directory.expect(kZipListingMagic);
  directory.bytes(4);  // Versions.
  file.flags = directory.number(2);
  file.method = directory.number(2);
  directory.bytes(4);  // The time.
  file.checksum = directory.number(4);
  file.packed_size = directory.number(4);
  file.size = directory.number(4);
  const std::uint64_t name_bytes = directory.number(2);
  const std::uint64_t extra_bytes = directory.number(2);
  const std::uint64_t comment_bytes = directory.number(2);
  directory.bytes(8);  // The disk and attributes.
  file.offset = directory.number(4);
  file.name = directory.bytes(name_bytes);
  for (ZipFields extras(directory.bytes(extra_bytes)); !extras.empty();) {
    const std::uint64_t tag = extras.number(2);
    ZipFields extra(extras.bytes(extras.number(2)));
    for (std::uint64_t* field : {&file.size, &file.packed_size, &file.offset}) {
      if (tag == kZip64ExtraTag && *field == kSeeZip64) *field = extra.number(8);
    }
  }
  directory.bytes(comment_bytes);
  return file;
}

// The result grows only as data arrives, so a size that an archive merely claims costs nothing.
std::string inflated(std::string_view packed, std::uint64_t most_bytes) {
  z_stream stream = {};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  const absl::Cleanup end = [&] { inflateEnd(&stream); };
  std::string contents;
  std::array<char, 1 << 16> block;
  for (int status = Z_OK; status != Z_STREAM_END;) {
    const std::string_view rest = packed.substr(stream.total_in, block.size());
    stream.next_in = reinterpret_cast<const Bytef*>(rest.data());
    stream.avail_in = rest.size();
    stream.next_out = reinterpret_cast<Bytef*>(block.data());
    stream.avail_out = block.size();
    status = inflate(&stream, Z_NO_FLUSH);
    require_intact_zip((status == Z_OK || status == Z_STREAM_END) &&
                       stream.total_out <= most_bytes);
    contents.append(block.data(), block.size() - stream.avail_out);
  }
  return contents;
}

std::string unpack_zip_file(std::string_view archive, const ZipListing& file) {
  if ((file.flags & kZipEncryptedFlag) != 0) invalid("cannot unpack: the archive is encrypted");
  if (file.method != kZipStored && file.method != Z_DEFLATED) {
    invalid("cannot unpack: the compression is not Deflate, but method ", file.method);
  }
  ZipFields fields(archive, file.offset, kZipFileMagic);
  fields.bytes(22);  // What the directory says too.
  const std::uint64_t name_bytes = fields.number(2);
  fields.bytes(name_bytes + fields.number(2));
  const std::string_view packed = fields.bytes(file.packed_size);
  std::string contents =
      file.method == kZipStored ? std::string(packed) : inflated(packed, file.size);
  require_intact_zip(contents.size() == file.size && zip_checksum(contents) == file.checksum);
  return contents;
}

// Each pair is a width in bytes and a value.
std::string zip_numbers(std::initializer_list<std::pair<int, std::uint64_t>> fields) {
  std::string bytes;
  for (const auto& [width, value] : fields) {
    for (int i = 0; i < width; ++i) bytes += static_cast<char>(value >> 8 * i);
  }
  return bytes;
}

// The fields that a file's own header shares with its listing.
std::string common_zip_fields(const ZipListing& file, std::size_t extra_bytes) {
  constexpr std::uint64_t kStartOf1980 = 0x21'0000;
  return zip_numbers({{2, kZip64Version}, {2, file.flags}, {2, file.method}, {4, kStartOf1980}}) +
         zip_numbers({{4, file.checksum}, {4, kSeeZip64}, {4, kSeeZip64}}) +
         zip_numbers({{2, file.name.size()}, {2, extra_bytes}});
}

std::string zip_file_header(const ZipListing& file) {
  const std::string extra =
      zip_numbers({{2, kZip64ExtraTag}, {2, 16}, {8, file.size}, {8, file.size}});
  return std::string(kZipFileMagic) + common_zip_fields(file, extra.size()).append(file.name) +
         extra;
}

std::string zip_listing(const ZipListing& file) {
  const std::string extra =
      zip_numbers({{2, kZip64ExtraTag}, {2, 24}, {8, file.size}, {8, file.size}, {8, file.offset}});
  return std::string(kZipListingMagic) + zip_numbers({{2, kZip64Version}}) +
         common_zip_fields(file, extra.size()) +
         zip_numbers({{2, 0}, {8, 0}, {4, kSeeZip64}}).append(file.name) + extra;
}

}  // namespace

ZipEntries unzip(std::string_view archive) {
  ZipEntries entries;
  std::size_t room = kMostCompression * archive.size();
  for (ZipFields directory(find_zip_directory(archive)); !directory.empty();) {
    const ZipListing file = read_zip_listing(directory);
    if (file.size > room) {
      invalid("the archive claims to unpack to more than ", kMostCompression, " times its size");
    }
    room -= file.size;
    entries[std::string(file.name)] = unpack_zip_file(archive, file);
  }
  return entries;
}

void write_zip(const ZipPieces& entries, std::ostream& out) {
  std::string directory;
  std::uint64_t offset = 0;
  for (const auto& [name, pieces] : entries) {
    if (name.size() > 0xFFFF) invalid("a name of ", name.size(), " bytes does not fit an archive");
    ZipListing file = {.name = name, .offset = offset};
    for (const std::string_view piece : pieces) {
      file.checksum = zip_checksum(piece, file.checksum);
      file.size += piece.size();
    }
    const std::string header = zip_file_header(file);
    out << header;
    for (const std::string_view piece : pieces) out << piece;
    offset += header.size() + file.size;
    directory += zip_listing(file);
  }
  const std::uint64_t count = entries.size();
  // NumPy knows an empty archive by the last record being its first.
  if (count > 0) {
    out << directory << kZip64EndMagic
        << zip_numbers({{8, 44}, {2, kZip64Version}, {2, kZip64Version}, {8, 0}})
        << zip_numbers({{8, count}, {8, count}, {8, directory.size()}, {8, offset}})
        << kZip64LocatorMagic << zip_numbers({{4, 0}, {8, offset + directory.size()}, {4, 1}});
  }
  const std::uint64_t short_count = std::min<std::uint64_t>(count, 0xFFFF);
  out << kZipEndMagic << zip_numbers({{4, 0}, {2, short_count}, {2, short_count}})
      << zip_numbers({{4, std::min(directory.size(), kSeeZip64)}, {4, std::min(offset, kSeeZip64)}})
      << zip_numbers({{2, 0}});
}

}  // namespace fuseline
