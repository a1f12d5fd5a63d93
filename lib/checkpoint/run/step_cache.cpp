#include "checkpoint/run/step_cache.hpp"

#include "base/text.hpp"
#include "checkpoint/run/step_index.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {

void StepCache::update(aio::Context& context, RunFolder::Names names, std::uint64_t step,
                       const store::Spared& spared) {
  // In a bucket, each examination takes several requests.
  const std::size_t steps_per_update = folder_.root().is_local() ? 24 : 0;
  if (names.indexes != names_.indexes) {
    for (auto& [number, hint] : read_index(context, folder_, names)) {
      indexed_.insert(number);
      entries_[number] = {std::move(hint), round_};
    }
  }
  expire();
  names_ = std::move(names);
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
  knows_order_ = settled.size() <= steps_per_update && names_.asides.empty();
  if (settled.size() > steps_per_update) {
    std::ranges::nth_element(settled,
                             settled.begin() + static_cast<std::ptrdiff_t>(steps_per_update));
    settled.resize(steps_per_update);
  }
  for (const auto& [round, number] : settled) due.push_back(number);

  store::Collection collection{.spared = spared};
  // An adapter's ranks may be exchanging messages in the folder outside any save, so those stay.
  if (!folder_.naming().is_frameworks()) folder_.collect_leftovers(context, names_, collection);
  for (const std::uint64_t number : due) {
    refresh(context, number);
    const Step* found = find(number);
    if (found == nullptr) continue;
    if (found->status != StepStatus::unreadable && !found->plain) {
      store::commits(context, found->place())->collect_saves(collection);
    }
    // A step without a readable manifest, such as a running save, has an unknown sequence number.
    const bool may_have_place = found->fault || found->status == StepStatus::in_progress;
    if (may_have_place && !found->has_manifest() && !found->plain) knows_order_ = false;
  }
}

void StepCache::before_writing(aio::Context& context, std::uint64_t step) {
  if (!indexed_.contains(step)) return;
  remove_index(context, folder_, names_);
  indexed_.clear();
}

void StepCache::store_index(aio::Context& context) {
  if (folder_.root().is_local()) return;
  const std::vector<const Step*> all = steps();
  for (const Step* step : all) indexed_.insert(step->step);
  store::tidying(context, [&] { write_index(context, folder_, names_, all); });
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
