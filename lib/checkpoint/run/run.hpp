// A Run is the state of one launch that saves steps to a run folder. Before each save it takes the
// folder over, frees the step's name and chooses the step's RunRecord. After each commit it queues
// the step for the mirror and applies retention. The Manager and the framework adapters are both
// built on it. docs/runs.md has the rules, and docs/glossary.md the terms.
#pragma once

#include "checkpoint/run/mirror.hpp"
#include "checkpoint/run/resume.hpp"
#include "checkpoint/run/uploader.hpp"
#include "checkpoint/save/save.hpp"

#include <list>
#include <mutex>

namespace dscheckpoint::checkpoint {

// Throws ErrorKind::usage for invalid options. Otherwise returns them with the mirror's path
// resolved and a default for `on_warning`.
ManagerOptions checked_options(const aio::Path& root, ManagerOptions options);

// Threads may share a Run. In a group, only rank 0 may call the functions that read or write the
// folder. Saves may overlap, as when a signal handler saves in the middle of a blocking save.
class Run : public std::enable_shared_from_this<Run> {
public:
  struct Save {
    std::uint64_t step;
    std::optional<double> metric;
    bool overlapped = false; // another save of the same step is under way
  };

  Run(RunFolder folder, ManagerOptions options);

  // Callers may use only its paths, because a RunFolder is not thread-safe.
  [[nodiscard]] const RunFolder& folder() const { return folder_; }
  [[nodiscard]] const ManagerOptions& options() const { return options_; }

  // Records damage that a read has found and a listing cannot see. Retention then ignores the step.
  void note_damaged(const Step& step);
  // Forgets that damage, because a sound copy has replaced the step.
  void note_replaced(std::uint64_t step);
  // Begins a new launch, whose saves descend from `step`. `found` has just accepted that step.
  void note_resumed(const Step& step, const Candidates& found);
  // Declares that the caller knows what it has resumed, so the first save does not guess its parent
  // from the step numbers. `is_fresh` means that the caller has loaded no checkpoint at all. A run
  // with a mirror is taken over now, so that a refusal comes before any training.
  void start(aio::Context& context, bool is_fresh);
  // Takes the folder and the mirror over now, as the first save otherwise would, and throws if the
  // mirror holds another run. Does nothing without a mirror, or once the launch has resumed.
  void claim(aio::Context& context, const store::Spared& spared);

  // Returns hooks through which a Save calls the next four functions. Call it on the thread that
  // should receive the mirror's warnings.
  Duties begin_save(std::uint64_t step, std::optional<double> metric);
  // Takes the folder over, frees the step's name, and sets `run`, `overwrite` and `base` in
  // `settings`. Throws ErrorKind::exists if another launch has taken the run over since this one
  // did.
  void prepare(aio::Context& context, const std::shared_ptr<Save>& save, SaveOptions& settings,
               const store::Spared& spared);
  void note_committed(aio::Context& context, const Save& save, std::optional<std::uint64_t> pinned);
  void send_to_mirror(std::uint64_t step);
  // Deletes the ancestors that no retention rule keeps, and prunes the older ones of the rest. A
  // failure is only a warning, because the next save tries again.
  void delete_surplus(aio::Context& context);

  // The sound steps in the folder that belong to this launch's lineage.
  [[nodiscard]] std::vector<std::uint64_t> ancestors();
  [[nodiscard]] bool descends_from(const Step& step);
  // Whether the folder of `step` holds a step of this run outside the launch's lineage. Returns
  // false if the lineage is unknown, as after a resume from some other folder.
  [[nodiscard]] bool holds_another_lineage(aio::Context& context, std::uint64_t step);
  // Null without a mirror, and on every rank but 0.
  [[nodiscard]] Uploader* uploader() const { return uploader_.get(); }
  // Null without a mirror, or without a group.
  [[nodiscard]] UploadTeam* team() const { return team_.get(); }
  // Passes the uploader's warnings to `on_warning`, on this thread.
  void tell_of_mirror() const;
  // On rank 0 it waits for all uploads, and on another rank for its own share of them.
  void wait_for_mirror();
  void stop_mirror() const; // cancels the uploads, until the next save or wait

private:
  void enter(aio::Context& context, std::uint64_t step, const store::Spared& spared);
  void check_writer();
  void take_over_mirror(aio::Context& context);
  void find_lineage(aio::Context& context, std::uint64_t first_step);
  void warn_of_passed_steps(aio::Context& context, std::uint64_t step);
  void delete_surplus_locked(aio::Context& context);
  std::vector<Step> steps_to_prune(aio::Context& context);
  void prune_aged(aio::Context& context);
  [[nodiscard]] bool is_sound(const Step& step) const;

  const RunFolder folder_;
  const ManagerOptions options_;
  std::shared_ptr<UploadTeam> team_;
  std::shared_ptr<Mirror> mirror_;
  std::shared_ptr<Uploader> uploader_;

  std::mutex mutex_; // guards all members below; no callback runs while it is held
  StepCache cache_;
  WriterMark mark_;
  Launch launch_;
  bool knows_parent_ = false; // if false, the first save calls find_lineage()
  bool is_fresh_ = false;     // see start()
  bool has_sent_ = false;     // send_to_mirror() has been called in this launch
  // The run IDs that enter() marks the folder with, in case it is new or has been emptied.
  // Afterwards there is exactly one ID, which new steps record.
  std::set<std::string> known_ids_;
  std::uint64_t last_sequence_ = 0;
  std::optional<std::uint64_t> last_prepared_;
  std::optional<std::uint64_t> last_committed_;
  std::list<std::weak_ptr<Save>> unfinished_;
  std::set<std::uint64_t> found_damaged_;
  std::set<std::uint64_t> unprunable_; // the sequence numbers of steps that have nothing to drop
  aio::Path last_pruned_;
  bool told_of_pattern_ = false;
};

} // namespace dscheckpoint::checkpoint
