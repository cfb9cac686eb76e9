// All that backends/device.h and the tools see of the CUDA back end. It needs none of CUDA's
// headers.
//
// A GPU is used through its primary context, and `index` is that of its DeviceId. Functions that
// need one throw kUnavailable if there is none.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/executable.h"

namespace fuseline::cuda {

// The GPU, or the reason that there is no usable one.
absl::StatusOr<Target> probe(int index = DeviceId::kDefault);

// Whether this process can see one at all, usable or not.
bool has_gpu();

// For `fuseline info`: each CUDA library with its version or why it is missing, and the cache.
std::vector<std::pair<std::string, std::string>> describe_environment();

// Uninitialised device memory, aligned to 256 bytes. Throws kResourceExhausted.
std::shared_ptr<void> allocate(std::int64_t bytes, int index = DeviceId::kDefault);

// Uninitialised host memory that the GPU transfers at full speed. Throws kResourceExhausted.
std::shared_ptr<void> allocate_page_locked(std::int64_t bytes, int index = DeviceId::kDefault);

// Copies between host or device addresses, after the work on `stream`, and waits. That is a stream
// of the GPU that has `from`, or else `to`.
void copy(const void* from, void* to, std::int64_t bytes, Stream stream = {});

// Waits for the work on `stream`.
void synchronize(Stream stream = {}, int index = DeviceId::kDefault);

// The microseconds between two events on `stream`, recorded before and after `work` is called.
double time_between_events(const std::function<void()>& work, Stream stream = {});

// Needs no GPU, and is part of a build without the CUDA toolkit too.
Pipeline pipeline(const PassOptions& options);

// `graph` has been optimised with `options.passes`. The GPU is first needed by the first run.
std::unique_ptr<Executable> make_executable(std::shared_ptr<const Graph> graph,
                                            const BackendOptions& options);

}  // namespace fuseline::cuda
