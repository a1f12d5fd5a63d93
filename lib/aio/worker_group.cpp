#include "aio/worker_group.hpp"

#include <chrono>
#include <condition_variable>
#include <utility>

namespace dscheckpoint::aio {
namespace {

struct WorkerStopped : std::exception {};

const WorkerGroup*& this_threads_group() {
  thread_local const WorkerGroup* group = nullptr;
  return group;
}

} // namespace

const WorkerGroup* WorkerGroup::of_this_thread(const Context& context) {
  const WorkerGroup* group = this_threads_group();
  return group != nullptr && &group->context_ == &context ? group : nullptr;
}

std::optional<std::uint64_t> WorkerGroup::Tickets::take() {
  if (group_.stopping()) return std::nullopt;
  const std::uint64_t number = next_++;
  return number < count_ ? std::optional(number) : std::nullopt;
}

void WorkerGroup::leave_if_stopping() const {
  if (stopping_) throw WorkerStopped();
}

void WorkerGroup::fail(Fault fault) {
  stopping_ = true;
  const std::lock_guard lock(mutex_);
  faults_.push_back(std::move(fault));
}

void WorkerGroup::guarded(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    for (const Fault& fault : error.faults()) fail(fault);
  } catch (const WorkerStopped&) {
    return; // what stopped the group is recorded already
  } catch (...) {
    stopping_ = true;
    const std::lock_guard lock(mutex_);
    if (!foreign_) foreign_ = std::current_exception();
  }
}

void WorkerGroup::report() {
  if (const WorkerGroup* outer = of_this_thread(context_)) {
    if (outer->stopping()) stopping_ = true;
    return;
  }
  if (!stopping_) guarded([&] { context_.report({phase_, bytes_done_, bytes_total_}); });
}

void WorkerGroup::run(unsigned workers, const std::function<void(unsigned)>& work,
                      const std::function<void()>& wind_up) {
  std::condition_variable worker_ended;
  std::size_t ended = 0;
  std::size_t started = 0;
  std::optional<Crew> own_crew;
  Crew& crew = context_.crew() != nullptr ? *context_.crew() : own_crew.emplace();
  report();
  for (unsigned worker = 0; worker < workers && !stopping_; ++worker) {
    guarded([&] {
      crew.start(
          [&, worker] {
            this_threads_group() = this;
            guarded([&] { work(worker); });
            this_threads_group() = nullptr;
          },
          [&] {
            const std::lock_guard lock(mutex_);
            ++ended;
            worker_ended.notify_one();
          });
      ++started;
    });
  }
  std::unique_lock lock(mutex_);
  while (!worker_ended.wait_for(lock, report_interval, [&] { return ended == started; })) {
    lock.unlock();
    report();
    lock.lock();
  }
  lock.unlock();
  own_crew.reset();
  if (wind_up) guarded(wind_up);
  report();
  if (foreign_) std::rethrow_exception(foreign_);
  if (!faults_.empty()) throw Error(std::move(faults_));
  if (stopping_) throw WorkerStopped(); // with the group of this thread
}

void WorkerGroup::join_for(const std::function<void()>& work) {
  const WorkerGroup* outer = std::exchange(this_threads_group(), this);
  guarded(work);
  this_threads_group() = outer;
  if (foreign_) std::rethrow_exception(foreign_);
  if (!faults_.empty()) throw Error(std::move(faults_));
}

void WorkerGroup::for_each(std::size_t count, std::size_t scratch_bytes, const Job& job) {
  Tickets tickets(*this, count);
  run(count == 0 ? 0 : context_.staffing(count, scratch_bytes).workers, [&](unsigned /*worker*/) {
    std::vector<std::byte> scratch(scratch_bytes);
    while (const std::optional<std::uint64_t> index = tickets.take()) job(*index, scratch);
  });
}

} // namespace dscheckpoint::aio
