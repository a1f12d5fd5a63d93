// The faults that the sweep injects, and the hook that injects one of them at one point.
#pragma once

#include "support/watched_os.hpp"

#include <set>

namespace dscheckpoint::testing {

struct Injury {
  std::string name;
  Fate fate;
  std::set<Call> calls; // those that can end this way; empty means all
  // Codes with one Cause take one path through the library, so they share the runs: 0 and 1 mark
  // such a pair.
  std::optional<unsigned> twin = std::nullopt;

  [[nodiscard]] bool applies_to(Call call) const { return calls.empty() || calls.contains(call); }
};

const std::vector<Injury>& injuries();

enum class Duration {
  once,
  same_call, // from then on, for that kind of call: a disk that stays full
  all_calls, // from then on, for everything: a disk that is gone
};

// Calls are numbered within their kind, as threads shuffle the kinds from run to run.
struct Point {
  Call call;
  unsigned index;
};

class Injector {
public:
  Injector() = default; // only counts
  Injector(const Injury& injury, Point point, Duration duration)
      : injury_(&injury), point_(point), duration_(duration) {}

  Fate decide(const Event& event);

  // To be read once the run is over.
  std::map<Call, unsigned> counts;
  std::vector<Event> hits;
  // Publishing is the first rename to a name without an id, and counts as after itself.
  bool hit_before_publishing = false;
  bool hit_after_publishing = false;

private:
  const Injury* injury_ = nullptr;
  Point point_{};
  Duration duration_ = Duration::once;
  std::mutex mutex_;
  bool published_ = false;
};

} // namespace dscheckpoint::testing
