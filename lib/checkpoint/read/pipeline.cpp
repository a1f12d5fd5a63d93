#include "checkpoint/read/pipeline.hpp"

#include "base/numbers.hpp"
#include "checkpoint/read/depth_tuner.hpp"

#include <algorithm>
#include <bit>
#include <condition_variable>
#include <utility>

namespace dscheckpoint::checkpoint {
namespace {

// Object storage has a long time to first byte, and needs this many requests for full speed.
constexpr unsigned least_requests = 24;

class Pipeline {
public:
  Pipeline(aio::Context& context, store::Store& store, aio::WorkerGroup& group, const Pass& pass)
      : context_(context), store_(store), group_(group), pass_(pass) {}

  void run() {
    // The first input tells how large the buffers will be, and so how many are affordable.
    while (ready_.empty() && next_input_ < pass_.input_count && !group_.stopping()) {
      const std::size_t index = next_input_++;
      group_.guarded([&] { add(index, pass_.open(index)); });
    }
    if (ready_.empty()) return group_.run(0, {});
    const Input& first = *ready_.begin()->second.input;
    read_count_ = first.reads.size() + pass_.later_read_count;
    workers_ = context_.staffing(read_count_, round_up(first.content_bytes)).workers;
    if (store_.joined_read_bytes() == 0 && context_.options().queue_depth == 0) {
      tuner_.emplace(depth_for(ready_.begin()->second.buffer_bytes), workers_,
                     DepthTuner::Clock::now());
    }
    // Opening an object in a bucket takes round trips, for which further threads wait.
    if (store_.joined_read_bytes() > 0) {
      openers_ = static_cast<unsigned>(
          std::min<std::size_t>(pass_.input_count - next_input_, least_requests));
    }
    group_.run(workers_ + openers_,
               [&](unsigned thread) { thread < workers_ ? work() : open_ahead(); });
  }

private:
  struct Claim {
    std::shared_ptr<Input> input;
    std::size_t input_index = 0;
    std::size_t read = 0;
    std::size_t buffer_bytes = 0; // enough for any read of the input
  };

  [[nodiscard]] unsigned depth_for(std::size_t buffer_bytes) const {
    const auto staffing = context_.staffing(read_count_, buffer_bytes);
    const unsigned depth = staffing.read_depth * std::min(staffing.workers, workers_) / workers_;
    if (buffer_bytes > store_.joined_read_bytes() || context_.options().queue_depth != 0) {
      return std::max(depth, 1U);
    }
    return std::max(least_requests / workers_, 4U);
  }

  void work() {
    BlockChecker checker(context_.buffer_pool());
    std::unique_ptr<store::Channel> channel;
    std::size_t buffer_bytes = 0;
    std::size_t last_input = SIZE_MAX;
    while (const std::optional<Claim> claim = next_read(channel.get())) {
      if (claim->buffer_bytes > buffer_bytes) {
        if (channel) channel->drain();
        channel.reset();
        buffer_bytes = claim->buffer_bytes;
        channel = store_.make_channel(depth_for(buffer_bytes), buffer_bytes);
      }
      if (std::exchange(last_input, claim->input_index) != claim->input_index) {
        channel->limit_open_objects();
      }
      const Input::Read& read = claim->input->reads[claim->read];
      const std::span buffer = channel->acquire().first(read.size_bytes);
      const std::span destination = claim->input->destination(claim->read);
      channel->read(read.object, read.offset, destination.empty() ? buffer : destination,
                    [this, &checker, claim = *claim](const store::Channel::Outcome& outcome) {
                      claim.input->take(claim.read, outcome, checker);
                      if (tuner_) tuner_->note_read(outcome.bytes.size(), DepthTuner::Clock::now());
                    });
      if (tuner_) channel->limit_reads(tuner_->depth());
      channel->acquire(); // wait for a free buffer first, so that the next claim is read at once
    }
    if (channel) channel->drain();
  }

  // `channel` has the worker's reads in flight, which it handles before it waits for an input.
  std::optional<Claim> next_read(store::Channel* channel) {
    std::unique_lock lock(mutex_);
    while (ready_.empty() && !group_.stopping()) {
      if (next_input_ == pass_.input_count && opening_count_ == 0) return std::nullopt;
      if (openers_ == 0 && next_input_ < pass_.input_count) {
        open_next(lock);
      } else if (channel != nullptr) {
        lock.unlock();
        std::exchange(channel, nullptr)->drain();
        lock.lock();
      } else {
        changed_.wait_for(lock, aio::report_interval);
      }
    }
    if (group_.stopping()) return std::nullopt;
    Claim& next = ready_.begin()->second;
    Claim claim = next;
    if (++next.read == next.input->reads.size()) {
      ready_.erase(ready_.begin());
      changed_.notify_all();
    }
    return claim;
  }

  void open_ahead() {
    std::unique_lock lock(mutex_);
    while (next_input_ < pass_.input_count && !group_.stopping()) {
      if (ready_.size() < least_requests) {
        open_next(lock);
      } else {
        changed_.wait_for(lock, aio::report_interval);
      }
    }
  }

  // The other threads go on meanwhile.
  void open_next(std::unique_lock<std::mutex>& lock) {
    const std::size_t index = next_input_++;
    ++opening_count_;
    lock.unlock();
    std::shared_ptr<Input> input;
    group_.guarded([&] { input = pass_.open(index); });
    lock.lock();
    add(index, std::move(input));
    --opening_count_;
    changed_.notify_all();
  }

  void add(std::size_t index, std::shared_ptr<Input> input) {
    if (!input || input->reads.empty()) return;
    const std::size_t largest =
        std::ranges::max_element(input->reads, {}, &Input::Read::size_bytes)->size_bytes;
    ready_[index] = {std::move(input), index, 0, round_up(largest)};
  }

  aio::Context& context_;
  store::Store& store_;
  aio::WorkerGroup& group_;
  const Pass& pass_;
  std::uint64_t read_count_ = 0;
  unsigned workers_ = 0;
  unsigned openers_ = 0; // with none, the workers open the inputs
  std::optional<DepthTuner> tuner_;

  std::mutex mutex_; // for the rest
  std::condition_variable changed_;
  std::size_t next_input_ = 0;
  std::size_t opening_count_ = 0;
  std::map<std::size_t, Claim> ready_; // the next read of each open input
};

} // namespace

std::span<const std::byte> BlockChecker::open(const format::BlockEntry& block,
                                              std::span<const std::byte> stored,
                                              std::span<std::byte> destination) {
  if (block.codec == format::Codec::raw || !destination.empty()) {
    return opener_.open(block, stored, destination);
  }
  if (!room_ || room_->buffer.size() < block.decoded_bytes) {
    room_.emplace(pool_, std::bit_ceil(round_up(block.decoded_bytes)));
  }
  return opener_.open(block, stored, room_->buffer.bytes());
}

void run_pass(aio::Context& context, store::Store& store, aio::WorkerGroup& group,
              const Pass& pass) {
  Pipeline(context, store, group, pass).run();
}

} // namespace dscheckpoint::checkpoint
