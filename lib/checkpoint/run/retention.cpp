#include "checkpoint/run/retention.hpp"

#include "base/text.hpp"
#include "checkpoint/read/verify.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace dscheckpoint::checkpoint {

std::vector<const Step*> by_metric(std::vector<const Step*> steps, bool higher_is_better) {
  std::erase_if(steps, [](const Step* step) { return !step->metric || std::isnan(*step->metric); });
  std::ranges::stable_sort(steps, {}, [&](const Step* step) {
    return higher_is_better ? -*step->metric : *step->metric;
  });
  return steps;
}

Division divide_steps(const StepCache& cache, const Rules& rules, const IsSound& is_sound) {
  const std::size_t most_relied_on = cache.folder().root().is_local() ? 8 : 1;
  std::vector<const Step*> steps = cache.steps();
  std::erase_if(steps, [&](const Step* step) { return !is_sound(*step); });
  Division division;
  std::set<std::uint64_t> best;
  for (const Step* step :
       by_metric(rules.keep_best == 0 ? decltype(steps)() : steps, rules.higher_is_better)) {
    if (best.size() == rules.keep_best) break;
    if (best.size() < most_relied_on) division.relied_on.push_back(step->step);
    best.insert(step->step);
  }
  std::uint64_t keep_last = rules.keep_last;
  const auto pinned =
      std::ranges::find_if(steps, [&](const Step* step) { return step->step == rules.pinned; });
  if (pinned != steps.end()) {
    best.insert((*pinned)->step);
    if (keep_last > 1 && std::cmp_greater(steps.end() - pinned, keep_last)) --keep_last;
  }
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const std::uint64_t step = steps[i]->step;
    const std::size_t age = steps.size() - i;
    const bool recent = keep_last == 0 || age <= keep_last;
    const bool milestone = rules.keep_every != 0 && step % rules.keep_every == 0;
    (recent || milestone || best.contains(step) ? division.kept : division.surplus).push_back(step);
    if (recent && age <= most_relied_on) division.relied_on.push_back(step);
  }
  return division;
}

std::vector<std::uint64_t> find_surplus(aio::Context& context, StepCache& cache, const Rules& rules,
                                        const IsSound& is_sound) {
  while (true) {
    const Division division = divide_steps(cache, rules, is_sound);
    if (division.surplus.empty()) return {};
    bool looked = false;
    for (const auto* steps : {&division.relied_on, &division.surplus}) {
      for (const std::uint64_t step : *steps) looked = cache.refresh(context, step) || looked;
    }
    if (!looked) return division.surplus;
  }
}

void check_survivor(aio::Context& context, const Step& latest, std::string_view outcome) {
  if (latest.plain) return; // it has no checksums
  std::vector<Fault> faults =
      verify_stored(context, store::open_stored(context, latest.place())).report.faults;
  if (faults.empty()) return;
  faults.front().advice = text("{}. Repair the latest step, or move it away", outcome);
  throw Error(std::move(faults));
}

} // namespace dscheckpoint::checkpoint
