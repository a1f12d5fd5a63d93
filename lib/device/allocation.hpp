// GPU memory of our own, for a benchmark. Saves and loads allocate none.
#pragma once

#include "device/stream.hpp"

namespace dscheckpoint::device {

class Allocation {
public:
  Allocation(int ordinal, std::size_t size_bytes) : gpu_(ordinal) {
    gpu_.run([&] { driver().cuMemAlloc_v2(&address_, size_bytes); });
  }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() {
    gpu_.clean_up([&] { driver().cuMemFree_v2(address_); });
  }

  [[nodiscard]] void* data() const { return reinterpret_cast<void*>(address_); }

private:
  Gpu gpu_;
  CUdeviceptr address_ = 0;
};

} // namespace dscheckpoint::device
