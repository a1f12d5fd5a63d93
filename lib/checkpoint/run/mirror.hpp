// A run's mirror: taking it over, copying steps to it, and applying retention there. The Uploader
// decides when each step is copied.
#pragma once

#include "checkpoint/run/retention.hpp"
#include "checkpoint/run/upload_team.hpp"
#include "checkpoint/run/writer_mark.hpp"

#include <mutex>

namespace dscheckpoint::checkpoint {

// What a Mirror needs to know of the launch that saves to the run folder.
struct Launch {
  std::string id;
  Lineage lineage;            // of its last save, or of the step that it resumed
  bool resumed = false;       // from a step of this run
  std::string folder_mark;    // its writer mark in the run folder; empty until it writes there
  bool has_committed = false; // the mirror deletes nothing before that
  std::optional<std::uint64_t> pinned; // see Rules
};

// Only one thread at a time may call upload(). Any thread may call the other functions.
class Mirror {
public:
  Mirror(const RunFolder& folder, const ManagerOptions& options, std::shared_ptr<UploadTeam> team);

  [[nodiscard]] const Rules& rules() const { return rules_; }
  void follow(Launch launch);
  // Makes the launch the mirror's writer now, as its first upload otherwise would. Throws if the
  // mirror holds steps of another run, or is the run's own folder.
  void take_over(aio::Context& context);
  // Throws if an upload has found that another launch now has the mirror. It sends no request.
  void throw_if_taken_over();

  void upload(aio::Context& context, std::uint64_t step);
  // Names steps of earlier launches. If the mirror lists one as complete, upload() does not verify
  // that copy.
  void note_earlier(const std::vector<std::uint64_t>& steps);
  void note_saved(std::uint64_t step);
  void note_damaged(std::uint64_t step);

private:
  RunFolder::Names claim(aio::Context& context, const Launch& launch);
  [[nodiscard]] bool has_committed_step(aio::Context& context, const RunFolder::Names& names,
                                        const std::function<bool(const Step&)>& counts) const;
  void share_marks(aio::Context& context, RunFolder::Names& names, const Launch& launch);
  void yield_to_rival(aio::Context& context, const RunFolder::Names& names,
                      std::optional<std::uint64_t> uploaded);
  void end_contest(aio::Context& context, const Launch& launch, std::uint64_t uploaded);
  void check_writer(const RunFolder::Names& names);
  void note_takeover(const Error& error);
  [[nodiscard]] std::set<std::string> own_run_ids(aio::Context& context) const;
  void rotate(aio::Context& context, std::uint64_t uploaded);
  Launch current_launch();
  bool is_damaged(std::uint64_t step);
  bool is_earlier(std::uint64_t step);

  const RunFolder from_; // the run folder; only for paths and listings
  const RunFolder to_;   // the mirror, likewise
  Rules rules_;
  const bool verify_;
  const std::shared_ptr<UploadTeam> team_; // null without a group
  StepCache cache_;

  std::mutex claim_mutex_; // guards the next two, and is held while requests are sent
  WriterMark mark_;
  // The mirror had no step when this launch came, so a job of another run may be starting on it
  // too. The run that commits a step first gets the mirror.
  bool is_contested_ = false;

  std::mutex mutex_; // guards all members below
  Launch launch_;
  std::optional<Error> takeover_;
  std::set<std::uint64_t> earlier_;
  std::set<std::uint64_t> found_damaged_;
};

} // namespace dscheckpoint::checkpoint
