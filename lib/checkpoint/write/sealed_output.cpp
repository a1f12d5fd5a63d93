#include "checkpoint/write/sealed_output.hpp"

namespace dscheckpoint::checkpoint {

SealedOutput::SealedOutput(aio::Context& context, store::Transaction& transaction, std::string name,
                           std::uint64_t size_bytes, store::WriteHints hints)
    : context_(context), name_(std::move(name)), unfinished_bytes_(size_bytes) {
  // A file of at most one block, such as a typical configuration file, does not need a write queue.
  if (size_bytes <= context.options().block_size_bytes) hints = {};
  writer_ = transaction.create(name_, std::move(hints));
}

void SealedOutput::add(std::uint64_t offset, std::span<const std::byte> bytes) {
  std::unique_lock lock(mutex_);
  while (!placed_.wait_for(lock, aio::report_interval, [&] { return placed_bytes_ == offset; })) {
    context_.poll(); // the worker that has the block before this one may have failed
  }
  lock.unlock();
  writer_->append(bytes, [&](std::uint64_t /*offset*/) {
    const std::lock_guard held(mutex_);
    placed_bytes_ += bytes.size();
    placed_.notify_all();
  });
}

void SealedOutput::finish_part(std::uint64_t size_bytes) {
  if (unfinished_bytes_.fetch_sub(size_bytes) == size_bytes) writer_->finish();
}

} // namespace dscheckpoint::checkpoint
