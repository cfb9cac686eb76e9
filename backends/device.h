// The devices of this machine, whichever back end serves them. The layers above know no other way
// to the back ends.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/executable.h"

namespace fuseline {

// Empty if there is a usable GPU.
std::string why_no_gpu(int index = DeviceId::kDefault);

// The device that `wanted` names; throws if there is none. If unset, the GPU when it is usable, and
// otherwise the CPU. A process that has a GPU is then told why on stderr, once.
// FUSELINE_CUDA_GENERAL=1 in the environment gives a GPU's `general` target.
Target find_target(std::optional<Device> wanted, int threads = 0,
                   int gpu_index = DeviceId::kDefault);

// Runs the pipeline of the target's back end, and returns the remarks on near misses. With fusion
// off, the graph stays as imported.
std::vector<Remark> optimize(Graph& graph, const PassOptions& options);

// `graph` has been optimised with `options.passes`. Needs no device until it runs.
std::unique_ptr<Executable> make_executable(std::shared_ptr<const Graph> graph,
                                            const BackendOptions& options);

// Runs any graph on the host, each op by its plain definition, whatever it was optimised for.
// Its random ops draw from `RandomKeys::repeating`.
std::unique_ptr<Executable> make_reference_executable(std::shared_ptr<const Graph> graph);

// Uninitialised. Throws if the memory cannot be had.
Tensor allocate_tensor(ElementType type, Extents shape, DeviceId device);
// Host memory that `device` transfers at full speed.
std::shared_ptr<void> allocate_for_transfers(std::int64_t bytes, DeviceId device);

// Waits for the work on `stream`.
void synchronize(DeviceId device, Stream stream);

// Copies between tensors of equal size, after the work on `stream`, and waits for it.
void copy_tensor(const Tensor& from, const Tensor& to, Stream stream = {});

Tensor copy_of(const Tensor& tensor, DeviceId device, Stream stream = {});

}  // namespace fuseline
