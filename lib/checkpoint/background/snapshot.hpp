// A private copy of a save's bytes, in staging buffers.
#pragma once

#include "dscheckpoint/aio.hpp"
#include "dscheckpoint/background.hpp"

#include <condition_variable>
#include <exception>
#include <mutex>

namespace dscheckpoint::checkpoint {

// The bytes of all tensors and files are laid end to end, with the deferred tensors first. If the
// buffers cannot hold everything, the leading bytes are not copied: the writer reads them in place,
// from the caller's memory, and the snapshot counts as captured only after that.
class Snapshot final : public Source {
public:
  // Points every Data of `contents` at the new snapshot, which takes over the originals.
  static std::shared_ptr<Snapshot> take_over(Contents& contents, const Deferred& deferred);

  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }
  // Takes the staging buffers. `rereads` returns whether the writer may read a byte twice, in which
  // case counting bytes cannot tell when the in-place reads are over. It is first called when the
  // writer reads.
  void adopt(std::vector<aio::Buffer> buffers, std::function<bool()> rereads);
  // Whether some of the bytes that are not deferred will be read in place.
  [[nodiscard]] bool holds_up_caller() const { return in_place_bytes_ > deferred_bytes_; }
  [[nodiscard]] bool has_deferred() const { return deferred_bytes_ > 0; }

  // Copy the bytes that are not deferred, and the deferred bytes, into the buffers. Each is called
  // once, before the writer starts. A failure is not thrown here, but stored, and fails the save.
  void copy_eager(unsigned threads);
  void copy_deferred(unsigned threads);
  void stop_reading() const; // call when the writer has made its last read, or has failed
  std::vector<aio::Buffer> take_buffers() { return std::move(buffers_); }

  bool wait_captured(std::chrono::milliseconds longest) const;
  // approve() lets the save commit, and reject() fails it. The first decision is final.
  void approve();
  void reject(const std::exception_ptr& why);

  void read(std::uint64_t offset, std::span<std::byte> out) const override;
  void check_unchanged() const override; // waits for approve() or reject()
  [[nodiscard]] std::optional<std::string> fallback() const override { return fallback_; }

private:
  struct Part {
    std::uint64_t offset;
    Data original;
  };

  void check_sources(std::span<const Part> parts); // and keeps their fallback
  void copy(std::uint64_t begin, std::uint64_t end, unsigned threads);
  void read_originals(std::uint64_t offset, std::span<std::byte> out) const;
  [[nodiscard]] std::span<std::byte> staged(std::uint64_t offset, std::uint64_t most) const;

  std::vector<Part> parts_;
  std::uint64_t size_bytes_ = 0;
  std::uint64_t deferred_bytes_ = 0;
  std::uint64_t in_place_bytes_ = 0;
  std::vector<aio::Buffer> buffers_; // all of one size
  std::function<bool()> rereads_;
  std::optional<std::string> fallback_; // final once the snapshot is approved

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  mutable std::uint64_t unread_in_place_ = 0;
  bool copied_ = false;
  bool approved_ = false;
  std::exception_ptr rejection_;
};

} // namespace dscheckpoint::checkpoint
