// One step of a run, and which steps it descends from. docs/runs.md explains the terms.
#pragma once

#include "dscheckpoint/manager.hpp"

namespace dscheckpoint::checkpoint {

// A step and its ancestors, as in RunRecord::lineage, but empty only if there are none.
using Lineage = std::vector<LaunchSpan>;

struct Step : StepInfo {
  bool of_this_run = false; // as `owned`, but also if it was moved elsewhere and linked back
  std::string version;      // it differs after any commit, deletion or new save in the folder
  std::string run_id;       // empty if it has no run record
  std::string launch;
  Lineage lineage;
  bool in_mirror = false;
  bool is_aside = false; // its name is _superseded-K-NAME
  bool is_hint = false;  // it is known only from the run's index, which gives no lineage

  [[nodiscard]] bool has_manifest() const { return !created.empty(); }
  [[nodiscard]] bool is_own_and_complete() const {
    return of_this_run && status == StepStatus::complete;
  }
};

// Whether the error shows that a step is damaged or incomplete, so that an earlier step may serve.
// Any other error, such as a failed request, says nothing against the step.
bool is_damage(const Error& error);

// Whether `one` was saved before `other`. Checkpoints that were copied in come first, and a step
// with nothing to give its place comes last, where it will be noticed.
bool saved_before(const Step& one, const Step& other);
bool is_same_save(const Step& one, const Step& other); // as a step and its copy in a mirror are

bool is_in(const Lineage& lineage, const Step& step);
// The lineage of the save with this sequence number in `launch`, which follows `earlier`.
Lineage extended(Lineage earlier, const std::string& launch, std::uint64_t sequence);

// Whether neither descends from the other, and both branches were being trained at the same time.
// A launch that goes back to an earlier step after the other one has ended is no fork.
bool have_forked(const Step& one, const Step& other);

} // namespace dscheckpoint::checkpoint
