// What the prototypes' host programs share: memory, random data, loading a variant, and timing.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <source_location>
#include <stdexcept>
#include <string>
#include <vector>

#include "backends/cuda/kernels/ptx.cuh"

namespace fuseline::harness {

inline void check(cudaError_t status, std::source_location at = std::source_location::current()) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(cudaGetErrorName(status)) + " at " + at.file_name() + ":" +
                           std::to_string(at.line()));
}

inline void check(CUresult status, std::source_location at = std::source_location::current()) {
  check(static_cast<cudaError_t>(status), at);  // The two share their numbers.
}

template <class T>
class Buffer {
 public:
  explicit Buffer(size_t count) : count_(count) {
    T* data = nullptr;
    check(cudaMalloc(&data, count * sizeof(T)));
    data_.reset(data);
  }

  T* get() const { return data_.get(); }
  size_t size() const { return count_; }
  void set_bytes(int byte) const { check(cudaMemset(get(), byte, count_ * sizeof(T))); }

  std::vector<T> download() const {
    std::vector<T> copy(count_);
    check(cudaMemcpy(copy.data(), get(), count_ * sizeof(T), cudaMemcpyDeviceToHost));
    return copy;
  }

 private:
  struct Free {
    void operator()(T* data) const { cudaFree(data); }
  };
  std::unique_ptr<T, Free> data_;
  size_t count_;
};

// bfloat16 or float16, chosen at run time.
struct Type {
  bool is_bfloat16;

  __device__ uint16_t store(float value) const {
    return is_bfloat16 ? __bfloat16_as_ushort(__float2bfloat16(value))
                       : __half_as_ushort(__float2half(value));
  }
  __device__ float load(uint16_t bits) const {
    return is_bfloat16 ? __bfloat162float(__ushort_as_bfloat16(bits))
                       : __half2float(__ushort_as_half(bits));
  }
  __device__ float round(float value) const { return load(store(value)); }
};

__device__ inline uint64_t mix(uint64_t x) {
  for (int round = 0; round < 3; ++round) x = (x ^ x >> 31) * 0x9E3779B97F4A7C15ULL + 1;
  return x ^ x >> 32;
}

__device__ inline float normal(uint64_t stream, uint64_t index) {
  const uint64_t bits = mix(stream << 48 ^ index);
  const float radius = sqrtf(-2 * __logf(((bits & 0xFFFFFF) + 1) * 0x1p-24F));
  return radius * __cosf((bits >> 40) * 0x1p-24F * 6.2831853F);
}

template <class Body>
__global__ void for_each_kernel(size_t count, Body body) {
  const size_t threads = size_t{gridDim.x} * blockDim.x;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += threads) body(i);
}

template <class Body>
void for_each(size_t count, Body body) {
  for_each_kernel<<<4096, 64>>>(count, body);
  check(cudaGetLastError());
}

// A hash of all of `data`, and how many of its elements still have every bit set.
inline std::array<uint64_t, 2> survey(const Buffer<uint16_t>& data) {
  constexpr size_t kShares = 4096 * 64;
  const Buffer<unsigned long long> totals(2);
  totals.set_bytes(0);
  for_each(kShares,
           [to = totals.get(), from = data.get(), count = data.size()] __device__(size_t i) {
             unsigned long long hash = 0;
             unsigned long long unwritten = 0;
             for (; i < count; i += kShares) {
               hash += mix(i << 16 | from[i]);
               unwritten += from[i] == 0xFFFF;
             }
             atomicAdd(to, hash);
             atomicAdd(to + 1, unwritten);
           });
  const auto found = totals.download();
  return {found[0], found[1]};
}

// A map of 16-bit elements. `strides` are in elements, and leave out the first axis.
template <size_t kRank>
ptx::TensorMap tensor_map(void* data, const std::array<uint64_t, kRank>& sizes,
                          std::array<uint64_t, kRank - 1> strides,
                          const std::array<uint32_t, kRank>& box) {
  for (uint64_t& stride : strides) stride *= 2;
  std::array<uint32_t, kRank> steps;
  steps.fill(1);
  const auto swizzle = box[0] == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                       : box[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                      : CU_TENSOR_MAP_SWIZZLE_32B;
  ptx::TensorMap map;
  check(cuTensorMapEncodeTiled(reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT16,
                               kRank, data, sizes.data(), strides.data(), box.data(), steps.data(),
                               CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                               CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

// A cubin with a kernel called `kernel` and a variable called `description`.
template <class Description>
class Variant {
 public:
  explicit Variant(const std::filesystem::path& file) : name(file.stem()) {
    check(cudaSetDevice(0));
    CUmodule module = nullptr;
    check(cuModuleLoad(&module, file.c_str()));
    module_.reset(module);
    CUdeviceptr address = 0;
    check(cuModuleGetGlobal(&address, nullptr, module, "description"));
    check(cuMemcpyDtoH(&description, address, sizeof description));
    check(cuModuleGetFunction(&kernel_, module, "kernel"));
    check(cuFuncSetAttribute(kernel_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                             description.shared_bytes));
    check(cudaDeviceGetAttribute(&blocks_, cudaDevAttrMultiProcessorCount, 0));
  }

  // One block for each multiprocessor.
  template <class... Arguments>
  void launch(Arguments&... arguments) const {
    void* pointers[] = {&arguments...};
    check(cuLaunchKernel(kernel_, blocks_, 1, 1, description.threads, 1, 1,
                         description.shared_bytes, nullptr, pointers, nullptr));
  }

  std::string name;
  Description description;

 private:
  struct Unload {
    void operator()(CUmodule module) const { cuModuleUnload(module); }
  };
  std::unique_ptr<CUmod_st, Unload> module_;
  CUfunction kernel_ = nullptr;
  int blocks_ = 0;
};

// The median time of single calls between events, in microseconds.
template <class Call>
float median_time(int calls, Call call) {
  std::vector<cudaEvent_t> events(calls + 1);
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event));
  call();
  for (int i = 0; i <= calls; ++i) {
    check(cudaEventRecord(events[i]));
    if (i < calls) call();
  }
  check(cudaDeviceSynchronize());
  std::vector<float> times(calls);
  for (int i = 0; i < calls; ++i) check(cudaEventElapsedTime(&times[i], events[i], events[i + 1]));
  for (cudaEvent_t event : events) check(cudaEventDestroy(event));
  std::sort(times.begin(), times.end());
  return 1000 * times[calls / 2];
}

// The whole of `main`. Arguments that end in .cubin are variants, and the others are cases.
// `run_case(text, variants)` returns whether all were right.
template <class Description, class RunCase>
int run_cases(int count, char** arguments, RunCase run_case) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  std::vector<std::string> cases;
  std::vector<Variant<Description>> variants;
  for (const std::string& argument : std::vector<std::string>(arguments + 1, arguments + count)) {
    if (argument.ends_with(".cubin")) {
      variants.emplace_back(argument);
    } else {
      cases.push_back(argument);
    }
  }
  bool all_right = true;
  for (const std::string& text : cases) {
    std::puts(text.c_str());
    all_right &= run_case(text, variants);
  }
  return all_right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}

}  // namespace fuseline::harness
