#include "checkpoint/group/exchange.hpp"

#include "base/failure.hpp"

namespace dscheckpoint::checkpoint {
namespace {

std::string lead_exchange(Coordinator& coordinator, const Group::Work& work,
                          const Combine& combine) {
  try {
    coordinator.broadcast({});
    std::vector<std::string> results{work ? work() : ""};
    coordinator.gather([&](const format::Note& note) { results.push_back(note.body); });
    std::string outcome = combine ? combine(std::move(results)) : "";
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

std::string exchange(Coordinator& coordinator, const CallId& call, const Group::Work& work,
                     const Combine& combine) {
  if (call.rank == 0) return lead_exchange(coordinator, work, combine);
  std::string result = work ? work() : "";
  if (!coordinator.await_broadcast().empty()) refuse("rank 0 is not waiting, as this rank is");
  coordinator.report(std::move(result), {});
  return coordinator.await_outcome();
}

std::string exchange(const CallId& call, const Group::Work& work, const Combine& combine,
                     const IoOptions& options) {
  aio::Context context(options);
  const auto coordinator = make_coordinator(context, call, "gather");
  std::string outcome;
  coordinator->attend([&] { outcome = exchange(*coordinator, call, work, combine); });
  return outcome;
}

bool is_awaited(const CallId& call, const IoOptions& options) {
  aio::Context context(options);
  return !call.is_alone() && make_board(context, call)->is_in_use();
}

} // namespace dscheckpoint::checkpoint
