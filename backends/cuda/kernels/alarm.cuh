// How kernels fail a call for bad data; see Alarm in plan.h. The call's flag holds the address of
// the host's message, or zero.
#pragma once

namespace fuseline::cuda {

struct Alarm {
  unsigned long long* flag;
  unsigned long long message;

  // Only once the earlier kernels have finished. The first kernel to raise it is reported.
  __device__ __forceinline__ void raise() const {
    if (*flag == 0) *flag = message;
  }
};

struct AlarmRelay {
  unsigned long long* flag;
  unsigned long long* host_word;

  __device__ __forceinline__ bool is_raised() const { return *flag != 0; }
  // Hands the message to the host, and lowers the flag for the next call.
  __device__ __forceinline__ void pass_on() const {
    *host_word = *flag;
    *flag = 0;
  }
};

}  // namespace fuseline::cuda
