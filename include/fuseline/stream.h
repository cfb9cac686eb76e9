#pragma once

struct CUstream_st;

namespace fuseline {

/// A CUDA stream, without CUDA's headers. The default is CUDA's default stream.
class Stream {
 public:
  Stream() = default;
  /// Takes a `cudaStream_t` or a `CUstream`, which stays the caller's.
  Stream(CUstream_st* handle) : handle_(handle) {}  // NOLINT(google-explicit-constructor)

  [[nodiscard]] CUstream_st* handle() const { return handle_; }

 private:
  CUstream_st* handle_ = nullptr;
};

}  // namespace fuseline
