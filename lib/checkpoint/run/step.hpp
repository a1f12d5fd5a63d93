// One step of a run, and the functions that compare steps and their lineages. Each save has a
// sequence number, which grows in the order of saving, and the ID of its launch. A lineage lists
// ranges of sequence numbers by launch.
#pragma once

#include "dscheckpoint/manager.hpp"
#include "store/place.hpp"

namespace dscheckpoint::checkpoint {

// A step and its ancestors, as in RunRecord::lineage. Here, though, an empty list has no steps.
using Lineage = std::vector<LaunchSpan>;

struct Step : StepInfo {
  bool of_this_run = false; // like `owned`, but also true for a link to the step
  std::string version;      // changes with any commit, deletion or new save
  std::string run_id;       // empty if it has no run record
  std::string launch;
  Lineage lineage;
  std::optional<bool> higher_is_better;
  bool in_mirror = false;
  bool is_aside = false; // its name is _superseded-K-NAME
  bool is_hint = false;  // read from the run's index, so `lineage` is empty

  [[nodiscard]] store::Place place() const { return store::Place(path); }
  [[nodiscard]] bool has_manifest() const { return !created.empty(); }
  [[nodiscard]] bool is_own_and_complete() const {
    return of_this_run && status == StepStatus::complete;
  }
};

// Whether the error shows that a step is damaged or incomplete, so that an earlier step may serve.
// Any other error, such as a failed request, says nothing against the step.
bool is_damage(const Error& error);

// Whether `one` was saved before `other`. Checkpoints that were copied in sort first. A step
// without a readable manifest sorts last, so that a resume meets it and warns.
bool saved_before(const Step& one, const Step& other);
bool is_same_save(const Step& one, const Step& other); // true for a step and its mirrored copy

bool is_in(const Lineage& lineage, const Step& step);
// Returns `earlier` with one more save, which `launch` has made with this sequence number.
Lineage extended(Lineage earlier, const std::string& launch, std::uint64_t sequence);

// Whether neither step descends from the other, and both branches were being trained at the same
// time. A launch that goes back to an earlier step after the other launch has ended is no fork.
bool have_forked(const Step& one, const Step& other);

} // namespace dscheckpoint::checkpoint
