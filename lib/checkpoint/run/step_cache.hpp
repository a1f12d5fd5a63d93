// A writer's cache of the steps in a run folder, so that a save need not examine every step again.
// Threads must not share it.
#pragma once

#include "checkpoint/run/run_folder.hpp"

namespace dscheckpoint::checkpoint {

class StepCache {
public:
  explicit StepCache(RunFolder folder) : folder_(std::move(folder)) {}

  // Call it before `step` is written. It examines that step, all that are new or not complete, and
  // 24 of the others in rotation, or none in a bucket. It also removes what killed saves have left
  // in them.
  void update(aio::Context& context, RunFolder::Names names, std::uint64_t step,
              const store::Spared& spared);
  // Whether the last update() read the sequence number of every step.
  [[nodiscard]] bool knows_order() const { return knows_order_; }
  // Removes the folder's index if it may list `step`, which is about to change.
  void before_writing(aio::Context& context, std::uint64_t step);
  void store_index(aio::Context& context); // a failure is a warning

  void expire() { ++round_; } // the next refresh() of any step examines it again
  // Examines a step, unless that was already done since expire(). Returns whether it did so now.
  bool refresh(aio::Context& context, std::uint64_t step);
  void forget(std::uint64_t step) { entries_.erase(step); }

  [[nodiscard]] const RunFolder& folder() const { return folder_; }
  [[nodiscard]] const std::set<std::string>& run_ids() const { return names_.run_ids; }
  [[nodiscard]] const Step* find(std::uint64_t step) const;
  [[nodiscard]] std::vector<const Step*> steps() const; // from the oldest save to the latest

private:
  struct Entry {
    std::optional<Step> step; // none for a name that is no step
    std::uint64_t round = 0;  // of its last examination or hint; 0 for never
  };

  RunFolder folder_;
  RunFolder::Names names_;
  std::map<std::uint64_t, Entry> entries_;
  std::set<std::uint64_t> indexed_; // the steps that an index in the folder may have
  std::uint64_t round_ = 1;
  bool knows_order_ = true;
};

} // namespace dscheckpoint::checkpoint
