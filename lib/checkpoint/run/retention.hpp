// Which steps the rules of retention keep.
#pragma once

#include "checkpoint/run/step_cache.hpp"

namespace dscheckpoint::checkpoint {

using IsSound = std::function<bool(const Step&)>; // only such steps count

struct Division {
  std::vector<std::uint64_t> kept; // from the oldest save to the latest, as is `surplus`
  std::vector<std::uint64_t> surplus;
  std::vector<std::uint64_t> relied_on; // the latest and the best few
};

Division divide_steps(const StepCache& cache, const Retention& rules, const IsSound& is_sound);

// The steps that no rule keeps. The cache may be out of date, so those steps are read again, and so
// are the latest and the best few: nothing is deleted in favour of a step that is gone or damaged.
std::vector<std::uint64_t> find_surplus(aio::Context& context, StepCache& cache,
                                        const Retention& rules, const IsSound& is_sound);

} // namespace dscheckpoint::checkpoint
