#include "backends/cuda/driver/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>

#include "graph/error.h"

namespace fuseline::cuda {

SharedLibrary::SharedLibrary(std::string file)
    : file_(std::move(file)), handle_(dlopen(file_.c_str(), RTLD_LAZY)) {
  if (handle_ != nullptr) return;
  const std::string reason = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc's is per thread.
  const char* home = secure_getenv("CUDA_HOME");
  for (const std::string& folder :
       {absl::StrCat(home != nullptr ? home : "/usr/local/cuda", "/lib64"),
        std::string(FUSELINE_TOOLKIT_LIBRARIES)}) {
    handle_ = dlopen(absl::StrCat(folder, "/", file_).c_str(), RTLD_LAZY);
    if (handle_ != nullptr) return;
  }
  throw Error(absl::StatusCode::kUnavailable, reason);
}

std::string SharedLibrary::path() const {
  const link_map* loaded = nullptr;
  return dlinfo(handle_, RTLD_DI_LINKMAP, &loaded) == 0 ? loaded->l_name : file_;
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
