#include "aio/worker_group.hpp"

#include "aio/threads.hpp"

#include <chrono>
#include <condition_variable>
#include <thread>

namespace dscheckpoint::aio {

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
  } catch (...) {
    stopping_ = true;
    const std::lock_guard lock(mutex_);
    if (!foreign_) foreign_ = std::current_exception();
  }
}

void WorkerGroup::report() {
  if (!stopping_) guarded([&] { context_.report({phase_, bytes_done_, bytes_total_}); });
}

void WorkerGroup::run(unsigned workers, const std::function<void(unsigned)>& work) {
  std::condition_variable worker_ended;
  std::size_t ended = 0;
  std::vector<std::thread> threads;
  threads.reserve(workers);
  report();
  for (unsigned worker = 0; worker < workers && !stopping_; ++worker) {
    guarded([&] {
      threads.push_back(start_thread([&, worker] {
        guarded([&] { work(worker); });
        const std::lock_guard lock(mutex_);
        ++ended;
        worker_ended.notify_one();
      }));
    });
  }
  constexpr std::chrono::milliseconds report_interval(50);
  std::unique_lock lock(mutex_);
  while (!worker_ended.wait_for(lock, report_interval, [&] { return ended == threads.size(); })) {
    lock.unlock();
    report();
    lock.lock();
  }
  lock.unlock();
  for (std::thread& thread : threads) thread.join();
  report();
  if (foreign_) std::rethrow_exception(foreign_);
  if (!faults_.empty()) throw Error(std::move(faults_));
}

} // namespace dscheckpoint::aio
