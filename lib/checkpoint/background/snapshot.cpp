#include "checkpoint/background/snapshot.hpp"

#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/write/sources.hpp"
#include "device/copies.hpp"

#include <algorithm>
#include <cstring>

namespace dscheckpoint::checkpoint {

std::shared_ptr<Snapshot> Snapshot::take_over(Contents& contents, const Deferred& deferred) {
  auto snapshot = std::make_shared<Snapshot>();
  const auto take = [&](Data& data) {
    const std::uint64_t offset = snapshot->size_bytes_;
    const std::uint64_t size = data.size_bytes();
    snapshot->parts_.push_back({offset, std::exchange(data, Data(snapshot, offset, size))});
    snapshot->size_bytes_ += size;
  };
  // The writer takes the tensors in order, so it reaches the bytes that are read in place first.
  const auto eager = std::stable_partition(
      contents.tensors.begin(), contents.tensors.end(),
      [&](const TensorData& tensor) { return deferred.contains(tensor.name); });
  for (auto tensor = contents.tensors.begin(); tensor != contents.tensors.end(); ++tensor) {
    take(tensor->data);
    if (tensor < eager) snapshot->deferred_bytes_ = snapshot->size_bytes_;
  }
  for (FileData& file : contents.files) take(file.data);
  return snapshot;
}

void Snapshot::adopt(std::vector<aio::Buffer> buffers, std::function<bool()> rereads) {
  buffers_ = std::move(buffers);
  rereads_ = std::move(rereads);
  const std::uint64_t room = buffers_.empty() ? 0 : buffers_.size() * buffers_.front().size();
  unread_in_place_ = in_place_bytes_ = size_bytes_ - std::min(size_bytes_, room);
}

std::span<std::byte> Snapshot::staged(std::uint64_t offset, std::uint64_t most) const {
  const std::uint64_t place = offset - in_place_bytes_;
  const std::size_t buffer_bytes = buffers_.front().size();
  const std::span rest = buffers_[place / buffer_bytes].bytes().subspan(place % buffer_bytes);
  return rest.first(std::min<std::uint64_t>(rest.size(), most));
}

void Snapshot::read_originals(std::uint64_t offset, std::span<std::byte> out) const {
  auto part = std::ranges::upper_bound(parts_, offset, {}, &Part::offset) - 1;
  device::Copies copies;
  for (; !out.empty(); ++part) {
    const std::uint64_t skipped = offset - part->offset;
    const std::size_t size =
        std::min<std::uint64_t>(out.size(), part->original.size_bytes() - skipped);
    copies.read(part->original, skipped, out.first(size));
    offset += size;
    out = out.subspan(size);
  }
  copies.wait();
}

void Snapshot::copy(std::uint64_t begin, std::uint64_t end, unsigned threads) {
  constexpr std::uint64_t share_bytes = std::uint64_t{8} << 20;
  begin = std::max(begin, in_place_bytes_);
  if (begin >= end) return;
  const auto copy_share = [&](std::size_t index, std::span<std::byte> /*scratch*/) {
    std::uint64_t at = begin + index * share_bytes;
    for (const std::uint64_t stop = std::min(at + share_bytes, end); at < stop;) {
      const std::span out = staged(at, stop - at);
      read_originals(at, out);
      at += out.size();
    }
  };
  try {
    aio::Context context({.threads = threads});
    const std::size_t count = divide_up(end - begin, share_bytes);
    if (context.staffing(count, 0).workers > 1) {
      return aio::WorkerGroup(context, "capture", 0).for_each(count, 0, copy_share);
    }
    for (std::size_t index = 0; index < count; ++index) copy_share(index, {});
  } catch (...) {
    reject(std::current_exception());
  }
}

void Snapshot::check_sources(std::span<const Part> parts) {
  SourceCheck check;
  for (const Part& part : parts) check(part.original);
  if (check.fallback()) fallback_ = check.fallback();
}

void Snapshot::copy_eager(unsigned threads) {
  copy(deferred_bytes_, size_bytes_, threads);
  if (holds_up_caller()) return;
  // Check the non-deferred sources now, since the caller may change or free them before the fence.
  const auto eager = std::ranges::lower_bound(parts_, deferred_bytes_, {}, &Part::offset);
  try {
    check_sources({eager, parts_.end()});
  } catch (...) {
    reject(std::current_exception());
  }
  parts_.erase(eager, parts_.end());
}

void Snapshot::copy_deferred(unsigned threads) {
  copy(0, deferred_bytes_, threads);
  const std::lock_guard lock(mutex_);
  copied_ = true;
  changed_.notify_all();
}

void Snapshot::stop_reading() const {
  const std::lock_guard lock(mutex_);
  unread_in_place_ = 0;
  changed_.notify_all();
}

bool Snapshot::wait_captured(std::chrono::milliseconds longest) const {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, longest, [&] { return copied_ && unread_in_place_ == 0; });
}

void Snapshot::approve() {
  const std::lock_guard lock(mutex_);
  try {
    if (!rejection_) check_sources(parts_);
    approved_ = !rejection_;
  } catch (...) {
    rejection_ = std::current_exception();
  }
  parts_ = {};
  changed_.notify_all();
}

void Snapshot::reject(const std::exception_ptr& why) {
  const std::lock_guard lock(mutex_);
  if (!approved_ && !rejection_) rejection_ = why;
  changed_.notify_all();
}

void Snapshot::read(std::uint64_t offset, std::span<std::byte> out) const {
  {
    const std::lock_guard lock(mutex_);
    if (rejection_) std::rethrow_exception(rejection_);
  }
  if (offset < in_place_bytes_) {
    const std::size_t size = std::min<std::uint64_t>(out.size(), in_place_bytes_ - offset);
    read_originals(offset, out.first(size));
    offset += size;
    out = out.subspan(size);
    const std::lock_guard lock(mutex_);
    if (!rereads_()) unread_in_place_ -= size;
    if (unread_in_place_ == 0) changed_.notify_all();
  }
  while (!out.empty()) {
    const std::span bytes = staged(offset, out.size());
    std::memcpy(out.data(), bytes.data(), bytes.size());
    offset += bytes.size();
    out = out.subspan(bytes.size());
  }
}

void Snapshot::check_unchanged() const {
  stop_reading();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return approved_ || rejection_; });
  if (rejection_) std::rethrow_exception(rejection_);
}

} // namespace dscheckpoint::checkpoint
