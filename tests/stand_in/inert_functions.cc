// The driver's functions that need only exist: they succeed and do nothing, or are not supported.
#include <cuda.h>

#define STAND_IN_QUOTED(name) #name
#define STAND_IN_GIVES(result, name)                      \
  CUresult inert_##name() __asm__(STAND_IN_QUOTED(name)); \
  CUresult inert_##name() { return result; }
#define STAND_IN_SUCCEEDS(name) STAND_IN_GIVES(CUDA_SUCCESS, name)
#define STAND_IN_REFUSES(name) STAND_IN_GIVES(CUDA_ERROR_NOT_SUPPORTED, name)

STAND_IN_SUCCEEDS(cuEventQuery)
STAND_IN_SUCCEEDS(cuEventSynchronize)
STAND_IN_SUCCEEDS(cuFuncGetAttribute)
STAND_IN_SUCCEEDS(cuFuncSetAttribute)
STAND_IN_SUCCEEDS(cuInit)
STAND_IN_SUCCEEDS(cuMemGetInfo)
STAND_IN_SUCCEEDS(cuMemRelease)
STAND_IN_SUCCEEDS(cuMemSetAccess)
STAND_IN_SUCCEEDS(cuStreamGetCaptureInfo_v2)
STAND_IN_SUCCEEDS(cuStreamIsCapturing)
STAND_IN_SUCCEEDS(cuStreamQuery)
STAND_IN_SUCCEEDS(cuStreamSynchronize)
STAND_IN_SUCCEEDS(cuThreadExchangeStreamCaptureMode)

STAND_IN_REFUSES(cuGetErrorString)
STAND_IN_REFUSES(cuGraphDestroy)
STAND_IN_REFUSES(cuGraphExecDestroy)
STAND_IN_REFUSES(cuGraphGetNodes)
STAND_IN_REFUSES(cuGraphInstantiateWithFlags)
STAND_IN_REFUSES(cuGraphLaunch)
STAND_IN_REFUSES(cuGraphMemcpyNodeGetParams)
STAND_IN_REFUSES(cuGraphMemsetNodeGetParams)
STAND_IN_REFUSES(cuGraphNodeGetType)
STAND_IN_REFUSES(cuGraphRetainUserObject)
STAND_IN_REFUSES(cuPointerGetAttribute)
STAND_IN_REFUSES(cuStreamBeginCapture)
STAND_IN_REFUSES(cuStreamEndCapture)
STAND_IN_REFUSES(cuTensorMapEncodeTiled)
STAND_IN_REFUSES(cuUserObjectCreate)
STAND_IN_REFUSES(cuUserObjectRelease)
