#include "backends/cuda/shared_library.h"

#include <dlfcn.h>

#include "graph/error.h"

namespace fuseline::cuda {

SharedLibrary::SharedLibrary(std::string file)
    : file_(std::move(file)), handle_(dlopen(file_.c_str(), RTLD_LAZY)) {
  if (handle_ != nullptr) return;
  const std::string reason = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc's is per thread.
  handle_ = dlopen(absl::StrCat(FUSELINE_TOOLKIT_LIBRARIES, "/", file_).c_str(), RTLD_LAZY);
  if (handle_ == nullptr) throw Error(absl::StatusCode::kUnavailable, reason);
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) {
    throw Error(absl::StatusCode::kUnavailable,
                absl::StrCat(file_, " is too old: it has no ", name));
  }
  return address;
}

}  // namespace fuseline::cuda
