// Which steps the rules of retention keep.
#pragma once

#include "checkpoint/run/step_cache.hpp"

namespace dscheckpoint::checkpoint {

using IsSound = std::function<bool(const Step&)>; // only such steps count

struct Rules : Retention {
  // The step that a Trainer holds to be its best. It stays, and takes one of the places of
  // `keep_last` unless there is only one.
  std::optional<std::uint64_t> pinned;
};

// The best first, and of equal ones the oldest. Steps without a metric are left out.
std::vector<const Step*> by_metric(std::vector<const Step*> steps, bool higher_is_better);

struct Division {
  std::vector<std::uint64_t> kept; // from the oldest save to the latest, as is `surplus`
  std::vector<std::uint64_t> surplus;
  std::vector<std::uint64_t> relied_on; // the latest and the best few
};

Division divide_steps(const StepCache& cache, const Rules& rules, const IsSound& is_sound);

// The steps that no rule keeps. The cache may be out of date, so those steps are read again, and so
// are the latest and the best few: nothing is deleted in favour of a step that is gone or damaged.
std::vector<std::uint64_t> find_surplus(aio::Context& context, StepCache& cache, const Rules& rules,
                                        const IsSound& is_sound);

} // namespace dscheckpoint::checkpoint
