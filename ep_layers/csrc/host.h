// Helpers for calls into the CUDA runtime and driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace ep {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

// Driver functions are looked up at run time, so that the extension imports without a driver.
template <typename Function>
Function* find_in_driver(const char* name) {
  static void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = driver ? dlsym(driver, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  return reinterpret_cast<Function*>(function);
}

// Binds a device's context to this thread, and afterwards whatever was bound before. A thread with
// no context counts as being on device 0, and going back there by number would create a context.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    static const auto get_context = find_in_driver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    static const auto set_context = find_in_driver<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    int current = 0;
    if (get_context(&previous_) != CUDA_SUCCESS) previous_ = nullptr;  // CUDA has not started
    if (previous_) check(cudaGetDevice(&current), "cudaGetDevice");
    if (!previous_ || current != device) check(cudaSetDevice(device), "cudaSetDevice");
    if (current != device) restore_ = set_context;
  }
  ~DeviceGuard() {
    if (restore_) restore_(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  CUcontext previous_ = nullptr;
  decltype(&cuCtxSetCurrent) restore_ = nullptr;
};

// The kernel calls follow_previous_kernel, so its launch may overlap its predecessor on the stream.
inline cudaLaunchAttribute early_launch() {
  cudaLaunchAttribute attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  return attribute;
}

}  // namespace ep
