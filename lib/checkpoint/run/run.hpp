// A training run as one launch saves to it: the step's place in the run before each save, and
// retention and the mirror after it. The Manager and the framework adapters are built on it.
#pragma once

#include "checkpoint/run/mirror.hpp"
#include "checkpoint/run/resume.hpp"
#include "checkpoint/run/uploader.hpp"
#include "checkpoint/save/save.hpp"

#include <list>
#include <mutex>

namespace dscheckpoint::checkpoint {

// Refuses bad options, and returns them as a Run takes them.
ManagerOptions checked_options(const aio::Path& root, ManagerOptions options);

// In a group, only rank 0 may call the functions that read or write the folder. Saves may overlap,
// as when a signal handler saves in the middle of a blocking save.
class Run : public std::enable_shared_from_this<Run> {
public:
  struct Save {
    std::uint64_t step;
    std::optional<double> metric;
    bool overlapped = false; // by another save of the same step
  };

  Run(RunFolder folder, ManagerOptions options);

  [[nodiscard]] const RunFolder& folder() const { return folder_; } // only for its paths
  [[nodiscard]] const ManagerOptions& options() const { return options_; }

  void note_damaged(const Step& step);    // by a read, where a listing cannot see it
  void note_replaced(std::uint64_t step); // by a sound copy
  // Begins a new launch, whose saves descend from the step that `found` has accepted.
  void note_resumed(const Step& step, const Candidates& found);
  // For a caller that knows what it has resumed: the launch descends from no other step, whatever
  // number it saves first. `is_fresh` says that it has resumed nothing, not even from elsewhere. A
  // run with a mirror is taken over now, so that a refusal comes before any training.
  void start(aio::Context& context, bool is_fresh);
  // Takes the folder and the mirror over now, as the first save otherwise would, and throws if the
  // mirror holds another run. Does nothing without a mirror, or once the launch has resumed.
  void claim(aio::Context& context, const store::Spared& spared);

  // The three steps below, for a save that runs them itself. Call it on the thread that is to hear
  // the warnings.
  Duties begin_save(std::uint64_t step, std::optional<double> metric);
  // Frees the step's name, and sets `run`, `overwrite` and `base`.
  void prepare(aio::Context& context, const std::shared_ptr<Save>& save, SaveOptions& settings,
               const store::Spared& spared);
  void note_committed(aio::Context& context, const Save& save, std::optional<std::uint64_t> pinned);
  void send_to_mirror(std::uint64_t step);
  // Deletes what no rule keeps. A failure is a warning, as the next save tries again.
  void delete_surplus(aio::Context& context);

  [[nodiscard]] std::vector<std::uint64_t> ancestors(); // the steps that retention may delete
  [[nodiscard]] bool descends_from(const Step& step);
  // The opposite, but false if that is not known, as after a resume from some other folder.
  [[nodiscard]] bool holds_another_lineage(aio::Context& context, std::uint64_t step);
  // Null without a mirror, and on every rank but 0.
  [[nodiscard]] Uploader* uploader() const { return uploader_.get(); }
  void tell_of_mirror() const; // on the caller's thread
  void wait_for_mirror();

private:
  void enter(aio::Context& context, std::uint64_t step, const store::Spared& spared);
  void check_writer();
  void take_over_mirror(aio::Context& context);
  void find_lineage(aio::Context& context, std::uint64_t first_step);
  void warn_of_passed_steps(aio::Context& context, std::uint64_t step);
  void delete_surplus_locked(aio::Context& context);
  [[nodiscard]] bool is_sound(const Step& step) const;

  const RunFolder folder_;
  const ManagerOptions options_;
  std::shared_ptr<Mirror> mirror_;
  std::shared_ptr<Uploader> uploader_;

  std::mutex mutex_; // for all below; no callback runs while it is held
  StepCache cache_;
  WriterMark mark_;
  Launch launch_;
  bool knows_parent_ = false; // else the first save has to find the lineage
  bool is_fresh_ = false;     // see start()
  bool has_sent_ = false;     // any step of this launch to the mirror
  // The run IDs that a new or emptied folder must be marked with. After enter() there is exactly
  // one, which new steps record.
  std::set<std::string> known_ids_;
  std::uint64_t last_sequence_ = 0;
  std::optional<std::uint64_t> last_prepared_;
  std::optional<std::uint64_t> last_committed_;
  std::list<std::weak_ptr<Save>> unfinished_;
  std::set<std::uint64_t> found_damaged_;
};

} // namespace dscheckpoint::checkpoint
