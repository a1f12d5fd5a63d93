#include "device/stream.hpp"

#include "aio/buffer_pins.hpp"
#include "aio/system.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"

namespace dscheckpoint::device {
namespace {

// Runs `work` and then `undo`, whose own failure counts only if `work` succeeds.
template <class Work, class Undo> void then_undo(const Work& work, const Undo& undo) {
  try {
    work();
  } catch (...) {
    try {
      undo();
    } catch (const Error&) {}
    throw;
  }
  undo();
}

} // namespace

Gpu::Gpu(int ordinal) : ordinal_(ordinal), process_(aio::process_id()) {
  driver().cuInit(0U);
  driver().cuDeviceGet(&device_, ordinal);
  driver().cuDevicePrimaryCtxRetain(&context_, device_);
}

Gpu::~Gpu() {
  if (process_ == aio::process_id()) driver().cuDevicePrimaryCtxRelease_v2.unchecked(device_);
}

void Gpu::run(const std::function<void()>& work) const {
  const auto relaxed = [&] {
    // Otherwise a wait on this thread would spoil a graph that another thread is capturing.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver().cuThreadExchangeStreamCaptureMode(&mode);
    then_undo(work, [&] { driver().cuThreadExchangeStreamCaptureMode(&mode); });
  };
  driver().cuCtxPushCurrent_v2(context_);
  then_undo(relaxed, [] {
    CUcontext popped = nullptr;
    driver().cuCtxPopCurrent_v2(&popped);
  });
}

bool Gpu::clean_up(const std::function<void()>& work) const noexcept {
  try {
    if (process_ != aio::process_id()) return false;
    run(work);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void Gpu::check_holds(CUdeviceptr address) const {
  int found = -1;
  run([&] {
    driver().cuPointerGetAttribute(&found, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address);
  });
  if (found != ordinal_) refuse("the memory is on GPU {}, not on GPU {}", found, ordinal_);
}

Stream::Stream(int ordinal) : gpu_(std::make_shared<Gpu>(ordinal)) {
  gpu_->run([&] { driver().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING); });
}

Stream::~Stream() {
  gpu_->clean_up([&] { driver().cuStreamDestroy_v2(stream_); });
}

void Stream::with_event(CUstream after, const std::function<void(CUevent)>& use) const {
  CUevent event = nullptr;
  driver().cuEventCreate(&event, CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING);
  then_undo(
      [&] {
        driver().cuEventRecord(event, after);
        use(event);
      },
      [&] { driver().cuEventDestroy_v2(event); });
}

void Stream::follow(CUstream other) const {
  gpu_->run([&] {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    driver().cuStreamIsCapturing(other, &status);
    if (status != CU_STREAM_CAPTURE_STATUS_NONE) {
      refuse("the stream is capturing a CUDA graph, which cannot hold a save or a load");
    }
    with_event(other, [&](CUevent event) { driver().cuStreamWaitEvent(stream_, event, 0U); });
  });
}

std::span<std::byte> Stream::pin(const std::byte* host) const {
  return aio::pin_buffer(host, [&](std::span<std::byte> buffer, aio::Unpin& unpin) {
    if (pin_refusal_ != CUDA_SUCCESS) return;
    gpu_->run([&] {
      const CUresult result = driver().cuMemHostRegister_v2.unchecked(
          buffer.data(), round_up(buffer.size(), aio::os_page_bytes()),
          CU_MEMHOSTREGISTER_PORTABLE);
      // Any result is safe to pass over: if the context is broken, the copy that follows fails.
      if (result != CUDA_SUCCESS) return pin_refusal_.store(result);
      unpin = [gpu = gpu_, buffer] {
        return gpu->clean_up([&] { driver().cuMemHostUnregister(buffer.data()); });
      };
    });
  });
}

std::optional<std::string> Stream::pin_fallback() const {
  if (pin_refusal_ == CUDA_SUCCESS) return std::nullopt;
  return text("buffers cannot be pinned ({}); the GPU copies through unpinned memory",
              describe_result(driver().cuMemHostRegister_v2.name, pin_refusal_));
}

void Stream::start(const Copy& copy) const {
  const bool to_host = copy.direction == Direction::to_host;
  gpu_->run([&] {
    if (copy.height == 1) {
      return to_host ? driver().cuMemcpyDtoHAsync_v2(copy.host, copy.device, copy.width, stream_)
                     : driver().cuMemcpyHtoDAsync_v2(copy.device, copy.host, copy.width, stream_);
    }
    // Of each side's two addresses, the driver reads the one that its type names.
    const CUDA_MEMCPY2D rows{.srcMemoryType = to_host ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST,
                             .srcHost = copy.host,
                             .srcDevice = copy.device,
                             .srcPitch = to_host ? copy.device_pitch : copy.host_pitch,
                             .dstMemoryType = to_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE,
                             .dstHost = copy.host,
                             .dstDevice = copy.device,
                             .dstPitch = to_host ? copy.host_pitch : copy.device_pitch,
                             .WidthInBytes = copy.width,
                             .Height = copy.height};
    driver().cuMemcpy2DAsync_v2(&rows, stream_);
  });
}

void Stream::wait() const {
  gpu_->run([&] { with_event(stream_, driver().cuEventSynchronize); });
}

void Stream::drain() const noexcept {
  gpu_->clean_up([&] { driver().cuStreamSynchronize(stream_); });
}

} // namespace dscheckpoint::device
