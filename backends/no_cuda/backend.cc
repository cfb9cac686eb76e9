// Takes the place of backends/cuda in a build without the CUDA toolkit.
#include "backends/cuda/backend.h"

#include "backends/cuda/execution/key_upload.h"

namespace fuseline::cuda {
namespace {

constexpr const char* kNoBackEnd = "this build of Fuseline has no CUDA back end";

[[noreturn]] void refuse() { throw Error(absl::StatusCode::kUnavailable, kNoBackEnd); }

}  // namespace

absl::StatusOr<Target> probe(int /*index*/) { return absl::UnavailableError(kNoBackEnd); }

bool has_gpu() { return false; }

std::vector<std::pair<std::string, std::string>> describe_environment() { return {}; }

std::shared_ptr<void> allocate(std::int64_t /*bytes*/, int /*index*/) { refuse(); }

std::shared_ptr<void> allocate_page_locked(std::int64_t /*bytes*/, int /*index*/) { refuse(); }

void copy(const void* /*from*/, void* /*to*/, std::int64_t /*bytes*/, Stream /*stream*/) {
  refuse();
}

void synchronize(Stream /*stream*/, int /*index*/) { refuse(); }

double time_between_events(const std::function<void()>& /*work*/, Stream /*stream*/) { refuse(); }

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is the real back end's.
KeyUpload make_key_upload(std::shared_ptr<RandomKeys> /*keys*/, int /*index*/) { refuse(); }

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is the real back end's.
std::unique_ptr<Executable> make_executable(std::shared_ptr<const Graph> /*graph*/,
                                            const BackendOptions& /*options*/) {
  refuse();
}

}  // namespace fuseline::cuda
