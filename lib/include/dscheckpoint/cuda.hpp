// Saving from and loading to the memory of an NVIDIA GPU. The driver is loaded on first use, so a
// program needs neither CUDA's headers nor its libraries.
#pragma once

#include "dscheckpoint/reader.hpp"
#include "dscheckpoint/save.hpp"

struct CUstream_st; // what cudaStream_t and CUstream point to

namespace dscheckpoint {
namespace device {
class Stream;
} // namespace device

namespace cuda {

// Makes the Data and Target objects of one save or load, for memory on one device. The bytes are
// copied on a separate CUDA stream in the device's primary context, which the CUDA runtime also
// uses. Device memory is borrowed as host memory is, and is filled by the time a load returns. A
// driver failure throws ErrorKind::io. A Transfers object cannot be used in a forked child.
class Transfers {
public:
  // The copies wait for the work that has been queued on `stream`; null is the default stream.
  Transfers(int device, CUstream_st* stream);

  // Makes the copies also wait for the work now queued on `stream`. Call before the save or load.
  void follow(CUstream_st* stream) const;

  [[nodiscard]] Data data(const void* memory, std::uint64_t size_bytes) const;
  [[nodiscard]] Target target(void* memory, std::uint64_t size_bytes) const;

  // As Data::strided and Target::strided, but no stride may be negative.
  [[nodiscard]] Data data(const void* first, std::size_t element_bytes, const Shape& shape,
                          const std::vector<std::int64_t>& strides_bytes) const;
  [[nodiscard]] Target target(void* first, std::size_t element_bytes, const Shape& shape,
                              const std::vector<std::int64_t>& strides_bytes) const;

private:
  std::shared_ptr<device::Stream> stream_;
};

} // namespace cuda
} // namespace dscheckpoint
