#include <cublasLt.h>
#include <cudnn.h>
#include <nvrtc.h>

#include "backends/cuda/backend.h"
#include "backends/cuda/driver/driver.h"
#include "backends/cuda/execution/kernel_cache.h"

namespace fuseline::cuda {
namespace {

// `read` gives the version of the library `file`.
template <class Read>
std::string version_or_error(const std::string& file, Read read) {
  try {
    const SharedLibrary library(file);
    return absl::StrCat(read(library), " (", library.path(), ")");
  } catch (const Error& error) {
    return absl::StrCat("missing: ", error.what());
  }
}

std::string driver_version_in(const SharedLibrary& library) {
  int version = 0;
  library.function<decltype(&cuDriverGetVersion)>("cuDriverGetVersion")(&version);
  return absl::StrCat(version / 1000, ".", version % 1000 / 10);
}

std::string nvrtc_version_in(const SharedLibrary& library) {
  int major = 0;
  int minor = 0;
  library.function<decltype(&nvrtcVersion)>("nvrtcVersion")(&major, &minor);
  return absl::StrCat(major, ".", minor);
}

// cuBLAS and cuDNN give two decimal digits to each part.
auto version_from(const char* function) {
  return [function](const SharedLibrary& library) {
    const std::size_t version = library.function<std::size_t (*)()>(function)();
    return absl::StrCat(version / 10000, ".", version / 100 % 100, ".", version % 100);
  };
}

}  // namespace

std::vector<std::pair<std::string, std::string>> describe_environment() {
  const std::filesystem::path cache = kernel_cache_folder();
  return {
      {"CUDA driver", version_or_error("libcuda.so.1", driver_version_in)},
      {"NVRTC",
       version_or_error(absl::StrCat("libnvrtc.so.", CUDA_VERSION / 1000), nvrtc_version_in)},
      {"cuBLASLt", version_or_error(absl::StrCat("libcublasLt.so.", CUBLAS_VER_MAJOR),
                                    version_from("cublasLtGetVersion"))},
      {"cuDNN", version_or_error(absl::StrCat("libcudnn.so.", CUDNN_MAJOR),
                                 version_from("cudnnGetVersion"))},
      {"kernel cache", cache.empty() ? "none" : cache.string()},
  };
}

}  // namespace fuseline::cuda
