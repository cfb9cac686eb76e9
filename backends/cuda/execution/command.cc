#include "backends/cuda/execution/command.h"

#include <array>
#include <list>
#include <span>

namespace fuseline::cuda {
namespace {

CUtensorMapDataType tensor_map_element(const TensorMap& map) {
  if (map.rounds_to_tf32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  const int bytes = map.element_bytes;
  if (bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  if (bytes == 2) return CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT64;
}

CUtensorMapSwizzle tensor_map_swizzle(int bytes) {
  if (bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  if (bytes == 64) return CU_TENSOR_MAP_SWIZZLE_64B;
  return bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
}

CUtensorMap encode_tensor_map(const TensorMap& map, void* base) {
  const std::vector<cuuint64_t> extents(map.extents.begin(), map.extents.end());
  std::vector<cuuint64_t> strides(map.strides.begin(), map.strides.end());
  strides.resize(extents.size());  // The driver refuses a null array, even for rank 1.
  const std::vector<cuuint32_t> box(map.box.begin(), map.box.end());
  const std::vector<cuuint32_t> steps(extents.size(), 1);
  CUtensorMap encoded;
  check(driver().cuTensorMapEncodeTiled(
            &encoded, tensor_map_element(map), extents.size(), base, extents.data(), strides.data(),
            box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            tensor_map_swizzle(map.swizzle_bytes), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encoding a tensor map");
  return encoded;
}

// A kernel's arguments as the driver takes them: a pointer to each.
class PackedArguments {
 public:
  PackedArguments(std::span<const Argument> arguments, const Addresses& addresses) {
    addresses_.reserve(arguments.size());  // Pointers into it must stay valid.
    pointers_.reserve(arguments.size());
    for (const Argument& argument : arguments) {
      const void* packed =
          std::visit([&](const auto& value) { return pack(value, addresses); }, argument);
      pointers_.push_back(const_cast<void*>(packed));  // NOLINT(*-const-cast): it is only read.
    }
  }

  void** pointers() { return pointers_.data(); }

 private:
  template <class Scalar>
  static const void* pack(const Scalar& value, const Addresses& /*addresses*/) {
    return &value;
  }
  static const void* pack(const Extents& values, const Addresses& /*addresses*/) {
    return values.data();
  }
  const void* pack(const Location& location, const Addresses& addresses) {
    return &addresses_.emplace_back(addresses.of(location));
  }
  const void* pack(const Locations& locations, const Addresses& addresses) {
    std::vector<CUdeviceptr>& packed = structs_.emplace_back();
    for (const Location& location : locations) packed.push_back(addresses.of(location));
    return packed.data();
  }
  const void* pack(const Alarm& alarm, const Addresses& addresses) {
    return pack_pair(addresses.alarm_flag(), addresses.deferred_error->keep(alarm.message));
  }
  const void* pack(AlarmRelay /*relay*/, const Addresses& addresses) {
    return pack_pair(addresses.alarm_flag(), addresses.error_word);
  }
  const void* pack(TicketCounter /*counter*/, const Addresses& addresses) {
    return &addresses_.emplace_back(addresses.ticket_counter());
  }
  const void* pack(const TensorMap& map, const Addresses& addresses) {
    return &maps_.emplace_back(encode_tensor_map(map, addresses.pointer(map.base)));
  }
  const void* pack(const TensorMaps& maps, const Addresses& addresses) {
    std::vector<CUtensorMap>& packed = map_structs_.emplace_back();
    for (const TensorMap& map : maps) {
      packed.push_back(encode_tensor_map(map, addresses.pointer(map.base)));
    }
    return packed.data();
  }
  const void* pack_pair(CUdeviceptr first, const void* second) {
    return structs_.emplace_back(std::vector{first, address_of(second)}).data();
  }

  std::vector<CUdeviceptr> addresses_;
  std::list<std::vector<CUdeviceptr>> structs_;
  std::list<CUtensorMap> maps_;
  std::list<std::vector<CUtensorMap>> map_structs_;
  std::vector<void*> pointers_;
};

void launch_kernel(const KernelLaunch& launch, CUfunction function, bool is_dependent_launch,
                   const Queue& queue) {
  std::array<CUlaunchAttribute, 3> attributes = {};
  unsigned count = 0;
  if (launch.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {static_cast<unsigned>(launch.cluster), 1, 1};
  }
  if (is_dependent_launch) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.is_cooperative) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attributes[count++].value.cooperative = 1;
  }
  const CUlaunchConfig config = {.gridDimX = static_cast<unsigned>(launch.grid[0]),
                                 .gridDimY = static_cast<unsigned>(launch.grid[1]),
                                 .gridDimZ = static_cast<unsigned>(launch.grid[2]),
                                 .blockDimX = static_cast<unsigned>(launch.threads),
                                 .blockDimY = 1,
                                 .blockDimZ = 1,
                                 .sharedMemBytes = static_cast<unsigned>(launch.shared_bytes),
                                 .hStream = queue.stream,
                                 .attrs = attributes.data(),
                                 .numAttrs = count};
  PackedArguments arguments(launch.arguments, queue.addresses);
  const CUresult result =
      driver().cuLaunchKernelEx(&config, function, arguments.pointers(), nullptr);
  if (result != CUDA_SUCCESS) check(result, ("launching " + launch.kernel->entry).c_str());
}

}  // namespace

Command prepare(const KernelLaunch& launch, const Preparation& preparation) {
  const bool is_dependent_launch = launch.is_dependent_launch && preparation.follows_kernel &&
                                   gpu().target.compute_capability >= 90;
  return [&launch, is_dependent_launch, function = preparation.modules.function(*launch.kernel)](
             const Queue& queue) { launch_kernel(launch, function, is_dependent_launch, queue); };
}

Command prepare(const MemoryFill& fill, const Preparation& /*preparation*/) {
  return [&fill](const Queue& queue) {
    enqueue_fill(queue.addresses.of(fill.to), fill.value, fill.bytes, queue.stream);
  };
}

Command prepare(const MemoryCopy& copy, const Preparation& /*preparation*/) {
  return [&copy](const Queue& queue) {
    enqueue_copy(queue.addresses.of(copy.from), queue.addresses.of(copy.to), copy.bytes,
                 queue.stream);
  };
}

}  // namespace fuseline::cuda
