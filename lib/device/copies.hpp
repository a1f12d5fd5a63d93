// Copies between the library's buffers and any Data or Target, which for a GPU run side by side.
#pragma once

#include "dscheckpoint/reader.hpp"
#include "dscheckpoint/save.hpp"

namespace dscheckpoint::device {

// Host memory is copied at once. Contiguous GPU memory is only known to be copied after wait(),
// and both sides must last until then. It belongs to one thread.
class Copies {
public:
  Copies();
  Copies(const Copies&) = delete;
  Copies& operator=(const Copies&) = delete;
  ~Copies(); // waits too, so that no copy outlives its buffer

  void read(const Data& data, std::uint64_t offset, std::span<std::byte> out);
  void read(const Source& source, std::uint64_t offset, std::span<std::byte> out);
  void write(const Target& target, std::uint64_t offset, std::span<const std::byte> bytes);
  void write(Sink& sink, std::uint64_t offset, std::span<const std::byte> bytes);
  void wait();

private:
  class Queued;
  Queued& queued();

  std::unique_ptr<Queued> queued_;
};

} // namespace dscheckpoint::device
