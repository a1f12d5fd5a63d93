// Choosing the step to resume from, and saying which ones are passed over.
#pragma once

#include "checkpoint/run/run_folder.hpp"

namespace dscheckpoint::checkpoint {

using Warn = std::function<void(const std::string&)>;

// Which step a resume asks for. By default it is the latest that works.
struct StepChoice {
  std::optional<std::uint64_t> step;
  bool from_mirror = false; // where the folder has another save of `step`
  bool best = false;
  bool higher_is_better = false;
  bool tries_damaged = false; // the caller can repair a step, or can use a part of one

  [[nodiscard]] bool is_latest() const { return !step && !best; }
};

// The steps of a run, the latest first. Each one that next() gives is then accepted or rejected.
class Candidates {
public:
  // With a mirror, they are the steps of both places, and either may be absent.
  Candidates(aio::Context& context, RunFolder folder, Warn warn, aio::Path mirror = {},
             const StepChoice& wanted = {})
      : context_(context), folder_(std::move(folder)), mirror_(std::move(mirror), folder_.naming()),
        warn_(std::move(warn)), wanted_(wanted) {}

  // The next complete one. After the last: null if none was ever committed, and else it throws. It
  // also throws if the mirror holds another run, or the two places have forked.
  const Step* next();
  void accept();
  // If a writer has replaced or deleted the step, that explains the error, and the run is listed
  // again. Else damage is passed over and any other error is thrown. Returns whether it is damaged.
  bool reject(const Error& error);

  [[nodiscard]] std::uint64_t highest_sequence() const { return highest_sequence_; }
  // After accept(): the mirror's latest step among the accepted one and its ancestors.
  [[nodiscard]] std::optional<std::uint64_t> mirrored_step() const;
  [[nodiscard]] const std::set<std::string>& mirrors_marks() const { return mirrors_marks_; }

private:
  void list();
  std::vector<Step> list_place(const RunFolder& place);
  std::vector<Step> list_mirror();
  void check_same_run(const std::vector<Step>& mirrored) const;
  void keep_wanted();
  bool confirm_hint(Step& step);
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
  std::vector<Step> steps_; // those that are left
  std::vector<Fault> faults_;
  std::optional<Step> unreadable_; // the highest such step that was passed over
  std::optional<Fault> mirror_failure_;
  std::set<std::string> mirrors_marks_;
  std::uint64_t highest_sequence_ = 0;
  // By path and version, so that nothing is tried or told twice when the run is listed again.
  std::map<std::pair<aio::Path, std::string>, std::optional<Fault>> passed_over_;
};

// A Reader for a step. If the step has been deleted since it was listed, that is `incomplete`.
Reader open_step(const aio::Path& path, const IoOptions& options);

} // namespace dscheckpoint::checkpoint
