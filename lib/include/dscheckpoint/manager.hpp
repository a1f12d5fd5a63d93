// A training run's folder of checkpoints: saving by step, retention and resuming.
//
// A launch is one stretch of training, from a fresh start or a resume on. Each step descends from
// the step that its launch resumed or saved before. A step that the latest one does not descend
// from is superseded: it stays until remove_superseded() is called.
#pragma once

#include "dscheckpoint/background.hpp"
#include "dscheckpoint/reader.hpp"

namespace dscheckpoint {

// `abandoned` is a save that ended without a commit. `unreadable` means an I/O error, or a format
// that this release does not know.
enum class StepStatus { complete, in_progress, abandoned, damaged, unreadable };

std::string_view to_string(StepStatus status); // "complete", "in_progress", ...

struct StepInfo {
  std::uint64_t step = 0;
  std::filesystem::path path;
  // `complete` means that the manifest is sound and every shard has the right size. Only reading
  // the data can find a flipped bit.
  StepStatus status = StepStatus::abandoned;
  // Whether this run saved the step here, and it is not a link. Retention deletes only such steps.
  bool owned = false;
  bool superseded = false;
  bool plain = false; // Trainer or Accelerate wrote it without an adapter or a manifest
  std::uint64_t sequence = 0;
  std::optional<double> metric;
  std::string created;
  std::uint64_t stored_bytes = 0;
  std::optional<Fault> fault;      // why it is damaged or unreadable
  std::string name;                // of its folder
  std::vector<std::string> pruned; // as in RunRecord; a resume passes over such a step
};

// Lists the steps in a run folder, from the oldest save to the latest. Checkpoints that were copied
// in count as older than the run's own, and file times play no part. A subfolder in which no save
// has written is not a step. If the folder has no step-N, this function and the next three look for
// Trainer's checkpoint-N, and then for Accelerate's checkpoint_N.
std::vector<StepInfo> list_run(const std::filesystem::path& root, const IoOptions& options = {});

// Calls `use` with the latest complete step. If `use` throws ErrorKind::damaged or incomplete, or a
// step is not complete, the function warns and tries the previous step. It starts again if a writer
// has deleted or replaced the step meanwhile. Returns the step that worked, after warning of any
// with a higher number, or none if no step was ever committed. Throws if no committed step works,
// or if a step with a higher number is unreadable.
std::optional<StepInfo> find_latest(const std::filesystem::path& root,
                                    const std::function<void(const StepInfo&)>& use,
                                    const std::function<void(const std::string&)>& warn,
                                    const IoOptions& options = {});

struct Garbage {
  std::vector<std::filesystem::path> files;
  std::uint64_t size_bytes = 0;
  Statistics statistics; // its warnings name what could not be removed
};

// Removes what killed saves and interrupted deletions have left in a run folder. It never removes a
// checkpoint. With `dry_run` it only reports what it would remove.
Garbage collect_garbage(const std::filesystem::path& root, bool dry_run,
                        const IoOptions& options = {});

// Deletes the superseded steps, and returns their folders as `files`. It first verifies the latest
// step, and throws if that is damaged. If a launch has resumed a superseded step and has not saved
// yet, that step and its ancestors stay, with a warning. With `dry_run` it deletes nothing.
Garbage remove_superseded(const std::filesystem::path& root, bool dry_run,
                          const IoOptions& options = {});

// Which values the older steps of a run lose.
struct Pruning {
  // Patterns, as in matches(), over the dotted names of values and the paths of files. A pattern
  // that matches a container takes all that is in it.
  std::vector<std::string> drop;
  // The latest N steps stay as they are. With 1, no step is left to resume from if that one is
  // damaged.
  std::uint64_t keep_whole = 2;
};

struct PrunedStep {
  std::uint64_t step = 0;
  std::filesystem::path path;
  std::uint64_t dropped_bytes = 0; // before compression
};

struct PruneResult {
  std::vector<PrunedStep> steps; // those that have lost something
  std::vector<Fault> faults;     // of the steps that could not be pruned, and are as they were
  Statistics statistics;
};

// Saves each older step again without those values, atomically. A pruned step keeps its place, its
// metric and its retention, and can be loaded, but not resumed. Superseded steps stay as they are.
// Before it changes anything, it throws if a pattern matches nothing in any step, or if the latest
// step is damaged. With `dry_run` it only reports what it would drop.
PruneResult prune_run(const std::filesystem::path& root, const Pruning& pruning, bool dry_run,
                      const IoOptions& options = {});

// A step stays if any rule keeps it. The step that was just saved always stays.
struct Retention {
  std::uint64_t keep_last = 0;  // the latest N saves; 0 keeps everything
  std::uint64_t keep_every = 0; // steps that are multiples of this
  std::uint64_t keep_best = 0;  // the N with the best metric; NaN is never among them
  bool higher_is_better = false;
};

struct ManagerOptions {
  Retention retention;
  SaveOptions save; // the Manager sets `overwrite`, `base` and `run` itself
  BackgroundOptions background;
  bool incremental = false; // each save takes the latest checkpoint as its base
  // Called on the caller's thread for each step that a restore passes over, and when the mirror
  // fails or is behind. The default prints to stderr. A save's own warnings, such as about the
  // steps that it supersedes, are in its result instead.
  std::function<void(const std::string&)> on_warning;
  // A folder or a URL to which each step is copied in the background, the latest first. The same
  // retention applies there, and restore_latest() takes the latest step of either place.
  std::filesystem::path mirror;
  std::uint64_t mirror_keep_last = 0; // replaces `keep_last` in the mirror, unless it is 0
  // Applied after each commit, as part of the save. A failure is a warning. The mirror's copies
  // stay whole.
  Pruning pruning;
};

// A Manager saves step N as ROOT/step-0000000N. It deletes a step only after a later commit, and
// only if the new step descends from it. Its first save takes the run over. From then on the saves
// of any earlier Manager throw ErrorKind::exists, even those that are under way. Threads, forks and
// failures are handled as in BackgroundSaver. With `save.group`, every rank has a Manager and makes
// the same calls. Only rank 0's retention and metric count, and all ranks pass over a step if one
// of them finds it damaged.
class Manager {
public:
  Manager(const std::filesystem::path& root, const ManagerOptions& options = {});

  // Saves a step, which becomes the latest. If an ancestor has the same number, the save replaces
  // it, and keeps its metric unless a new one is given. Any other step with that number is first
  // renamed to _superseded-K-NAME.
  SaveResult save(std::uint64_t step, const Contents& contents, std::optional<double> metric = {});
  PendingSave save_async(std::uint64_t step, Contents contents, std::optional<double> metric = {},
                         const Deferred& deferred = {});

  // Resumes as find_latest() does, and passes each candidate to `load`. That function must
  // overwrite everything that an earlier call filled before it met damage. Returns the step, or
  // none if no step was ever committed.
  using Load = std::function<void(std::uint64_t step, const Reader&)>;
  std::optional<std::uint64_t> restore_latest(const Load& load);
  // These resume a given step, or the step with the best metric that is not superseded. They throw
  // if there is no such step, or it is damaged. The next save supersedes the steps that came after
  // it. A pruned step is refused, unless `is_partial` says that `load` wants only some values.
  void restore(std::uint64_t step, const Load& load, bool is_partial = false);
  std::uint64_t restore_best(const Load& load, bool is_partial = false);

  [[nodiscard]] std::filesystem::path path_of(std::uint64_t step) const;
  void check(); // throws the unseen failures of background saves that have ended
  void wait();  // for the saves, and not for the mirror

  // Takes the run and its mirror over now, as the first save otherwise would. Throws
  // ErrorKind::exists if the mirror holds another run, so a fresh start can call it before it
  // trains. Does nothing without a mirror, or after a resume. Every rank calls it.
  void claim_mirror();
  // Returns the latest step of this launch's lineage that is known to be in the mirror; none on any
  // rank but 0. Like each save, it also passes on the mirror's warnings.
  std::optional<std::uint64_t> mirrored_step();
  // Calls wait(), and then waits until the mirror has every step that it should keep. If an upload
  // fails, it throws, and the retries go on. Every rank must call it, unless `with_group` is false,
  // in which case another rank waits only for its own share of an upload that has begun. The
  // destructor also waits, without the group, and prints a failure.
  void wait_for_mirror(bool with_group = true);
  void stop_mirror(); // cancels the uploads, until the next save or wait_for_mirror()

  // Call it when this rank gives up training, as after an exception. It waits for this rank's
  // background saves. Every call of another rank's Manager that needs this rank then throws `why`
  // at once, instead of timing out. This Manager must not save or resume again.
  void withdraw(const Fault& why);

private:
  struct State;
  std::shared_ptr<State> state_;
  std::shared_ptr<checkpoint::SaveQueue> queue_;
};

} // namespace dscheckpoint
