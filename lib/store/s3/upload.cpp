// Writing an object as a stream of parts, many at a time.
#include "store/s3/multipart.hpp"

#include "base/failure.hpp"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>

namespace dscheckpoint::store::s3 {
namespace {

constexpr std::uint64_t most_flying_bytes = 128 << 20;

// The parts in flight of all uploads of one operation, and their buffers.
class Flight {
public:
  [[nodiscard]] bool is_full() {
    const std::lock_guard lock(mutex_);
    return flying_bytes_ >= most_flying_bytes;
  }

  bool try_to_enter(std::uint64_t size_bytes) {
    std::unique_lock lock(mutex_);
    const auto has_room = [&] { return flying_bytes_ < most_flying_bytes; };
    if (!one_landed_.wait_for(lock, aio::report_interval, has_room)) return false;
    flying_bytes_ += size_bytes;
    return true;
  }

  void leave(aio::Buffer buffer) {
    const std::lock_guard lock(mutex_);
    flying_bytes_ -= buffer.size();
    one_landed_.notify_all();
    if (spare_.size() < 2) spare_.push_back(std::move(buffer));
  }

  aio::Buffer take_buffer(std::uint64_t size_bytes) {
    const std::lock_guard lock(mutex_);
    if (spare_.empty() || spare_.back().size() != size_bytes) return aio::Buffer(size_bytes);
    aio::Buffer buffer = std::move(spare_.back());
    spare_.pop_back();
    return buffer;
  }

private:
  std::mutex mutex_;
  std::condition_variable one_landed_;
  std::uint64_t flying_bytes_ = 0;
  std::vector<aio::Buffer> spare_;
};

class Upload final : public ObjectWriter {
public:
  Upload(S3Bucket& bucket, std::string key, std::string note_key, WriteHints hints,
         Patience patience)
      : bucket_(bucket), key_(std::move(key)), note_key_(std::move(note_key)),
        hints_(std::move(hints)), patience_(patience),
        flight_(bucket.context().kept<Flight>("s3 parts")),
        part_bytes_(bucket::part_bytes_for(hints_.most_bytes)) {}
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;

  // A part that lands while the upload is being aborted can revive it. So after the failure of one
  // part, the others get some time to land. A cancelled upload does not wait.
  ~Upload() override {
    const Clock::time_point deadline = Clock::now() + std::chrono::seconds(10);
    for (const std::future<Part>& part : flying_) {
      if (has_failed_part_ && part.valid()) part.wait_until(deadline);
    }
    stop_ = true;
    flying_.clear();
  }

  std::uint64_t append(std::span<const std::byte> bytes, const OnPlaced& on_placed) override {
    const std::lock_guard lock(mutex_);
    const std::uint64_t offset = end_;
    on_placed(offset);
    keeping_failure([&] {
      bucket_.context().pace(bytes.size());
      while (!bytes.empty()) {
        if (filled_bytes_ == part_bytes_) send_part();
        if (part_.size() == 0) part_ = flight_.take_buffer(part_bytes_);
        const std::size_t size = std::min<std::uint64_t>(bytes.size(), part_bytes_ - filled_bytes_);
        std::memcpy(part_.data() + filled_bytes_, bytes.data(), size);
        filled_bytes_ += size;
        end_ += size;
        bytes = bytes.subspan(size);
      }
    });
    return offset;
  }

  void finish() override {
    keeping_failure([&] {
      if (!multipart_) {
        bucket_.put(key_, part_.bytes().first(filled_bytes_), std::nullopt, patience_);
        return;
      }
      send_part();
      while (!flying_.empty()) collect(aio::report_interval);
      multipart_->complete(parts_, end_, patience_);
    });
    part_ = {};
  }

  [[nodiscard]] bool has_backlog() const override { return flight_.is_full(); }

private:
  // An object with a gap must never be finished.
  void keeping_failure(const std::function<void()>& work) {
    if (failure_) std::rethrow_exception(failure_);
    try {
      work();
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
  }

  // Takes the parts that have landed, in order, and throws the failure of one.
  void collect(Clock::duration longest) {
    while (!flying_.empty() && flying_.front().wait_for(longest) == std::future_status::ready) {
      parts_.push_back(flying_.front().get());
      flying_.pop_front();
    }
    if (patience_.kind == Patience::Kind::usual) bucket_.context().poll();
  }

  void send_part() {
    check_limit("the number of an upload's parts", ++part_count_, bucket::most_parts);
    if (!multipart_) {
      multipart_ = std::make_unique<Multipart>(bucket_, key_, note_key_);
      multipart_->begin(Multipart::Source::process, patience_);
    }
    do {
      collect({});
    } while (!flight_.try_to_enter(part_.size()));
    const auto land = [&flight = flight_](aio::Buffer* buffer) {
      flight.leave(std::move(*std::unique_ptr<aio::Buffer>(buffer)));
    };
    std::unique_ptr<aio::Buffer, decltype(land)> part(new aio::Buffer(std::move(part_)), land);
    const std::size_t size = std::exchange(filled_bytes_, 0);
    part_ = {};
    flying_.push_back(std::async(
        std::launch::async,
        [this, number = part_count_, offset = end_ - size, size](auto held) {
          const auto landing = std::move(held);
          return put_part(number, offset, landing->bytes().first(size));
        },
        std::move(part)));
  }

  Part put_part(std::size_t number, std::uint64_t offset, std::span<const std::byte> bytes) {
    try {
      return multipart_->put_part(number, offset, bytes, {.stop = &stop_});
    } catch (const Error& error) {
      has_failed_part_ = true;
      Fault fault = error.fault();
      fault.offset = offset;
      fault.bytes_expected = bytes.size();
      if (hints_.on_failure && !stop_) hints_.on_failure(fault);
      throw Error(std::move(fault));
    }
  }

  S3Bucket& bucket_;
  std::string key_;
  std::string note_key_;
  WriteHints hints_;
  Patience patience_;
  Flight& flight_;
  std::uint64_t part_bytes_;
  std::atomic<bool> stop_{false};
  std::atomic<bool> has_failed_part_{false};

  std::mutex mutex_;                     // for the rest, during appends
  std::unique_ptr<Multipart> multipart_; // from the second part on
  aio::Buffer part_;
  std::uint64_t filled_bytes_ = 0;
  std::uint64_t end_ = 0;
  std::size_t part_count_ = 0;
  std::deque<std::future<Part>> flying_;
  std::vector<Part> parts_;
  std::exception_ptr failure_;
};

} // namespace

std::shared_ptr<ObjectWriter> S3Bucket::upload(const std::string& key, const std::string& note_key,
                                               WriteHints hints, Patience patience) {
  return std::make_shared<Upload>(*this, key, note_key, std::move(hints), patience);
}

} // namespace dscheckpoint::store::s3
