// The CUDA driver, loaded on first use.
#pragma once

#include "device/cuda_api.hpp"

#include <string>

namespace dscheckpoint::device {

void* find_in_driver(const char* name);
// For example "cuInit gave CUDA_ERROR_NO_DEVICE (100)".
std::string describe_result(const char* name, CUresult result);
[[noreturn]] void fail_in_driver(const char* name, CUresult result);

template <class Function> struct DriverCall {
  const char* name;
  Function* unchecked = reinterpret_cast<Function*>(find_in_driver(name));

  template <class... Arguments> void operator()(Arguments... arguments) const {
    const CUresult result = unchecked(arguments...);
    if (result != CUDA_SUCCESS) fail_in_driver(name, result);
  }
};

#define DSCHECKPOINT_DRIVER_CALL(name) DriverCall<decltype(::name)> name = {#name}
struct Driver {
  DSCHECKPOINT_DRIVER_CALL(cuInit);
  DSCHECKPOINT_DRIVER_CALL(cuGetErrorName);
  DSCHECKPOINT_DRIVER_CALL(cuDeviceGet);
  DSCHECKPOINT_DRIVER_CALL(cuDevicePrimaryCtxRetain);
  DSCHECKPOINT_DRIVER_CALL(cuDevicePrimaryCtxRelease_v2);
  DSCHECKPOINT_DRIVER_CALL(cuCtxPushCurrent_v2);
  DSCHECKPOINT_DRIVER_CALL(cuCtxPopCurrent_v2);
  DSCHECKPOINT_DRIVER_CALL(cuThreadExchangeStreamCaptureMode);
  DSCHECKPOINT_DRIVER_CALL(cuPointerGetAttribute);
  DSCHECKPOINT_DRIVER_CALL(cuMemAlloc_v2);
  DSCHECKPOINT_DRIVER_CALL(cuMemFree_v2);
  DSCHECKPOINT_DRIVER_CALL(cuMemHostRegister_v2);
  DSCHECKPOINT_DRIVER_CALL(cuMemHostUnregister);
  DSCHECKPOINT_DRIVER_CALL(cuStreamCreate);
  DSCHECKPOINT_DRIVER_CALL(cuStreamDestroy_v2);
  DSCHECKPOINT_DRIVER_CALL(cuStreamIsCapturing);
  DSCHECKPOINT_DRIVER_CALL(cuStreamSynchronize);
  DSCHECKPOINT_DRIVER_CALL(cuStreamWaitEvent);
  DSCHECKPOINT_DRIVER_CALL(cuEventCreate);
  DSCHECKPOINT_DRIVER_CALL(cuEventDestroy_v2);
  DSCHECKPOINT_DRIVER_CALL(cuEventRecord);
  DSCHECKPOINT_DRIVER_CALL(cuEventSynchronize);
  DSCHECKPOINT_DRIVER_CALL(cuMemcpyDtoHAsync_v2);
  DSCHECKPOINT_DRIVER_CALL(cuMemcpyHtoDAsync_v2);
  DSCHECKPOINT_DRIVER_CALL(cuMemcpy2DAsync_v2);
};
#undef DSCHECKPOINT_DRIVER_CALL

const Driver& driver(); // throws if there is none

} // namespace dscheckpoint::device
