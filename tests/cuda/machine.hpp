// The state of the stand-in's two GPUs, and the rules of the driver's manual that it checks.
#pragma once

#pragma GCC visibility push(default)
#ifdef DSCHECKPOINT_HAS_CUDA_H
#include <cuda.h>
#else
#include "device/cuda_api.hpp"
#endif
#pragma GCC visibility pop

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

struct CUctx_st {
  int references = 0;
};

struct CUstream_st {
  int device = 0;
  bool capturing = false;
  std::deque<std::function<void()>> queued;
  std::uint64_t done_count = 0;

  [[nodiscard]] std::uint64_t end() const { return done_count + queued.size(); }

  void run_until(std::uint64_t position) {
    while (done_count < position) {
      queued.front()();
      queued.pop_front();
      ++done_count;
    }
  }
};

// A place in a stream.
struct CUevent_st {
  int device = 0;
  CUstream_st* stream = nullptr;
  std::uint64_t position = 0;

  void reach() const {
    if (stream != nullptr) stream->run_until(position);
  }
};

namespace stand_in {

struct Violation {
  std::string rule;
};

inline void require(bool kept, const char* rule) {
  if (!kept) throw Violation{rule};
}

struct Allocation {
  int device;
  std::vector<char> bytes;
};

struct Pin {
  std::size_t size_bytes;
  std::shared_ptr<bool> held = std::make_shared<bool>(true); // each queued copy shares it
};

struct Machine {
  std::mutex mutex;
  std::array<CUctx_st, 2> contexts;
  std::deque<CUstream_st> streams{{.device = 0}, {.device = 1}}; // the default ones come first
  std::set<CUstream> own_streams;                                // of the library
  std::map<CUevent, std::unique_ptr<CUevent_st>> events;
  std::map<CUdeviceptr, Allocation> allocations;
  CUdeviceptr next_address = CUdeviceptr{0x7A5} << 52U; // no host can map it
  std::map<std::uintptr_t, Pin> pins;

  bool initialised = false;
  std::map<std::string, std::uint64_t> counts;
  std::uint64_t failing_call = UINT64_MAX;
  std::uint64_t pins_left = UINT64_MAX;
  CUresult pin_refusal = CUDA_SUCCESS;
  std::string failed_call;
  std::string skipped;
  std::string violations;

  static inline thread_local std::vector<int> context_stack;

  [[nodiscard]] int current_device() const {
    require(!context_stack.empty(), "no context is current");
    require(contexts.at(context_stack.back()).references > 0, "the context has been released");
    return context_stack.back();
  }

  CUstream_st& stream(CUstream handle) {
    CUstream_st& found = handle == nullptr ? streams[current_device()] : *handle;
    require(found.device == current_device(), "the stream is of another context");
    return found;
  }

  CUevent_st& event(CUevent handle) {
    require(events.contains(handle), "there is no such event");
    return *handle;
  }

  CUdeviceptr allocate(int device, std::size_t size_bytes) {
    const CUdeviceptr address = next_address;
    next_address += (size_bytes + 511) / 512 * 512;
    allocations[address] = {device, std::vector<char>(size_bytes, '?')};
    return address;
  }

  auto& allocation_of(CUdeviceptr address, std::size_t size_bytes) {
    auto after = allocations.upper_bound(address);
    require(after != allocations.begin(), "it is not device memory");
    auto& found = *--after;
    require(address - found.first + size_bytes <= found.second.bytes.size(),
            "the range is not within one allocation");
    return found;
  }

  char* bytes_at(CUdeviceptr address, std::size_t size_bytes) {
    auto& [start, allocation] = allocation_of(address, size_bytes);
    return allocation.bytes.data() + (address - start);
  }

  // Null for pageable memory.
  const Pin* pin_of(const void* host, std::size_t size_bytes) {
    const auto address = reinterpret_cast<std::uintptr_t>(host);
    auto after = pins.lower_bound(address + size_bytes);
    if (after == pins.begin()) return nullptr;
    const auto& [start, pin] = *--after;
    if (start + pin.size_bytes <= address) return nullptr;
    require(start <= address && address + size_bytes <= start + pin.size_bytes,
            "the range is only partly pinned");
    return &pin;
  }
};

inline Machine& machine() {
  static auto* const only = new Machine; // a static buffer may be unpinned at exit
  return *only;
}

} // namespace stand_in
