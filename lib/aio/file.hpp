// An open file whose every call is checked, and the one place where a transfer is resumed.
#pragma once

#include "aio/context.hpp"

#include <atomic>
#include <optional>
#include <span>

namespace dscheckpoint::aio {

enum class Caching {
  buffered,
  direct, // if the options and the file system allow; transfers must then be page-aligned
};

// Threads may share a File, except to close it. The destructor closes without checking, so a file
// that was written must be closed by close().
class File {
public:
  File(Context& context, Path path, Access access, Caching caching = Caching::buffered);
  // Creates a buffered file within `limit`, where Access::create keeps to the context's limit.
  File(Context& context, Path path, const Audience& limit);
  // Null if there is no such file.
  static std::unique_ptr<File> open_if_present(Context& context, const Path& path, Access access,
                                               Caching caching = Caching::buffered);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] const Path& path() const { return path_; }
  void note_renamed(Path path) { path_ = std::move(path); } // for errors
  [[nodiscard]] bool direct() const { return direct_; }
  [[nodiscard]] FileStatus status() const;

  // Both block, and move every byte or throw.
  void read(std::uint64_t offset, std::span<std::byte> out);
  void write(std::uint64_t offset, std::span<const std::byte> bytes);
  [[nodiscard]] std::string read_text(std::uint64_t offset, std::size_t size_bytes);

  // Allocates an empty file's space, which makes that its size. Returns false, with the file still
  // empty, if the file system cannot, or has too little room for a size that is not `required`.
  bool reserve(std::uint64_t size_bytes, bool required);
  void resize(std::uint64_t size_bytes);
  // Goes over to reading through the page cache, if it is asked to or the file is there already.
  void use_cache(bool even_if_cold, std::uint64_t size_bytes);
  void leave_direct(); // to write an end that is no whole page
  void drop_cache();   // so that the next read comes from storage
  void start_writeback(std::uint64_t offset, std::uint64_t size_bytes);
  [[nodiscard]] Status try_lock();
  [[nodiscard]] Status test_lock();
  [[nodiscard]] Status set_owner(std::uint32_t owner, std::uint32_t group);
  [[nodiscard]] Status set_mode(const Permissions& permissions);
  void sync();
  void flush(); // in place of close(), for a file whose lock must be kept
  void close();

private:
  friend class Transfer;
  File(Context& context, Path path) : context_(context), path_(std::move(path)) {}
  Status open(Access access, Caching caching, const Audience* limit = nullptr);
  void note_buffered(const Status& why);

  Context& context_;
  Path path_;
  std::optional<Handle> handle_;
  std::atomic<bool> direct_{false};
};

// Runs `read`, which opens a file and reads it, again if another machine replaced it in between.
template <class Read> auto reopening(Read&& read) {
  constexpr unsigned most_tries = 4;
  for (unsigned tries = 1;; ++tries) {
    try {
      return read();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::incomplete || tries == most_tries) throw;
    }
  }
}

// A read or write on its way to completion, through however many operations that takes.
class Transfer {
public:
  Transfer(File& file, Direction direction, std::uint64_t offset, std::span<std::byte> bytes)
      : file_(&file), direction_(direction), offset_(offset), bytes_(bytes) {}

  [[nodiscard]] Operation next(std::uint32_t tag);
  // Takes the result of next(). Returns true when the transfer is over, whole or failed.
  [[nodiscard]] bool advance(const Completion& completion);

  [[nodiscard]] const std::optional<Fault>& fault() const { return fault_; }
  [[nodiscard]] std::optional<OsError> error() const; // the same, with its cause
  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  [[nodiscard]] std::uint64_t bytes_done() const { return done_; }
  [[nodiscard]] std::uint64_t short_count() const { return short_count_; }

private:
  bool recover(const Status& status);
  void give_up(Fault fault);
  [[nodiscard]] Fault stall_fault(const char* call) const;

  File* file_;
  Direction direction_;
  std::uint64_t offset_;
  std::span<std::byte> bytes_;
  std::uint64_t done_ = 0;     // bytes known to be moved
  std::uint64_t position_ = 0; // where the operation in flight starts; at most done_
  std::uint32_t asked_ = 0;
  bool asked_direct_ = false;
  unsigned stalls_ = 0;
  std::uint64_t short_count_ = 0;
  Backoff backoff_;
  std::optional<Fault> fault_;
  Cause cause_ = Cause::other;
};

} // namespace dscheckpoint::aio
