// The files from which other programs' values are read. Every such read goes through a SourceFile,
// which checks the bytes against any checksum that covers them, notices when the file changes, and
// shares a few descriptors with the other files of its operation.
#pragma once

#include "checkpoint/read/plain_reader.hpp"
#include "interop/cover/covered_file.hpp"
#include "interop/import/plain_pieces.hpp"
#include "interop/region.hpp"
#include "interop/sources.hpp"

#include <deque>

namespace dscheckpoint::interop {

// The most recently used files of one operation.
class OpenFiles {
public:
  explicit OpenFiles(aio::Context& context);

  [[nodiscard]] aio::Context& context() const { return context_; }
  std::shared_ptr<store::Object> get(const checkpoint::PlainFile& file);
  void close_all();

  [[nodiscard]] SlabCache& checked_blocks() { return checked_blocks_; }
  void poll() const { context_.poll(); } // before every read of a SourceFile

private:
  aio::Context& context_;
  SlabCache checked_blocks_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<store::Object>> recent_;
};

class SourceFile final : public FileBackedSource, public checkpoint::PlainFile {
public:
  SourceFile(OpenFiles& files, aio::Path path, const aio::FileStatus& status)
      : files_(files), path_(std::move(path)), status_(status) {
    if (path_.is_local()) files_.context().privacy().add_source(path_);
  }

  [[nodiscard]] const aio::Path& path() const { return path_; }
  [[nodiscard]] const store::Place& place() const override { return path_; }
  [[nodiscard]] std::uint64_t size_bytes() const override { return status_.size_bytes; }
  [[nodiscard]] const aio::FileStatus& status() const { return status_; }

  // Null if neither a checkpoint nor a seal covers the file.
  [[nodiscard]] const Cover* cover() const;

  // If the file has a cover, this checks every block that it touches.
  void read(std::uint64_t offset, std::span<std::byte> out) const override;
  // Only for deciding whether the file is of interest. No value may come from these bytes.
  void read_unchecked(std::uint64_t offset, std::span<std::byte> out) const;
  // If the file has no cover but a recorded hash, this also reads it whole and compares that.
  void check_unchanged() const override;

  // The pipeline reads a file that has a cover through that cover's shards, and never opens it
  // here.
  [[nodiscard]] std::vector<PlainPiece> plain_pieces(std::uint64_t offset,
                                                     std::uint64_t size_bytes) const override;
  [[nodiscard]] std::shared_ptr<store::Object> open(store::ReadHints hints) const override;
  void explain(Fault& fault) const override;

private:
  [[nodiscard]] const CoveredFile* covered() const;

  OpenFiles& files_;
  store::Place path_;
  aio::FileStatus status_;
  mutable std::mutex mutex_;      // for the search for a cover, which the first read makes
  mutable std::mutex hash_mutex_; // so that two threads do not both compute the recorded hash
  mutable bool has_searched_ = false;
  mutable std::unique_ptr<CoveredFile> covered_;
};

inline Region whole_file(const std::shared_ptr<SourceFile>& file) {
  return {file, 0, file->size_bytes()};
}

} // namespace dscheckpoint::interop
