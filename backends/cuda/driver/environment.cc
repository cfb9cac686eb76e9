#include <cudnn.h>
#include <nvrtc.h>

#include "backends/cuda/backend.h"
#include "backends/cuda/driver/driver.h"
#include "backends/cuda/driver/toolkit.h"
#include "backends/cuda/execution/kernel_cache.h"

namespace fuseline::cuda {
namespace {

// `read` gives the version of the library that `open` gives.
template <class Open, class Read>
std::string version_or_error(Open open, Read read) {
  try {
    const SharedLibrary library = open();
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

bool has_gpu() {
  if (is_gpu_lost_to_fork() || !driver_version()) return false;
  const CUresult result = SharedLibrary("libcuda.so.1").function<decltype(&cuInit)>("cuInit")(0);
  return result != CUDA_ERROR_NO_DEVICE && result != CUDA_ERROR_NOT_INITIALIZED;
}

std::vector<std::pair<std::string, std::string>> describe_environment() {
  const std::filesystem::path cache = kernel_cache_folder();
  return {
      {"CUDA driver",
       version_or_error([] { return SharedLibrary("libcuda.so.1"); }, driver_version_in)},
      {"NVRTC", version_or_error(nvrtc_library, nvrtc_version_in)},
      {"cuBLASLt", version_or_error(cublas_library, version_from("cublasLtGetVersion"))},
      {"cuDNN",
       version_or_error([] { return SharedLibrary(absl::StrCat("libcudnn.so.", CUDNN_MAJOR)); },
                        version_from("cudnnGetVersion"))},
      {"kernel cache", cache.empty() ? "none" : cache.string()},
  };
}

}  // namespace fuseline::cuda
