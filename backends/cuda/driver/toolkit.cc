#include "backends/cuda/driver/toolkit.h"

#include <cuda.h>
#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "graph/error.h"

namespace fuseline::cuda {
namespace {

// `function` is one that any usable version has.
SharedLibrary open_usable(const char* name, const char* stem, const char* function) {
  require_recent_driver();
  std::vector<int> majors = {13, 12};
  const std::optional<int> driver = driver_version();
  std::erase_if(majors, [&](int major) { return driver && major > *driver / 1000; });
  const int newest = majors.front();
  const auto file_of = [&](int major) { return absl::StrCat(stem, ".so.", major); };
  std::ranges::stable_partition(majors, [&](int major) {
    return dlopen(file_of(major).c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr;
  });
  std::string causes;
  for (const int major : majors) {
    try {
      SharedLibrary library(file_of(major));
      std::ignore = library.function<void*>(function);
      return library;
    } catch (const Error& error) {
      absl::StrAppend(&causes, causes.empty() ? "" : "; ", error.what());
    }
  }
  throw Error(absl::StatusCode::kUnavailable,
              absl::StrCat("there is no ", name, " for CUDA ", newest,
                           newest == 12 ? ", the newest that the driver runs" : " or 12", " (",
                           causes, "). Install the CUDA ", newest,
                           " toolkit, or `pip install fuseline[cuda", newest, "]`"));
}

// NVRTC opens its builtins by name alone, which fails where it lies off the loader's path, as in
// NVIDIA's wheel. A library that is loaded already answers to that name.
void preload_builtins(const SharedLibrary& nvrtc) {
  int major = 0;
  int minor = 0;
  nvrtc.function<decltype(&nvrtcVersion)>("nvrtcVersion")(&major, &minor);
  const std::filesystem::path folder = std::filesystem::path(nvrtc.path()).parent_path();
  dlopen((folder / absl::StrCat("libnvrtc-builtins.so.", major, ".", minor)).c_str(), RTLD_LAZY);
}

}  // namespace

std::optional<int> driver_version() {
  try {
    int version = 0;
    SharedLibrary("libcuda.so.1")
        .function<decltype(&cuDriverGetVersion)>("cuDriverGetVersion")(&version);
    return version > 0 ? std::optional(version) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void require_recent_driver() {
  if (const std::optional<int> driver = driver_version(); driver && *driver < 12000) {
    throw Error(absl::StatusCode::kUnavailable,
                absl::StrCat("the driver is for CUDA ", *driver / 1000,
                             "; install one for CUDA 12 or later"));
  }
}

const SharedLibrary& nvrtc_library() {
  static const auto* const library = [] {
    auto* opened = new SharedLibrary(open_usable("NVRTC", "libnvrtc", "nvrtcVersion"));
    preload_builtins(*opened);
    return opened;
  }();
  return *library;
}

const SharedLibrary& cublas_library() {
  static const auto* const library =
      new SharedLibrary(open_usable("cuBLASLt", "libcublasLt", "cublasLtGetVersion"));
  return *library;
}

}  // namespace fuseline::cuda
