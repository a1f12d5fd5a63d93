#include "store/bucket/download.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <future>

namespace dscheckpoint::store::bucket {
namespace {

// The least that is fetched of an object that is not opened for bulk reads. Most manifests and
// headers then come with the first request, and a parser's small reads share the later ones.
constexpr std::uint64_t window_bytes = 64 << 10;

class Download final : public Object {
public:
  Download(Folder folder, std::string_view name, Head head, bool bulk)
      : folder_(std::move(folder)), name_(name), path_(folder_.path_of(name)),
        status_(status_of(head)), bulk_(bulk), start_(std::move(head.start)) {}

  [[nodiscard]] const Path& path() const override { return path_; }
  [[nodiscard]] const ObjectStatus& status() const override { return status_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override {
    const std::uint64_t end = offset + out.size();
    if (bulk_ || out.empty() || out.size() > window_bytes / 2 || end <= start_.size() ||
        !fits(offset, out.size(), status_.size_bytes)) {
      return read({}, offset, out);
    }
    std::unique_lock lock(mutex_);
    std::shared_ptr<const Window> window = window_;
    lock.unlock();
    if (!window || offset < window->offset || end > window->offset + window->bytes.size()) {
      // It reaches back a little too, since a zip file is parsed from its end.
      const std::uint64_t begin = offset - std::min(offset, window_bytes / 8);
      const auto fetched = std::make_shared<Window>(Window{
          begin, std::vector<std::byte>(std::min(window_bytes, status_.size_bytes - begin))});
      read({}, begin, fetched->bytes);
      lock.lock();
      window = window_ = fetched;
    }
    std::memcpy(out.data(), &window->bytes[offset - window->offset], out.size());
  }

  void read(Patience patience, std::uint64_t offset, std::span<std::byte> out) const {
    if (!fits(offset, out.size(), status_.size_bytes)) {
      throw Error(Fault{.kind = ErrorKind::damaged,
                        .cause = "the object ends early",
                        .operation = "GetObject",
                        .path = to_utf8(path_),
                        .offset = offset,
                        .bytes_expected = out.size()});
    }
    if (out.empty()) return;
    if (offset + out.size() <= start_.size()) {
      std::memcpy(out.data(), start_.data() + offset, out.size());
      return;
    }
    amending([&] { folder_.with(patience).read(name_, status_.version, offset, out); },
             [&](Fault& fault) {
               fault.offset = offset;
               fault.bytes_expected = out.size();
             });
  }

private:
  struct Window {
    std::uint64_t offset;
    std::vector<std::byte> bytes;
  };

  Folder folder_;
  std::string name_;
  Path path_;
  ObjectStatus status_;
  bool bulk_;
  std::string start_;
  std::mutex mutex_; // for the latest window
  std::shared_ptr<const Window> window_;
};

// Each read has a thread and a connection.
class DownloadChannel final : public Channel {
public:
  DownloadChannel(aio::Context& context, unsigned depth, std::size_t buffer_bytes)
      : context_(context), buffers_(context.buffer_pool(), depth * round_up(buffer_bytes)),
        slots_(depth) {
    for (std::size_t index = 0; index < depth; ++index) {
      slots_[index].buffer =
          buffers_.buffer.bytes().subspan(index * round_up(buffer_bytes), buffer_bytes);
      free_.push_back(&slots_[index]);
    }
  }
  DownloadChannel(const DownloadChannel&) = delete;
  DownloadChannel& operator=(const DownloadChannel&) = delete;
  ~DownloadChannel() override { stop_ = true; }

  std::span<std::byte> acquire() override {
    while (free_.empty()) finish_one();
    return free_.back()->buffer;
  }

  void read(const std::shared_ptr<Object>& object, std::uint64_t offset, std::span<std::byte> bytes,
            Callback callback) override {
    acquire();
    context_.pace(bytes.size());
    Slot* slot = free_.back();
    slot->callback = std::move(callback);
    slot->outcome = {bytes};
    slot->transfer = std::async(std::launch::async, [this, slot, object, offset, bytes] {
      const auto announce = [this](Slot* ended) {
        const std::lock_guard lock(mutex_);
        ended_.push_back(ended);
        one_ended_.notify_one();
      };
      const std::unique_ptr<Slot, decltype(announce)> at_the_end(slot, announce);
      dynamic_cast<const Download&>(*object).read({.stop = &stop_}, offset, bytes);
    });
    free_.pop_back();
  }

  void drain() override {
    while (free_.size() < slots_.size()) finish_one();
  }

private:
  struct Slot {
    std::span<std::byte> buffer;
    Callback callback;
    Outcome outcome;
    std::future<void> transfer;
  };

  void finish_one() {
    std::unique_lock lock(mutex_);
    while (!one_ended_.wait_for(lock, aio::report_interval, [&] { return !ended_.empty(); })) {
      lock.unlock();
      context_.poll();
      lock.lock();
    }
    Slot* slot = ended_.front();
    ended_.erase(ended_.begin());
    lock.unlock();
    free_.push_back(slot);
    try {
      slot->transfer.get();
    } catch (const Error& error) {
      slot->outcome.fault = error.fault();
    }
    std::exchange(slot->callback, {})(slot->outcome);
  }

  aio::Context& context_;
  aio::BufferPool::Loan buffers_;
  std::atomic<bool> stop_{false};
  std::mutex mutex_;
  std::condition_variable one_ended_;
  std::vector<Slot*> ended_;
  std::vector<Slot*> free_;
  std::vector<Slot> slots_; // last, as their ends wait for threads that use the rest
};

} // namespace

ObjectStatus status_of(const Head& head) { return {true, head.size_bytes, head.etag}; }

std::shared_ptr<Object> open_download(const Folder& folder, std::string_view name,
                                      ReadHints hints) {
  std::optional<Head> head = folder.head(name, hints.bulk ? 1 : window_bytes);
  return head ? std::make_shared<Download>(folder, name, std::move(*head), hints.bulk) : nullptr;
}

std::unique_ptr<Channel> make_download_channel(aio::Context& context, unsigned depth,
                                               std::size_t buffer_bytes) {
  return std::make_unique<DownloadChannel>(context, depth, buffer_bytes);
}

} // namespace dscheckpoint::store::bucket
