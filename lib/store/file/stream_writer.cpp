#include "store/file/stream_writer.hpp"

#include "aio/threads.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "base/stream_copy.hpp"

#include <algorithm>

namespace dscheckpoint::store {
namespace {

// A queue depth that the user has chosen counts blocks. Otherwise larger writes are faster.
std::size_t chunk_bytes_for(const IoOptions& options, const aio::VolumeStatus& volume) {
  constexpr std::size_t preferred = std::size_t{4} << 20;
  const bool free =
      options.queue_depth == 0 && options.block_size_bytes >= IoOptions().block_size_bytes;
  return free && !volume.in_memory ? preferred : options.block_size_bytes;
}

// Beside the writes in flight, there is room for a chunk that is being completed, and one begun.
std::size_t ring_chunks(const WriteHints& hints, std::size_t block_bytes, std::size_t chunk_bytes) {
  std::uint64_t bytes = std::uint64_t{hints.depth} * block_bytes;
  if (hints.most_bytes > 0) bytes = std::min(bytes, hints.most_bytes);
  return divide_up(std::max<std::uint64_t>(bytes, block_bytes), chunk_bytes) + 2;
}

} // namespace

StreamWriter::StreamWriter(aio::Context& context, const Path& path, WriteHints hints,
                           const aio::VolumeStatus& volume)
    : context_(context), hints_(std::move(hints)),
      file_(std::make_shared<aio::File>(context, path, aio::Access::create, aio::Caching::direct)),
      reserved_(hints_.most_bytes > 0 && !volume.in_memory &&
                file_->reserve(hints_.most_bytes, hints_.exact)),
      chunk_bytes_(chunk_bytes_for(context.options(), volume)),
      chunks_(ring_chunks(hints_, context.options().block_size_bytes, chunk_bytes_)),
      ring_(chunks_.size() * chunk_bytes_), one_at_a_time_(volume.user_space) {
  context.lock_if_asked(ring_);
  thread_ = aio::start_thread([this] {
    try {
      write_chunks();
    } catch (const Error& error) {
      note_failure(error);
    } catch (const std::exception& error) {
      note_failure(Error(ErrorKind::io, error.what()));
    }
  });
}

void StreamWriter::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_came_.notify_one();
  if (thread_.joinable()) thread_.join();
}

std::uint64_t StreamWriter::append(std::span<const std::byte> bytes, const OnPlaced& on_placed) {
  const std::uint64_t start = end_.fetch_add(bytes.size());
  on_placed(start);
  for (std::size_t done = 0; done < bytes.size();) {
    const std::uint64_t offset = start + done;
    const std::size_t size =
        std::min<std::uint64_t>(bytes.size() - done, chunk_bytes_ - offset % chunk_bytes_);
    put(offset, bytes.subspan(done, size));
    done += size;
  }
  return start;
}

// The bytes lie within one chunk.
void StreamWriter::put(std::uint64_t offset, std::span<const std::byte> bytes) {
  const std::uint64_t number = offset / chunk_bytes_;
  std::unique_lock lock(mutex_);
  wait_until(lock, [&] { return number < written_count_ + chunks_.size(); });
  lock.unlock();
  stream_copy(bytes, ring_.data() + offset % ring_.size());
  lock.lock();
  chunk(number).filled_bytes += bytes.size();
  const std::uint64_t before = full_count_;
  while (full_count_ < written_count_ + chunks_.size() &&
         chunk(full_count_).filled_bytes == chunk_bytes_) {
    ++full_count_;
  }
  if (full_count_ > before) work_came_.notify_one();
}

// If another thread's append has thrown, only the end of the whole operation ends the wait.
void StreamWriter::wait_until(std::unique_lock<std::mutex>& lock,
                              const std::function<bool()>& done) {
  while (failure_ || !done()) {
    const std::exception_ptr failure = failure_;
    lock.unlock();
    context_.poll();
    if (failure) std::rethrow_exception(failure);
    lock.lock();
    room_came_.wait_for(lock, aio::report_interval, [&] { return failure_ || done(); });
  }
}

void StreamWriter::finish() {
  std::unique_lock lock(mutex_);
  const std::uint64_t count = divide_up(end_, chunk_bytes_);
  if (full_count_ != end_ / chunk_bytes_ ||
      (count > full_count_ && chunk(full_count_).filled_bytes != end_ % chunk_bytes_)) {
    fail(ErrorKind::io, text("an append to {} has failed", to_utf8(file_->path())));
  }
  if (end_ % limits::page_bytes != 0) {
    wait_until(lock, [&] { return written_count_ == full_count_; });
    file_->leave_direct();
  }
  full_count_ = count;
  work_came_.notify_one();
  wait_until(lock, [&] { return written_count_ == count; });
  lock.unlock();
  stop();
  ring_ = {};
  if (reserved_ && end_ < hints_.most_bytes) file_->resize(end_);
  file_->sync();
  file_->close();
}

bool StreamWriter::has_backlog() const {
  const std::lock_guard lock(mutex_);
  return full_count_ - written_count_ >= std::max<std::uint64_t>(2, chunks_.size() / 4);
}

void StreamWriter::write_chunks() {
  aio::Channel channel(context_, static_cast<unsigned>(chunks_.size() - 2), 0);
  std::unique_lock lock(mutex_);
  while (!stopping_ && !failure_) {
    if (order_refused_ && channel.in_flight() == 0) {
      order_refused_ = false;
      one_at_a_time_ = true;
      started_count_ = written_count_;
    }
    const std::size_t room = one_at_a_time_ ? 1 : channel.depth();
    if (!order_refused_ && started_count_ < full_count_ && channel.in_flight() < room) {
      const std::uint64_t number = started_count_++;
      if (chunk(number).written) continue;
      const std::size_t size_bytes = chunk(number).filled_bytes;
      lock.unlock();
      start_write(channel, number, size_bytes);
    } else if (channel.in_flight() > 0) {
      lock.unlock();
      context_.options().overlap ? channel.wait_one() : channel.drain();
    } else {
      work_came_.wait(lock);
      continue;
    }
    lock.lock();
  }
  lock.unlock();
  channel.drain(); // to report every write that has failed with the first
}

void StreamWriter::start_write(aio::Channel& channel, std::uint64_t number,
                               std::size_t size_bytes) {
  channel.start(file_, aio::Direction::write, number * chunk_bytes_,
                ring_.bytes().subspan(number % chunks_.size() * chunk_bytes_, size_bytes),
                [this, number](const aio::Transfer& transfer) { note_written(number, transfer); });
}

void StreamWriter::note_written(std::uint64_t number, const aio::Transfer& transfer) {
  std::unique_lock lock(mutex_);
  if (const std::optional<aio::OsError> error = transfer.error()) {
    // A write that has moved no byte can be made again without going back in the file.
    const bool may_be_order = error->is_refusal() && transfer.bytes_done() == 0 && !one_at_a_time_;
    order_refused_ = order_refused_ || may_be_order;
    lock.unlock();
    if (!may_be_order) return note_failure(*error);
    return context_.note_fallback(aio::in_order_fallback(*error));
  }
  chunk(number).written = true;
  for (; chunk(written_count_).written; ++written_count_) chunk(written_count_) = {};
  started_count_ = std::max(started_count_, written_count_);
  room_came_.notify_all();
}

void StreamWriter::note_failure(const Error& error) {
  if (hints_.on_failure) hints_.on_failure(error.fault());
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = std::make_exception_ptr(error);
  room_came_.notify_all();
}

} // namespace dscheckpoint::store
