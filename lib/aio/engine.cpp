// The public engine: requests of any size and alignment, cut into blocks for long-lived workers.
#include "aio/engine.hpp"

#include "aio/channel.hpp"
#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "aio/system.hpp"
#include "aio/threads.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <future>
#include <list>
#include <thread>

namespace dscheckpoint::aio {
namespace {

// Counts work that is under way, and gathers how it ended.
struct Tally {
  void begin() {
    const std::lock_guard lock(mutex);
    ++unfinished;
  }

  void end(std::uint64_t bytes, std::uint64_t short_count, const std::optional<Fault>& fault) {
    const std::lock_guard lock(mutex);
    outcome.bytes_done += bytes;
    outcome.short_transfers += short_count;
    if (fault) outcome.faults.push_back(*fault);
    if (--unfinished == 0) idle.notify_all();
  }

  bool failed() {
    const std::lock_guard lock(mutex);
    return !outcome.ok();
  }

  Outcome wait() {
    std::unique_lock lock(mutex);
    idle.wait(lock, [&] { return unfinished == 0; });
    return outcome;
  }

  std::mutex mutex;
  std::condition_variable idle;
  std::size_t unfinished = 0;
  Outcome outcome;
};

// A request, or the part of one that goes to a single file handle.
struct Job {
  std::shared_ptr<File> file;
  Direction direction;
  std::uint64_t offset;
  std::span<std::byte> bytes;
  bool bounce; // through the channel's buffer
  std::shared_ptr<Tally> request;
  std::shared_ptr<Tally> stream;

  void begin() const {
    stream->begin();
    request->begin();
  }

  void end(std::uint64_t done, std::uint64_t short_count, const std::optional<Fault>& fault) const {
    stream->end(0, 0, direction == Direction::write ? fault : std::nullopt);
    request->end(done, short_count, fault);
  }
};

} // namespace

struct Request::State : Tally {};

struct Engine::State {
  State(const IoOptions& options, std::size_t page) : context(options), page_bytes(page) {}

  ~State() {
    {
      const std::lock_guard lock(mutex);
      closing = true;
    }
    job_arrived.notify_all();
    for (std::thread& worker : workers) {
      if (worker.joinable()) worker.join();
    }
  }

  void start_worker(unsigned depth) {
    auto ready = std::make_shared<std::promise<void>>();
    std::future<void> started = ready->get_future();
    // Its place comes first: a failure to store a running thread would end the process.
    std::thread& worker = workers.emplace_back();
    worker = start_thread([this, depth, ready] {
      std::unique_ptr<Channel> channel;
      try {
        channel = std::make_unique<Channel>(context, depth, context.options().block_size_bytes);
      } catch (...) {
        return ready->set_exception(std::current_exception());
      }
      ready->set_value();
      serve(std::move(channel));
    });
    started.get();
  }

  void add(Job job) {
    if (job.bytes.empty()) return;
    job.begin();
    const std::lock_guard lock(mutex);
    jobs.push_back(std::move(job));
    job_arrived.notify_all();
  }

  // Cuts one block off the oldest job. A job whose request has failed is dropped instead.
  std::optional<Job> take(bool wait) {
    std::unique_lock lock(mutex);
    while (true) {
      if (wait) job_arrived.wait(lock, [&] { return closing || !jobs.empty(); });
      if (jobs.empty()) return std::nullopt;
      Job block = jobs.front();
      const std::size_t size = context.options().block_size_bytes;
      if (block.request->failed()) {
        jobs.pop_front();
        block.end(0, 0, std::nullopt);
      } else if (block.bytes.size() <= size) {
        jobs.pop_front();
        return block;
      } else {
        jobs.front().offset += size;
        jobs.front().bytes = block.bytes.subspan(size);
        block.bytes = block.bytes.first(size);
        block.begin();
        return block;
      }
    }
  }

  void serve(std::unique_ptr<Channel> channel) {
    std::list<Job> in_flight;
    Fault broken{.kind = ErrorKind::io};
    try {
      return run(*channel, in_flight);
    } catch (const Error& error) {
      broken = error.fault();
    } catch (const std::exception& error) {
      broken.cause = error.what();
    }
    // The queue itself failed. Once the OS has let go of the memory, fail all that comes here.
    channel.reset();
    for (const Job& job : in_flight) job.end(0, 0, broken);
    in_flight.clear();
    while (const std::optional<Job> job = take(true)) job->end(0, 0, broken);
  }

  void run(Channel& channel, std::list<Job>& in_flight) {
    while (true) {
      std::span<std::byte> buffer = channel.acquire();
      std::optional<Job> next = take(channel.in_flight() == 0);
      if (!next && channel.in_flight() == 0) return;
      if (!next) {
        channel.wait_one();
        continue;
      }
      const auto job = in_flight.insert(in_flight.end(), std::move(*next));
      const bool reading = job->direction == Direction::read;
      buffer = job->bounce ? buffer.first(job->bytes.size()) : job->bytes;
      if (job->bounce && !reading) std::memcpy(buffer.data(), job->bytes.data(), buffer.size());
      channel.start(job->file, job->direction, job->offset, buffer,
                    [&in_flight, job, reading](const Transfer& done) {
                      if (job->bounce && reading) {
                        std::memcpy(job->bytes.data(), done.bytes().data(), done.bytes_done());
                      }
                      job->end(done.bytes_done(), done.short_count(), done.fault());
                      in_flight.erase(job);
                    });
    }
  }

  Context context;
  const std::size_t page_bytes;
  const std::uint64_t process = process_id();
  std::mutex mutex;
  std::condition_variable job_arrived;
  std::deque<Job> jobs;
  bool closing = false;
  std::vector<std::thread> workers;
};

// Whole pages go through `direct`. The ragged ends of a request go through `buffered`, so the OS
// does their read-modify-write and requests that share a page cannot undo each other. These are
// the OS's pages: it writes a cached one back whole, over any direct write to a part of it.
struct Stream::State {
  ~State() {
    if (engine->process == process_id()) activity->wait();
  }

  void check_usable() const {
    if (engine->process != process_id()) refuse("an engine cannot be used in a forked child");
    if (!direct) refuse("the stream is closed");
  }

  Request start(Direction direction, std::uint64_t offset, std::span<std::byte> bytes,
                bool own_buffer) const {
    check_usable();
    if (!fits(offset, bytes.size(), limits::max_total_bytes)) {
      refuse("the offset {} is out of range", offset);
    }
    const auto request = std::make_shared<Request::State>();
    Request handle(request);
    const std::size_t head =
        std::min<std::uint64_t>(round_up(offset, engine->page_bytes) - offset, bytes.size());
    const std::size_t pages = round_down(bytes.size() - head, engine->page_bytes);
    const auto add = [&](const auto& file, std::size_t start, std::size_t size, bool bounce) {
      engine->add(
          {file, direction, offset + start, bytes.subspan(start, size), bounce, request, activity});
    };
    add(buffered, 0, head, false);
    add(direct, head, pages, direct->direct() && !(own_buffer && head % limits::page_bytes == 0));
    add(buffered, head + pages, bytes.size() - head - pages, false);
    return handle;
  }

  void throw_failures() const {
    const Outcome outcome = activity->wait();
    if (!outcome.ok()) throw Error(outcome.faults);
  }

  std::shared_ptr<Engine::State> engine;
  std::shared_ptr<File> direct;
  std::shared_ptr<File> buffered;
  std::shared_ptr<Tally> activity = std::make_shared<Tally>();
  Path new_in; // the folder of a file that this stream created
};

Request& Request::operator=(Request&& other) noexcept {
  std::swap(state_, other.state_);
  return *this;
}

Request::~Request() {
  if (state_) state_->wait();
}

bool Request::done() const {
  const std::lock_guard lock(state_->mutex);
  return state_->unfinished == 0;
}

Outcome Request::outcome() const { return state_->wait(); }

void Request::wait() const {
  const Outcome result = outcome();
  if (!result.ok()) throw Error(result.faults);
}

Request Stream::read(std::uint64_t offset, std::span<std::byte> out) {
  return state_->start(Direction::read, offset, out, false);
}

Request Stream::write(std::uint64_t offset, std::span<const std::byte> bytes) {
  const std::span unchanged(const_cast<std::byte*>(bytes.data()), bytes.size());
  return state_->start(Direction::write, offset, unchanged, false);
}

Request Stream::read(std::uint64_t offset, Buffer& out, std::size_t size_bytes) {
  check_limit("the size to read into this buffer", size_bytes, out.size());
  return state_->start(Direction::read, offset, out.bytes().first(size_bytes), true);
}

Request Stream::write(std::uint64_t offset, const Buffer& bytes, std::size_t size_bytes) {
  check_limit("the size to write from this buffer", size_bytes, bytes.size());
  return state_->start(Direction::write, offset, bytes.bytes().first(size_bytes), true);
}

std::uint64_t Stream::size_bytes() const {
  state_->check_usable();
  return state_->direct->status().size_bytes;
}

void Stream::reserve(std::uint64_t size_bytes) {
  state_->check_usable();
  state_->throw_failures();
  if (this->size_bytes() != 0) refuse("only an empty file can be reserved");
  if (size_bytes > 0) state_->direct->reserve(size_bytes, true);
}

void Stream::resize(std::uint64_t size_bytes) {
  state_->check_usable();
  state_->throw_failures();
  state_->direct->resize(size_bytes);
}

void Stream::sync() {
  state_->check_usable();
  state_->throw_failures();
  try {
    state_->buffered->sync();
    state_->direct->sync();
    if (!state_->new_in.empty()) sync_directory(state_->engine->context, state_->new_in);
  } catch (const Error& error) {
    state_->activity->begin();
    state_->activity->end(0, 0, error.fault());
    throw;
  }
}

void Stream::close() {
  state_->check_usable();
  state_->activity->wait();
  const std::shared_ptr<File> direct = std::move(state_->direct);
  const std::shared_ptr<File> buffered = std::move(state_->buffered);
  state_->throw_failures();
  buffered->close();
  direct->close();
}

Engine::Engine(const IoOptions& options) : Engine(options, os_page_bytes()) {}

Engine engine_for_pages(const IoOptions& options, std::size_t page_bytes) {
  return {options, page_bytes};
}

Engine::Engine(const IoOptions& options, std::size_t page_bytes)
    : state_(new State(options, page_bytes), [](State* state) {
        if (state->process == process_id()) delete state; // a forked child has no threads to join
      }) {
  const auto staffing = state_->context.staffing(UINT32_MAX, options.block_size_bytes);
  for (unsigned i = 0; i < staffing.workers; ++i) state_->start_worker(staffing.depth);
}

Stream Engine::open(const std::filesystem::path& path, Mode mode) {
  Context& context = state_->context;
  const Path name = interpret(path);
  auto stream = std::make_shared<Stream::State>();
  stream->engine = state_;
  const bool creating =
      mode == Mode::create || (mode == Mode::update && !status_if_present(context, name));
  if (creating) stream->new_in = absolute_path(parent_directory(name));
  const Access access = mode == Mode::read ? Access::read : Access::update;
  stream->direct =
      std::make_shared<File>(context, name, creating ? Access::create : access, Caching::direct);
  stream->buffered = std::make_shared<File>(context, name, access);
  if (stream->direct->status().inode != stream->buffered->status().inode) {
    fail(ErrorKind::io, text("{} was replaced while it was being opened", to_utf8(name)));
  }
  return Stream(std::move(stream));
}

Statistics Engine::statistics() const { return state_->context.statistics(); }

} // namespace dscheckpoint::aio
