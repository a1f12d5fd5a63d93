// Choosing the step to resume from, and saying which ones are passed over.
#pragma once

#include "checkpoint/run/run_folder.hpp"

namespace dscheckpoint::checkpoint {

using Warn = std::function<void(const std::string&)>;

bool is_damage(const Error& error); // such that an earlier step may serve in place of this one

// The steps of a run, the latest first. Each one that next() gives is then accepted or rejected.
class Candidates {
public:
  // With a mirror, they are the steps of both places, and either may be absent.
  Candidates(aio::Context& context, aio::Path root, Warn warn, aio::Path mirror = {})
      : context_(context), folder_(std::move(root)), mirror_(std::move(mirror)),
        warn_(std::move(warn)) {}

  // The next complete one. After the last: null if none was ever committed, and else it throws.
  const Step* next();
  void accept();
  // If a writer has replaced or deleted the step, that explains the error, and the run is listed
  // again. Else damage is passed over and any other error is thrown. Returns whether it is damaged.
  bool reject(const Error& error);
  [[nodiscard]] std::uint64_t highest_sequence() const { return highest_sequence_; }

private:
  void list();
  void add_mirrored();
  void pass_over(const Step& step, const std::optional<Fault>& fault);

  aio::Context& context_;
  RunFolder folder_;
  RunFolder mirror_;
  Warn warn_;
  bool listed_ = false;
  unsigned listing_count_ = 0;
  std::vector<Step> steps_; // those that are left
  std::vector<Fault> faults_;
  std::optional<Step> unreadable_; // the highest such step that was passed over
  std::optional<Fault> mirror_failure_;
  std::uint64_t highest_sequence_ = 0;
  // By path and version, so that nothing is tried or told twice when the run is listed again.
  std::map<std::pair<aio::Path, std::string>, std::optional<Fault>> passed_over_;
};

// A Reader for a step. If the step has been deleted since it was listed, that is `incomplete`.
Reader open_step(const aio::Path& path, const IoOptions& options);

} // namespace dscheckpoint::checkpoint
