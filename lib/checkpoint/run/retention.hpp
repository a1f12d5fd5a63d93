// Which steps the rules of retention keep.
#pragma once

#include "checkpoint/run/step_cache.hpp"

namespace dscheckpoint::checkpoint {

using IsSound = std::function<bool(const Step&)>; // retention ignores all other steps

struct Rules : Retention {
  // The step that a Trainer regards as its best. It is always kept, and counts towards `keep_last`
  // unless that is 1.
  std::optional<std::uint64_t> pinned;
};

// Sorts the steps by metric, the best first. Ties keep their order, and steps without a metric are
// dropped.
std::vector<const Step*> by_metric(std::vector<const Step*> steps, bool higher_is_better);

struct Division {
  std::vector<std::uint64_t> kept; // from the oldest save to the latest, as is `surplus`
  std::vector<std::uint64_t> surplus;
  std::vector<std::uint64_t> relied_on; // the 8 latest and best of `kept`; in a bucket, 1 of each
};

Division divide_steps(const StepCache& cache, const Rules& rules, const IsSound& is_sound);

// Returns the steps that no rule keeps. The cache may be out of date, so those steps are examined
// again, as are the few latest and best. Nothing is thus deleted in favour of a step that is gone
// or damaged.
std::vector<std::uint64_t> find_surplus(aio::Context& context, StepCache& cache, const Rules& rules,
                                        const IsSound& is_sound);

// Reads all of the latest step, and throws if it is damaged. Call it before removing what a resume
// could otherwise fall back on. `outcome` starts the advice.
void check_survivor(aio::Context& context, const Step& latest, std::string_view outcome);

} // namespace dscheckpoint::checkpoint
