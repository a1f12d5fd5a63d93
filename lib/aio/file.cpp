#include "aio/file.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"

#include <algorithm>

namespace dscheckpoint::aio {
namespace {

constexpr std::uint64_t largest_operation_bytes = std::uint64_t{1} << 30;
constexpr unsigned most_stalls = 4;

// sshfs and rclone say that an open file is not found where NFS says that it is stale.
Status of_open_file(Status status) {
  if (status.cause == Cause::not_found) status.cause = Cause::stale;
  return status;
}

void run_blocking(Context& context, Transfer transfer) {
  if (transfer.bytes().empty()) return;
  context.pace(transfer.bytes().size());
  while (!transfer.advance(context.os().transfer(transfer.next(0)))) {}
  if (const std::optional<OsError> error = transfer.error()) throw OsError(*error);
}

} // namespace

File::File(Context& context, Path path, Access access, Caching caching)
    : File(context, std::move(path)) {
  check(open(access, caching), path_);
}

File::File(Context& context, Path path, const Audience& limit) : File(context, std::move(path)) {
  check(open(Access::create, Caching::buffered, &limit), path_);
}

std::unique_ptr<File> File::open_if_present(Context& context, const Path& path, Access access,
                                            Caching caching) {
  std::unique_ptr<File> file(new File(context, path));
  const Status status = file->open(access, caching);
  if (status.cause == Cause::not_found) return nullptr;
  check(status, path);
  return file;
}

File::~File() {
  // Only a file that was read, or whose failure is already on its way, is still open here.
  if (handle_) static_cast<void>(context_.os().close(*handle_));
}

Status File::open(Access access, Caching caching, const Audience* limit) {
  const bool direct = caching == Caching::direct && context_.options().direct_io;
  Handle handle = -1;
  Status direct_status;
  const auto open = [&] {
    return context_.os().open(path_, access, direct, handle, direct_status);
  };
  const Status status =
      access == Access::create
          ? create_within(context_, limit != nullptr ? *limit : context_.privacy().limit(), path_,
                          direct, handle, direct_status)
          : context_.retrying(open);
  if (!status.ok()) return status;
  handle_ = handle;
  direct_ = direct && direct_status.ok();
  if (caching == Caching::direct) context_.note_direct_io(direct_);
  if (direct && !direct_) note_buffered(direct_status);
  return status;
}

void File::note_buffered(const Status& why) {
  direct_ = false;
  context_.note_direct_io(false);
  context_.note_fallback(text("direct I/O is unavailable ({}); using the page cache", reason(why)));
}

FileStatus File::status() const {
  FileStatus out;
  check(of_open_file(context_.retrying([&] { return context_.os().status(handle_.value(), out); })),
        path_);
  return out;
}

void File::read(std::uint64_t offset, std::span<std::byte> out) {
  run_blocking(context_, {*this, Direction::read, offset, out});
}

void File::write(std::uint64_t offset, std::span<const std::byte> bytes) {
  const std::span unchanged(const_cast<std::byte*>(bytes.data()), bytes.size());
  run_blocking(context_, {*this, Direction::write, offset, unchanged});
}

std::string File::read_text(std::uint64_t offset, std::size_t size_bytes) {
  std::string out(size_bytes, '\0');
  read(offset, std::as_writable_bytes(std::span(out)));
  return out;
}

bool File::reserve(std::uint64_t size_bytes, bool required) {
  Os& os = context_.os();
  // Space that could not be given back afterwards must not be taken.
  Status status = context_.retrying([&] { return os.resize(handle_.value(), 0); });
  if (status.ok()) status = context_.retrying([&] { return os.allocate(*handle_, size_bytes); });
  if (status.ok()) return true;
  if (status.refused() || status.cause == Cause::permission) {
    context_.note_fallback(
        text("preallocation is unavailable ({}); files grow as they are written", reason(status)));
    return false;
  }
  if (status.cause == Cause::no_space && !required) {
    resize(0);
    return false;
  }
  Fault fault = os_fault(status, path_);
  fault.offset = 0;
  fault.bytes_expected = size_bytes;
  fault.bytes_done = 0;
  throw Error(std::move(fault));
}

void File::resize(std::uint64_t size_bytes) {
  check(context_.retrying([&] { return context_.os().resize(handle_.value(), size_bytes); }),
        path_);
}

void File::use_cache(bool even_if_cold, std::uint64_t size_bytes) {
  Os& os = context_.os();
  if (!direct_ || !(even_if_cold || os.is_cached(handle_.value(), size_bytes))) return;
  if (!os.leave_direct(handle_.value()).ok()) return; // it then reads as it would have
  direct_ = false;
  context_.note_direct_io(false);
}

void File::leave_direct() {
  if (!direct_) return;
  check(context_.retrying([&] { return context_.os().leave_direct(handle_.value()); }), path_);
  direct_ = false;
}

void File::drop_cache() {
  const Status status = context_.os().advise(handle_.value(), Advice::drop_cache, 0, 0);
  if (!status.ok()) {
    context_.note_fallback(
        text("the page cache cannot be dropped ({}); reads may come from it", reason(status)));
  }
}

void File::start_writeback(std::uint64_t offset, std::uint64_t size_bytes) {
  const Status status =
      context_.os().advise(handle_.value(), Advice::start_writeback, offset, size_bytes);
  if (!status.refused() && status.cause != Cause::transient && status.cause != Cause::permission) {
    check(status, path_);
  }
}

Status File::try_lock() {
  return context_.retrying([&] { return context_.os().try_lock(handle_.value()); });
}

Status File::test_lock() {
  return context_.retrying([&] { return context_.os().test_lock(handle_.value()); });
}

Status File::set_owner(std::uint32_t owner, std::uint32_t group) {
  return context_.retrying([&] { return context_.os().set_owner(handle_.value(), owner, group); });
}

Status File::set_mode(const Permissions& permissions) {
  return context_.retrying([&] { return context_.os().set_mode(handle_.value(), permissions); });
}

// Never repeated: a failed sync may drop the data, and a second one would then succeed.
void File::sync() { check(context_.os().sync(handle_.value()), path_); }

void File::flush() { check(context_.os().flush(handle_.value()), path_); }

void File::close() { check(context_.os().close(std::exchange(handle_, {}).value()), path_); }

Operation Transfer::next(std::uint32_t tag) {
  asked_direct_ = file_->direct();
  position_ = asked_direct_ ? round_down(done_) : done_;
  asked_ = static_cast<std::uint32_t>(std::min(bytes_.size() - position_, largest_operation_bytes));
  return {direction_, file_->handle_.value(), offset_ + position_, &bytes_[position_], asked_, tag};
}

bool Transfer::advance(const Completion& completion) {
  if (!completion.status.ok()) {
    if (recover(completion.status)) return false;
    const Status status = of_open_file(completion.status);
    cause_ = status.cause;
    give_up(os_fault(status, file_->path()));
    return true;
  }
  const bool is_short = completion.bytes_done < asked_;
  const std::uint64_t reached = position_ + completion.bytes_done;
  const std::uint64_t gained = reached > done_ ? reached - done_ : 0;
  file_->context_.record([&](Statistics& statistics) {
    ++statistics.transfers;
    statistics.short_transfers += is_short ? 1 : 0;
    (direction_ == Direction::read ? statistics.bytes_read : statistics.bytes_written) += gained;
  });
  short_count_ += is_short ? 1 : 0;
  const bool overran = completion.bytes_done > asked_;
  if (!overran) done_ += gained;
  if (gained > 0) {
    stalls_ = 0;
    backoff_ = {};
  }
  // Repeating a page's overlap may gain nothing once or twice. Moving nothing is an error at once.
  if (overran || completion.bytes_done == 0 || (gained == 0 && ++stalls_ == most_stalls)) {
    give_up(stall_fault(completion.status.call));
    return true;
  }
  return done_ == bytes_.size();
}

std::optional<OsError> Transfer::error() const {
  return fault_ ? std::optional(OsError(*fault_, cause_)) : std::nullopt;
}

bool Transfer::recover(const Status& status) {
  Context& context = file_->context_;
  if (status.cause == Cause::transient && backoff_.try_again(context.os())) {
    context.record([](Statistics& statistics) { ++statistics.retries; });
    return true;
  }
  // Some file systems accept direct I/O at open and refuse it at the first transfer.
  if (status.refused() && asked_direct_ && context.os().leave_direct(*file_->handle_).ok()) {
    file_->note_buffered(status);
    return true;
  }
  return false;
}

Fault Transfer::stall_fault(const char* call) const {
  Fault fault{.kind = ErrorKind::io,
              .cause = "the transfer makes no progress",
              .operation = call,
              .path = to_utf8(file_->path()),
              .advice = "Check the device, its free space and the system log, then try again"};
  FileStatus now;
  if (direction_ == Direction::read && file_->context_.os().status(*file_->handle_, now).ok() &&
      now.size_bytes < offset_ + bytes_.size()) {
    fault.kind = ErrorKind::damaged;
    fault.cause = text("the file is truncated: it ends at byte {}", now.size_bytes);
    fault.advice = "Get a whole copy of the file";
  }
  return fault;
}

void Transfer::give_up(Fault fault) {
  fault.offset = offset_;
  fault.bytes_expected = bytes_.size();
  fault.bytes_done = done_;
  fault_ = std::move(fault);
}

} // namespace dscheckpoint::aio
