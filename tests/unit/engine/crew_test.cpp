#include "aio/crew.hpp"

#include "unit/common.hpp"

#include <atomic>
#include <latch>

namespace dscheckpoint::testing {
namespace {

// Polls, because latch::wait() of GCC 12 can miss its wake-up on Windows, and then never returns.
void await(const std::latch& latch) {
  while (!latch.try_wait()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

} // namespace

TEST_CASE("a crew runs all its jobs side by side, on idle threads and on new ones", "[engine]") {
  aio::Crew crew;
  std::atomic<unsigned> done_count = 0;
  for (const unsigned count : {1U, 4U, 2U, 7U}) {
    // No job can end before all have begun, so one that had to queue would never let them end.
    const auto begun = std::make_shared<std::latch>(count);
    const auto idle = std::make_shared<std::latch>(count);
    for (unsigned job = 0; job < count; ++job) {
      crew.start(
          [&done_count, begun] {
            begun->count_down();
            await(*begun);
            ++done_count;
          },
          [idle] { idle->count_down(); });
    }
    await(*idle);
  }
  CHECK(done_count == 14);
}

TEST_CASE("a crew still serves after its threads have ended, and waits for a job", "[engine]") {
  bool is_done = false;
  {
    aio::Crew crew;
    crew.start([] {}, [] {});
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    crew.start([&] { is_done = true; }, [] {});
  }
  CHECK(is_done);
}

} // namespace dscheckpoint::testing
