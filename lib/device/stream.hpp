// One GPU's primary context, and a stream of our own in it.
#pragma once

#include "device/driver.hpp"

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

namespace dscheckpoint::device {

// A reference to the primary context, which is current only inside run().
class Gpu {
public:
  explicit Gpu(int ordinal);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  void run(const std::function<void()>& work) const;
  // The same for a destructor, which has nobody to tell. Returns whether it succeeded. It does
  // nothing in a forked child.
  bool clean_up(const std::function<void()>& work) const noexcept;
  void check_holds(CUdeviceptr address) const;

private:
  int ordinal_;
  std::uint64_t process_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
};

enum class Direction { to_host, to_device };

// `height` rows of `width` bytes, whose starts lie a pitch apart on each side.
struct Copy {
  Direction direction;
  CUdeviceptr device;
  std::byte* host;
  std::size_t width;
  std::size_t height = 1;
  std::size_t device_pitch = 0;
  std::size_t host_pitch = 0;
};

// Threads may share it.
class Stream {
public:
  explicit Stream(int ordinal);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  [[nodiscard]] const Gpu& gpu() const { return *gpu_; }
  void follow(CUstream other) const; // later copies wait for what it holds now
  // Pins the aio::Buffer that holds `host` for the rest of its life, and returns all of it. Other
  // memory gives an empty span: the driver stages copies for it, more slowly.
  // If the driver refuses, as it may under WSL 2, this buffer and later ones stay unpinned too.
  [[nodiscard]] std::span<std::byte> pin(const std::byte* host) const;
  // The message for Statistics::fallbacks, once the driver has refused to pin a buffer.
  [[nodiscard]] std::optional<std::string> pin_fallback() const;
  void start(const Copy& copy) const;
  void wait() const;           // for the copies started so far, without spinning
  void drain() const noexcept; // the same after a failure

private:
  void with_event(CUstream after, const std::function<void(CUevent)>& use) const;

  std::shared_ptr<const Gpu> gpu_;
  CUstream stream_ = nullptr;
  mutable std::atomic<CUresult> pin_refusal_ = CUDA_SUCCESS;
};

} // namespace dscheckpoint::device
