// Choosing the step to resume from, and warning of each step that is passed over.
#pragma once

#include "checkpoint/run/run_folder.hpp"

namespace dscheckpoint::checkpoint {

using Warn = std::function<void(const std::string&)>;

// Which step a resume asks for. By default that is the latest one that loads.
struct StepChoice {
  std::optional<std::uint64_t> step;
  bool from_mirror = false; // prefer the mirror, if the two hold different saves of `step`
  bool best = false;
  bool higher_is_better = false;
  bool tries_damaged = false; // the caller can repair a step, or can use a part of one
  bool takes_pruned = false;
  bool only_reads = false; // no launch will go on from the step, so it gets no resume mark

  [[nodiscard]] bool is_latest() const { return !step && !best; }
};

// Offers the steps of a run for a resume, the latest first. The caller tries to load each step that
// next() returns, and then calls accept() or reject().
class Candidates {
public:
  // With a `mirror`, the steps of both places are offered, and either place may be absent.
  Candidates(aio::Context& context, RunFolder folder, Warn warn, aio::Path mirror = {},
             const StepChoice& wanted = {})
      : context_(context), folder_(std::move(folder)),
        mirror_(store::Place(std::move(mirror)), folder_.naming()), warn_(std::move(warn)),
        wanted_(wanted) {}

  // Returns the next step to try. When none is left, it returns null if no step was ever committed,
  // and otherwise throws. It also throws if the mirror holds another run, or the two places have
  // forked.
  const Step* next();
  void accept();
  // Reports that the step did not load. If a writer has replaced or deleted the step meanwhile, the
  // run is listed again. Otherwise a damaged step is passed over, and any other error is thrown
  // unless the step has a second copy. Returns whether the step is damaged.
  bool reject(const Error& error);

  [[nodiscard]] std::uint64_t highest_sequence() const { return highest_sequence_; }
  // After accept(), returns the mirror's latest step among the accepted step and its ancestors.
  [[nodiscard]] std::optional<std::uint64_t> mirrored_step() const;
  [[nodiscard]] const std::set<std::string>& mirrors_marks() const { return mirrors_marks_; }

private:
  void list();
  std::vector<Step> list_place(const RunFolder& place);
  std::vector<Step> list_mirror();
  void check_same_run(const std::vector<Step>& mirrored) const;
  void keep_wanted();
  bool confirm_hint(Step& step);
  void prefer_ancestors();
  void throw_unless_new();
  void pass_over(const Step& step, const std::optional<Fault>& fault);

  aio::Context& context_;
  RunFolder folder_;
  RunFolder mirror_;
  Warn warn_;
  StepChoice wanted_;
  bool listed_ = false;
  bool use_index_ = true;
  unsigned listing_count_ = 0;
  std::vector<Step> steps_; // not tried yet; the next one is last
  std::vector<Fault> faults_;
  std::optional<Step> unreadable_; // the highest unreadable step that was passed over
  Lineage passed_lineage_;         // of the step that has just been passed over
  std::optional<Fault> mirror_failure_;
  std::set<std::string> mirrors_marks_;
  std::uint64_t highest_sequence_ = 0;
  // Keyed by path and version, so that a new listing repeats neither an attempt nor a warning.
  std::map<std::pair<aio::Path, std::string>, std::optional<Fault>> passed_over_;
};

// Why a step that has lost these values cannot be resumed.
Fault pruned_fault(const aio::Path& path, const std::vector<std::string>& pruned);

// Opens a step. Throws ErrorKind::incomplete if it has been deleted since it was listed.
Reader open_step(const aio::Path& path, const IoOptions& options);

} // namespace dscheckpoint::checkpoint
