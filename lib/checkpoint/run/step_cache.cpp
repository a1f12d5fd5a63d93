#include "checkpoint/run/step_cache.hpp"

#include "base/text.hpp"
#include "store/manifest.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {

std::string StepCache::update(aio::Context& context, std::uint64_t step,
                              const store::Spared& spared) {
  constexpr std::size_t steps_per_update = 24;
  expire();
  names_ = folder_.read_names(context);
  std::string run_id = folder_.claim(context, names_);
  folder_.forget_all_but(names_);
  std::erase_if(entries_, [&](const auto& entry) {
    return !std::ranges::binary_search(names_.steps, entry.first);
  });

  std::vector<std::uint64_t> due;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> settled; // the round, and the step
  for (const std::uint64_t number : names_.steps) {
    const Entry& entry = entries_[number];
    if (entry.round == 0 || number == step ||
        (entry.step && entry.step->status != StepStatus::complete)) {
      due.push_back(number);
    } else {
      settled.emplace_back(entry.round, number);
    }
  }
  knows_order_ = settled.size() <= steps_per_update;
  if (!knows_order_) {
    std::ranges::nth_element(settled, settled.begin() + steps_per_update);
    settled.resize(steps_per_update);
  }
  for (const auto& [round, number] : settled) due.push_back(number);

  store::Collection collection{.spared = spared};
  folder_.collect_leftovers(context, names_, collection);
  for (const std::uint64_t number : due) {
    refresh(context, number);
    const Step* found = find(number);
    if (found == nullptr) continue;
    if (found->status != StepStatus::unreadable) {
      store::open(context, found->path)->collect_saves(collection);
    }
    if (found->fault && !found->has_manifest()) knows_order_ = false;
  }
  return run_id;
}

bool StepCache::refresh(aio::Context& context, std::uint64_t step) {
  Entry& entry = entries_[step];
  if (entry.round == round_) return false;
  entry = {folder_.describe(context, names_, step), round_};
  if (entry.step && entry.step->status == StepStatus::unreadable) {
    context.warn(text("step {} cannot be read, and is left as it is: {}", step,
                      entry.step->fault.value().describe()));
  }
  return true;
}

const Step* StepCache::find(std::uint64_t step) const {
  const auto entry = entries_.find(step);
  return entry == entries_.end() || !entry->second.step ? nullptr : &*entry->second.step;
}

std::vector<const Step*> StepCache::steps() const {
  std::vector<const Step*> all;
  for (const auto& [number, entry] : entries_) {
    if (entry.step) all.push_back(&*entry.step);
  }
  std::ranges::sort(all,
                    [](const Step* one, const Step* other) { return saved_before(*one, *other); });
  return all;
}

} // namespace dscheckpoint::checkpoint
