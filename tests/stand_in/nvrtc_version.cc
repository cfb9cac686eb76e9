// An NVRTC of a version that no machine has, and that can only say so.
#include <nvrtc.h>

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 12;
  *minor = 99;
  return NVRTC_SUCCESS;
}
