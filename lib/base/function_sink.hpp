// A Sink that hands each write to a function.
#pragma once

#include "dscheckpoint/reader.hpp"

namespace dscheckpoint {

class FunctionSink final : public Sink {
public:
  using Write = std::function<void(std::uint64_t offset, std::span<const std::byte> bytes)>;

  explicit FunctionSink(Write write) : write_(std::move(write)) {}
  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    write_(offset, bytes);
  }

private:
  Write write_;
};

} // namespace dscheckpoint
