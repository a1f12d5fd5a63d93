#include "device/driver.hpp"

#include "aio/system.hpp"
#include "base/failure.hpp"

namespace dscheckpoint::device {
namespace {

#ifdef _WIN32
constexpr const char* driver_name = "nvcuda.dll";
#else
constexpr const char* driver_name = "libcuda.so.1";
#endif

} // namespace

void* find_in_driver(const char* name) {
  std::string problem;
  if (void* found = aio::find_in_library(driver_name, name, problem)) return found;
  throw Error(Fault{.kind = ErrorKind::usage,
                    .cause = text("GPU memory needs NVIDIA's driver: {}", problem),
                    .advice = "Install a driver for CUDA 11 or later"});
}

std::string describe_result(const char* name, CUresult result) {
  const char* meaning = nullptr;
  if (driver().cuGetErrorName.unchecked(result, &meaning) != CUDA_SUCCESS) meaning = "an error";
  return text("{} gave {} ({})", name, meaning, static_cast<unsigned>(result));
}

void fail_in_driver(const char* name, CUresult result) {
  throw Error(
      Fault{.kind = ErrorKind::io,
            .cause = describe_result(name, result),
            .advice = "An earlier kernel may be the cause; CUDA_LAUNCH_BLOCKING=1 shows which"});
}

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

} // namespace dscheckpoint::device
