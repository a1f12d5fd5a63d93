#include "aio/channel.hpp"

#include "base/numbers.hpp"
#include "base/text.hpp"

#include <algorithm>
#include <utility>

namespace dscheckpoint::aio {
namespace {

// A batch is worth a system call once it holds this much, and holding more would idle the device.
constexpr std::size_t batch_bytes = std::size_t{256} << 10;
constexpr std::size_t most_files_in_flight = 2;

} // namespace

Channel::Channel(Context& context, unsigned depth, std::size_t buffer_bytes)
    : context_(context), buffer_bytes_(round_up(buffer_bytes)),
      memory_(context.buffer_pool(), buffer_bytes_ * depth), slots_(depth),
      queue_(context.make_queue(depth)) {
  for (unsigned tag = depth; tag > 0; --tag) free_.push_back(tag - 1);
  context.lock_if_asked(memory_.buffer);
}

std::span<std::byte> Channel::acquire() {
  if (free_.empty()) context_.options().overlap ? wait_one() : drain();
  return memory_.buffer.bytes().subspan(free_.back() * buffer_bytes_, buffer_bytes_);
}

void Channel::start(std::shared_ptr<File> file, Direction direction, std::uint64_t offset,
                    std::span<std::byte> bytes, Callback callback) {
  context_.pace(bytes.size());
  const std::uint32_t tag = free_.back();
  free_.pop_back();
  Slot& slot = slots_[tag];
  slot.transfer.emplace(*file, direction, offset, bytes);
  slot.file = std::move(file);
  slot.callback = std::move(callback);
  push(tag);
  if (!context_.options().batch_submit || unsubmitted_bytes_ >= batch_bytes ||
      2 * unsubmitted_ >= depth()) {
    submit();
  }
}

void Channel::push(std::uint32_t tag) {
  const Operation operation = slots_[tag].transfer->next(tag);
  queue_->push(operation);
  ++unsubmitted_;
  unsubmitted_bytes_ += operation.size_bytes;
}

void Channel::submit() {
  const Status status = queue_->submit();
  if (status.cause == Cause::transient) return; // the next wait reaps and then submits again
  check(status, {});
  unsubmitted_ = unsubmitted_bytes_ = 0;
}

void Channel::reap() {
  if (unsubmitted_ > 0) submit();
  completions_.clear();
  check(context_.retrying([&] { return queue_->reap(true, completions_); }), {});
  bool resumed = false;
  for (const Completion& completion : completions_) {
    if (slots_.at(completion.tag).transfer.value().advance(completion)) {
      over_.push_back(completion.tag);
    } else {
      push(completion.tag);
      resumed = true;
    }
  }
  if (resumed) submit();
}

void Channel::finish_one() {
  const std::uint32_t tag = over_.front();
  over_.pop_front();
  const Slot slot = std::exchange(slots_[tag], {});
  free_.push_back(tag);
  slot.callback(*slot.transfer);
}

void Channel::wait_one() {
  while (over_.empty()) reap();
  finish_one();
}

void Channel::drain() {
  while (in_flight() > 0) wait_one();
}

void Channel::limit_open_files() {
  while (true) {
    std::vector<const File*> files;
    for (const Slot& slot : slots_) {
      if (slot.file && std::ranges::find(files, slot.file.get()) == files.end()) {
        files.push_back(slot.file.get());
      }
    }
    if (files.size() < most_files_in_flight) return;
    wait_one();
  }
}

} // namespace dscheckpoint::aio
