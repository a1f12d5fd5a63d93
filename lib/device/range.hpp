// Contiguous GPU memory, within one allocation.
#pragma once

#include "device/copies.hpp"
#include "device/stream.hpp"

namespace dscheckpoint::device {

class Range final : public Source, public Sink {
public:
  Range(std::shared_ptr<const Stream> stream, CUdeviceptr address)
      : stream_(std::move(stream)), address_(address) {
    stream_->gpu().check_holds(address);
  }

  [[nodiscard]] const Stream& stream() const { return *stream_; }
  [[nodiscard]] CUdeviceptr address() const { return address_; }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    Copies copies;
    copies.read(*this, offset, out);
    copies.wait();
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    Copies copies;
    copies.write(*this, offset, bytes);
    copies.wait();
  }

  [[nodiscard]] std::optional<std::string> fallback() const override {
    return stream_->pin_fallback();
  }

private:
  std::shared_ptr<const Stream> stream_;
  CUdeviceptr address_;
};

} // namespace dscheckpoint::device
