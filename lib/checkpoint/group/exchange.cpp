#include "checkpoint/group/exchange.hpp"

#include "checkpoint/group/coordinator.hpp"

namespace dscheckpoint::checkpoint {
namespace {

std::string lead_exchange(Coordinator& coordinator, const Group::Work& work,
                          const Combine& combine) {
  try {
    coordinator.broadcast({});
    std::vector<std::string> results{work()};
    coordinator.gather([&](const format::Note& note) { results.push_back(note.body); });
    std::string outcome = combine(std::move(results));
    coordinator.prepare_outcome(outcome);
    coordinator.conclude();
    return outcome;
  } catch (...) {
    coordinator.abort(std::current_exception());
    coordinator.await_readers();
    throw;
  }
}

} // namespace

std::string exchange(const CallId& call, const Group::Work& work, const Combine& combine,
                     const IoOptions& options) {
  aio::Context context(options);
  const auto coordinator = make_coordinator(context, call, "gather");
  std::string outcome;
  coordinator->attend([&] {
    if (call.rank == 0) {
      outcome = lead_exchange(*coordinator, work, combine);
      return;
    }
    std::string result = work();
    coordinator->await_broadcast();
    coordinator->report(std::move(result), {});
    outcome = coordinator->await_outcome();
  });
  return outcome;
}

bool is_awaited(const CallId& call, const IoOptions& options) {
  aio::Context context(options);
  return !call.is_alone() && make_board(context, call)->is_in_use();
}

} // namespace dscheckpoint::checkpoint
