// The stand-in's side of the driver's interface.
#include "cuda/machine.hpp"

#include <cstring>
#include <sys/mman.h>

using stand_in::Machine;
using stand_in::require;

namespace {

constexpr auto invalid_value = static_cast<CUresult>(1);
constexpr auto unknown_error = static_cast<CUresult>(999);

CUresult call(const std::string& name, const std::function<void(Machine&)>& work) {
  Machine& all = stand_in::machine();
  const std::lock_guard lock(all.mutex);
  ++all.counts[name];
  if (all.counts["calls"]++ == all.failing_call) {
    all.failed_call = name;
    return unknown_error;
  }
  if (name == "cuMemHostRegister_v2") {
    if (all.pins_left == 0) return all.pin_refusal;
    --all.pins_left;
  }
  try {
    require(all.initialised || name == "cuInit", "cuInit has not been called");
    if (name != all.skipped) work(all);
    return CUDA_SUCCESS;
  } catch (const stand_in::Violation& violation) {
    all.violations += name + ": " + violation.rule + "\n";
    return invalid_value;
  }
}

struct Rows {
  bool to_host;
  const void* host;
  CUdeviceptr device;
  std::size_t width;
  std::size_t height = 1;
  std::size_t host_pitch = width;
  std::size_t device_pitch = width;
};

void queue_copy(Machine& all, const Rows& rows, CUstream handle) {
  CUstream_st& stream = all.stream(handle);
  require(all.own_streams.contains(handle), "it copies on a stream that is not its own");
  require(std::min(rows.host_pitch, rows.device_pitch) >= rows.width, "a pitch is too small");
  const auto reach = [&](std::size_t pitch) { return (rows.height - 1) * pitch + rows.width; };
  require(all.allocation_of(rows.device, 1).second.device == stream.device,
          "the memory is on another device");
  char* device = all.bytes_at(rows.device, reach(rows.device_pitch));
  const stand_in::Pin* pin = all.pin_of(rows.host, reach(rows.host_pitch));
  all.counts[rows.to_host ? "bytes to host" : "bytes to device"] += rows.width * rows.height;

  auto* host = static_cast<char*>(const_cast<void*>(rows.host));
  std::shared_ptr<std::string> staged;
  if (pin == nullptr) all.counts["pageable bytes"] += rows.width * rows.height;
  // Pageable memory is read before the call returns, but the device may get it later.
  if (pin == nullptr && !rows.to_host) {
    staged = std::make_shared<std::string>(host, reach(rows.host_pitch));
    host = staged->data();
  }
  stream.queued.emplace_back([rows, device, host, staged, held = pin ? pin->held : nullptr] {
    for (std::size_t row = 0; row < rows.height && (!held || *held); ++row) {
      char* near = host + row * rows.host_pitch;
      char* far = device + row * rows.device_pitch;
      std::memcpy(rows.to_host ? near : far, rows.to_host ? far : near, rows.width);
    }
  });
  std::uint64_t& most = all.counts["most in flight"];
  most = std::max<std::uint64_t>(most, stream.queued.size());
  if (pin == nullptr && rows.to_host) stream.run_until(stream.end());
}

} // namespace

CUresult cuInit(unsigned flags) {
  return call(__func__, [&](Machine& all) { all.initialised = flags == 0; });
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == invalid_value ? "CUDA_ERROR_INVALID_VALUE" : "CUDA_ERROR_UNKNOWN";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call(__func__, [&](Machine&) {
    require(ordinal == 0 || ordinal == 1, "there is no such device");
    *device = ordinal;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call(__func__, [&](Machine& all) {
    *context = &all.contexts.at(device);
    ++(*context)->references;
    ++all.counts["contexts on " + std::to_string(device)];
  });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  return call(__func__, [&](Machine& all) {
    require(all.contexts.at(device).references-- > 0, "the context is not retained");
  });
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  return call(__func__, [&](Machine& all) {
    Machine::context_stack.push_back(static_cast<int>(context - all.contexts.data()));
  });
}

CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  return call(__func__, [&](Machine& all) {
    *context = &all.contexts.at(all.current_device());
    Machine::context_stack.pop_back();
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  static thread_local CUstreamCaptureMode current{};
  return call(__func__, [&](Machine&) {
    require(*mode == CU_STREAM_CAPTURE_MODE_RELAXED || *mode == CUstreamCaptureMode{},
            "there is no such mode");
    std::swap(current, *mode);
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return call(__func__, [&](Machine& all) {
    require(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, "the attribute is not served");
    *static_cast<int*>(value) = all.allocation_of(address, 1).second.device;
  });
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, std::size_t size) {
  return call(__func__, [&](Machine& all) { *address = all.allocate(all.current_device(), size); });
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  return call(__func__, [&](Machine& all) {
    require(all.current_device() == all.allocation_of(address, 1).second.device &&
                all.allocations.erase(address) == 1,
            "it is no allocation of this context");
  });
}

CUresult cuMemHostRegister_v2(void* memory, std::size_t size, unsigned flags) {
  return call(__func__, [&](Machine& all) {
    static_cast<void>(all.current_device());
    require(flags == CU_MEMHOSTREGISTER_PORTABLE, "other contexts would take it for pageable");
    require(all.pin_of(memory, size) == nullptr, "it is pinned already");
    all.pins[reinterpret_cast<std::uintptr_t>(memory)] = {size};
  });
}

CUresult cuMemHostUnregister(void* memory) {
  return call(__func__, [&](Machine& all) {
    static_cast<void>(all.current_device());
    const auto pin = all.pins.extract(reinterpret_cast<std::uintptr_t>(memory));
    require(!pin.empty(), "it is not pinned");
    *pin.mapped().held = false;
    require(pin.mapped().held.use_count() == 1, "a copy is still in flight");
    require(::msync(memory, 1, MS_ASYNC) == 0, "it has been unmapped while it was pinned");
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return call(__func__, [&](Machine& all) {
    require(flags == CU_STREAM_NON_BLOCKING, "it would hold up the default stream");
    *stream = &all.streams.emplace_back(CUstream_st{.device = all.current_device()});
    all.own_streams.insert(*stream);
  });
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  return call(__func__, [&](Machine& all) {
    require(all.own_streams.erase(stream) == 1, "it is not its own stream");
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return call(__func__, [&](Machine& all) {
    *status = all.stream(stream).capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                           : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call(__func__,
              [&](Machine& all) { all.stream(stream).run_until(all.stream(stream).end()); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return call(__func__, [&](Machine& all) {
    require(flags == 0, "the flags are not served");
    all.stream(stream).queued.emplace_back([place = all.event(event)] { place.reach(); });
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return call(__func__, [&](Machine& all) {
    require(flags == (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING), "a wait would spin");
    auto made = std::make_unique<CUevent_st>(CUevent_st{all.current_device()});
    *event = made.get();
    all.events[*event] = std::move(made);
  });
}

CUresult cuEventDestroy_v2(CUevent event) {
  return call(__func__, [&](Machine& all) {
    require(all.events.erase(event) == 1, "there is no such event");
  });
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  return call(__func__, [&](Machine& all) {
    CUstream_st& stream = all.stream(handle);
    require(all.event(event).device == stream.device, "the event is of another context");
    *event = {stream.device, &stream, stream.end()};
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return call(__func__, [&](Machine& all) { all.event(event).reach(); });
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return call(__func__, [&](Machine& all) { queue_copy(all, {true, to, from, size}, stream); });
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, std::size_t size, CUstream stream) {
  return call(__func__, [&](Machine& all) { queue_copy(all, {false, from, to, size}, stream); });
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D* copy, CUstream stream) {
  return call(__func__, [&](Machine& all) {
    const CUDA_MEMCPY2D& c = *copy;
    require((c.srcXInBytes | c.srcY | c.dstXInBytes | c.dstY) == 0, "offsets are not served");
    const auto [one, other] = std::minmax(c.srcMemoryType, c.dstMemoryType);
    require(one == CU_MEMORYTYPE_HOST && other == CU_MEMORYTYPE_DEVICE, "the types are not served");
    queue_copy(
        all,
        c.dstMemoryType == CU_MEMORYTYPE_HOST
            ? Rows{true, c.dstHost, c.srcDevice, c.WidthInBytes, c.Height, c.dstPitch, c.srcPitch}
            : Rows{false, c.srcHost, c.dstDevice, c.WidthInBytes, c.Height, c.srcPitch, c.dstPitch},
        stream);
  });
}
