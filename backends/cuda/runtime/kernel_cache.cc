#include "backends/cuda/runtime/kernel_cache.h"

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

#include "backends/cuda/compiler.h"

namespace fuseline::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kDigestLength = 32;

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
                                       const Target& target, const fs::path& folder) {
  if (kernels.empty()) return {};
  const std::string compiler = digest_of(compiler_identity(target));
  std::vector<std::string> cubins(kernels.size());
  spread_over_cores(kernels.size(), [&](std::size_t index) {
    const Kernel& kernel = *kernels[index];
    const fs::path file = folder / (digest_of(compiler + kernel.source) + ".kernel");
    if (auto stored = folder.empty() ? std::nullopt : read_cache_entry(file)) {
      cubins[index] = *std::move(stored);
      return;
    }
    cubins[index] = compile(kernel, target).cubin;
    if (!folder.empty()) write_cache_entry(file, cubins[index]);
  });
  return cubins;
}

}  // namespace fuseline::cuda
