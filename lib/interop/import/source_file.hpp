// Input files that notice when they change, and keep few descriptors open.
#pragma once

#include "aio/file.hpp"
#include "interop/region.hpp"

#include <deque>

namespace dscheckpoint::interop {

// The most recently used files of one save.
class OpenFiles {
public:
  // `bulk` is for long reads. Direct ones spare the cost of filling the page cache.
  explicit OpenFiles(aio::Context& context, aio::Caching bulk = aio::Caching::buffered)
      : context_(context), bulk_(bulk) {}

  [[nodiscard]] aio::Context& context() const { return context_; }
  [[nodiscard]] aio::Caching bulk() const { return bulk_; }
  // Throws if it has to open the file and finds that its status is no longer `expected`.
  std::shared_ptr<aio::File> get(const aio::Path& path, const aio::FileStatus& expected,
                                 aio::Caching caching = aio::Caching::buffered);

  void poll() const { context_.poll(); } // before every read of a SourceFile

private:
  aio::Context& context_;
  aio::Caching bulk_;
  std::mutex mutex_;
  std::deque<std::pair<aio::Caching, std::shared_ptr<aio::File>>> recent_;
};

class SourceFile final : public Source {
public:
  SourceFile(OpenFiles& files, aio::Path path, const aio::FileStatus& status)
      : files_(files), path_(std::move(path)), status_(status) {}

  [[nodiscard]] const aio::Path& path() const { return path_; }
  [[nodiscard]] std::uint64_t size_bytes() const { return status_.size_bytes; }
  [[nodiscard]] const aio::FileStatus& status() const { return status_; }

  void read(std::uint64_t offset, std::span<std::byte> out) const override;
  void check_unchanged() const override;

private:
  // Reads the start of `out`, and returns the size of that.
  [[nodiscard]] std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const;

  OpenFiles& files_;
  aio::Path path_;
  aio::FileStatus status_;
};

inline Region whole_file(const std::shared_ptr<SourceFile>& file) {
  return {file, 0, file->size_bytes()};
}

} // namespace dscheckpoint::interop
