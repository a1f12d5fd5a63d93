// The files from which other programs' values are read. Every such read goes through a SourceFile,
// which checks the bytes against any checksum that covers them, notices when the file changes, and
// shares a few descriptors with the other files of its operation.
#pragma once

#include "aio/file.hpp"
#include "interop/cover/covered_file.hpp"
#include "interop/region.hpp"

#include <deque>

namespace dscheckpoint::interop {

// The most recently used files of one operation.
class OpenFiles {
public:
  // `bulk` is for long reads. Direct ones spare the cost of filling the page cache.
  explicit OpenFiles(aio::Context& context, aio::Caching bulk = aio::Caching::buffered);

  [[nodiscard]] aio::Context& context() const { return context_; }
  [[nodiscard]] aio::Caching bulk() const { return bulk_; }
  // Throws if it has to open the file and finds that its status is no longer `expected`.
  std::shared_ptr<aio::File> get(const aio::Path& path, const aio::FileStatus& expected,
                                 aio::Caching caching = aio::Caching::buffered);
  void close_all();

  [[nodiscard]] SlabCache& checked_blocks() { return checked_blocks_; }
  void poll() const { context_.poll(); } // before every read of a SourceFile

private:
  aio::Context& context_;
  aio::Caching bulk_;
  SlabCache checked_blocks_;
  std::mutex mutex_;
  std::deque<std::pair<aio::Caching, std::shared_ptr<aio::File>>> recent_;
};

class SourceFile final : public Source {
public:
  SourceFile(OpenFiles& files, aio::Path path, const aio::FileStatus& status)
      : files_(files), path_(std::move(path)), status_(status) {
    files_.context().privacy().add_source(path_);
  }

  [[nodiscard]] const aio::Path& path() const { return path_; }
  [[nodiscard]] std::uint64_t size_bytes() const { return status_.size_bytes; }
  [[nodiscard]] const aio::FileStatus& status() const { return status_; }

  // Null if neither a checkpoint nor a seal covers the file.
  [[nodiscard]] const Cover* cover() const;

  // If the file has a cover, this checks every block that it touches.
  void read(std::uint64_t offset, std::span<std::byte> out) const override;
  // Only for deciding whether the file is of interest. No value may come from these bytes.
  void read_unchecked(std::uint64_t offset, std::span<std::byte> out) const;
  // If the file has no cover but a recorded hash, this also reads it whole and compares that.
  void check_unchanged() const override;

private:
  [[nodiscard]] const CoveredFile* covered() const;
  // Reads the start of `out`, and returns the size of that.
  [[nodiscard]] std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const;

  OpenFiles& files_;
  aio::Path path_;
  aio::FileStatus status_;
  mutable std::mutex mutex_; // for the search for a cover, which the first read makes
  mutable bool has_searched_ = false;
  mutable std::unique_ptr<CoveredFile> covered_;
};

inline Region whole_file(const std::shared_ptr<SourceFile>& file) {
  return {file, 0, file->size_bytes()};
}

} // namespace dscheckpoint::interop
