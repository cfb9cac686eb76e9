#include "backends/cuda/execution/kernel_cache.h"

#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <future>
#include <optional>
#include <random>
#include <sstream>
#include <thread>
#include <tuple>

#include "absl/strings/ascii.h"
#include "backends/cuda/driver/compiler.h"

namespace fuseline::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kDigestLength = 32;
constexpr std::string_view kEntryExtension = ".kernel";

std::string digest_of(const std::string& bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return absl::StrCat(absl::Hex(hash.high64, absl::kZeroPad16),
                      absl::Hex(hash.low64, absl::kZeroPad16));
}

// An entry is a digest of its name and its cubin, and then the cubin.
std::string entry_digest(const fs::path& file, const std::string& cubin) {
  return digest_of(file.filename().string() + cubin);
}

std::optional<std::string> read_cache_entry(const fs::path& file) {
  std::ostringstream contents;
  contents << std::ifstream(file, std::ios::binary).rdbuf();
  const std::string entry = std::move(contents).str();
  if (entry.size() <= kDigestLength) return std::nullopt;
  std::string cubin = entry.substr(kDigestLength);
  if (!entry.starts_with(entry_digest(file, cubin))) return std::nullopt;
  return cubin;
}

void write_cache_entry(const fs::path& file, const std::string& cubin) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  const fs::path temporary = absl::StrCat(file.string(), ".", std::random_device()());
  std::ofstream stream(temporary, std::ios::binary);
  stream << entry_digest(file, cubin) << cubin;
  stream.close();
  if (stream) fs::rename(temporary, file, error);
  fs::remove(temporary, error);
}

// An entry's time of writing stands for its last use. It is renewed seldom, to spare the disk.
void note_use(const fs::path& file) {
  std::error_code error;
  const fs::file_time_type now = fs::file_time_type::clock::now();
  const fs::file_time_type written = fs::last_write_time(file, error);
  if (!error && written < now - std::chrono::days(1)) fs::last_write_time(file, now, error);
}

// An entry, or one that a process died while writing. The folder may hold others' files too.
bool is_cache_file(std::string_view name) {
  if (name.size() <= kDigestLength) return false;
  const std::string_view rest = name.substr(kDigestLength);
  return std::ranges::all_of(name.substr(0, kDigestLength), absl::ascii_isxdigit) &&
         rest.starts_with(kEntryExtension) &&
         rest.find_first_not_of(".0123456789", kEntryExtension.size()) == std::string_view::npos;
}

// Deletes the entries used least recently, until the rest fit.
void trim_cache(const fs::path& folder, std::uintmax_t most_bytes) {
  std::vector<std::tuple<fs::file_time_type, std::uintmax_t, fs::path>> files;
  std::error_code error;
  for (fs::directory_iterator at(folder, error); !error && at != end(at); at.increment(error)) {
    if (!is_cache_file(at->path().filename().native())) continue;
    std::error_code gone;
    const std::uintmax_t bytes = at->file_size(gone);
    if (!gone) files.emplace_back(at->last_write_time(gone), bytes, at->path());
  }
  std::ranges::sort(files, std::greater());
  std::uintmax_t total = 0;
  for (const auto& [time, bytes, path] : files) {
    total += bytes;
    if (total > most_bytes) fs::remove(path, error);
  }
}

// Calls `work` with each index below `count`, on up to one thread for each core.
template <class Work>
void spread_over_cores(std::size_t count, const Work& work) {
  std::atomic<std::size_t> next = 0;
  std::vector<std::future<void>> workers(
      std::min<std::size_t>(count, std::max(std::thread::hardware_concurrency(), 1U)));
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (std::size_t index = next++; index < count; index = next++) work(index);
    });
  }
  for (std::future<void>& worker : workers) worker.get();
}

fs::path path_from_environment(const char* variable) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

}  // namespace

fs::path kernel_cache_folder() {
  if (fs::path own = path_from_environment("FUSELINE_CACHE_DIR"); !own.empty()) return own;
  if (const fs::path xdg = path_from_environment("XDG_CACHE_HOME"); !xdg.empty()) {
    return xdg / "fuseline";
  }
  const fs::path home = path_from_environment("HOME");
  return home.empty() ? home : home / ".cache" / "fuseline";
}

std::vector<std::string> cached_cubins(std::span<const std::shared_ptr<const Kernel>> kernels,
                                       const Target& target, const fs::path& folder,
                                       std::uintmax_t most_bytes) {
  if (kernels.empty()) return {};
  const std::string compiler = digest_of(compiler_identity(target));
  std::vector<std::string> cubins(kernels.size());
  std::atomic<bool> has_grown = false;
  spread_over_cores(kernels.size(), [&](std::size_t index) {
    const Kernel& kernel = *kernels[index];
    const std::string key = absl::StrCat(compiler, kernel.reliefs, "\n", kernel.source);
    const fs::path file = folder / digest_of(key).append(kEntryExtension);
    if (auto stored = folder.empty() ? std::nullopt : read_cache_entry(file)) {
      cubins[index] = *std::move(stored);
      note_use(file);
      return;
    }
    cubins[index] = compile(kernel, target).cubin;
    if (folder.empty()) return;
    write_cache_entry(file, cubins[index]);
    has_grown = true;
  });
  if (has_grown) trim_cache(folder, most_bytes);
  return cubins;
}

}  // namespace fuseline::cuda
