// Windows over the spatial axes of [batch, channels, spatial...] tensors; see ops/window.h.
//
// Left open: kRank, and `window(axis)`, which is constexpr so that divisions by it fold.
#pragma once

namespace fuseline::cuda {

// One number for each spatial axis.
struct Spatial {
  int64_t along[kRank];

  __device__ __forceinline__ int64_t area() const {
    int64_t product = 1;
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) product *= along[axis];
    return product;
  }
};

constexpr int64_t count_taps() {
  int64_t taps = 1;
  for (int axis = 0; axis < kRank; ++axis) taps *= window(axis).size;
  return taps;
}
constexpr int64_t kTaps = count_taps();

// Takes the spatial coordinates off an element's index, and leaves the index of its plane.
__device__ __forceinline__ Spatial split_off_index(int64_t& index, const Spatial& extents) {
  Spatial place;
#pragma unroll
  for (int axis = kRank - 1; axis >= 0; --axis) {
    place.along[axis] = index % extents.along[axis];
    index /= extents.along[axis];
  }
  return place;
}

// Where in a plane of the input `tap` reads for the result at `place`, or -1 if outside it.
template <bool kIsTransposed>
__device__ __forceinline__ int64_t tap_offset(const Spatial& place, unsigned tap,
                                              const Spatial& input) {
  int64_t offset = 0;
  int64_t stride = 1;
  bool inside = true;
#pragma unroll
  for (int axis = kRank - 1; axis >= 0; --axis) {
    const Window w = window(axis);
    const int64_t shift = tap % unsigned(w.size) * w.dilation - w.pad_before;
    tap /= unsigned(w.size);
    int64_t at = place.along[axis] * w.stride + shift;
    if constexpr (kIsTransposed) {
      inside &= (place.along[axis] - shift) % w.stride == 0;
      at = (place.along[axis] - shift) / w.stride;
    }
    inside &= at >= 0 && at < input.along[axis];
    offset += at * stride;
    stride *= input.along[axis];
  }
  return inside ? offset : -1;
}

}  // namespace fuseline::cuda
