#include "checkpoint/group/exchange.hpp"

#include "base/failure.hpp"

namespace dscheckpoint::checkpoint {
namespace {

std::string lead_exchange(Coordinator& coordinator, const Group::Work& work,
                          const Combine& combine) {
  try {
    coordinator.broadcast({});
    const std::string joined = collect_results(coordinator, work ? work() : "");
    std::string outcome = combine ? combine(split_results(joined)) : "";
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

// Each result is a line with its size, and then its bytes.
std::string join_results(const std::vector<std::string>& results) {
  std::string joined;
  for (const std::string& result : results) joined += text("{}\n{}", result.size(), result);
  return joined;
}

std::string collect_results(Coordinator& coordinator, const std::string& own) {
  std::string joined = join_results({own});
  coordinator.gather([&](const format::Note& note) { joined += note.body; });
  return joined;
}

std::vector<std::string> split_results(std::string_view joined) {
  std::vector<std::string> results;
  while (!joined.empty()) {
    const std::uint64_t size = json::Document(format::take_line(joined)).root().whole();
    joined.remove_prefix(results.emplace_back(joined.substr(0, size)).size());
  }
  return results;
}

std::string exchange(Coordinator& coordinator, const CallId& call, const Group::Work& work,
                     const Combine& combine) {
  if (call.rank == 0) return lead_exchange(coordinator, work, combine);
  const std::string result = work ? work() : "";
  if (!coordinator.await_broadcast().empty()) refuse("rank 0 is not waiting, as this rank is");
  coordinator.report(collect_results(coordinator, result), {});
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
