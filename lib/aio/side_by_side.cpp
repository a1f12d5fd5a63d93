#include "aio/side_by_side.hpp"

#include "base/numbers.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace dscheckpoint::aio {

void side_by_side(std::size_t count, const std::function<void(std::size_t)>& work,
                  std::size_t per_thread) {
  constexpr std::uint64_t most_threads = 16;
  std::atomic<std::size_t> next{0};
  const auto serve = [&] {
    try {
      for (std::size_t index = next++; index < count; index = next++) work(index);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> helpers;
  try {
    while (helpers.size() + 1 < std::min(divide_up(count, per_thread), most_threads)) {
      helpers.push_back(std::async(std::launch::async, serve));
    }
  } catch (const std::system_error&) {} // the process may start no more threads
  serve();
  for (std::future<void>& helper : helpers) helper.get();
}

} // namespace dscheckpoint::aio
