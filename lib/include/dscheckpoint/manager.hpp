// A training run's folder of checkpoints: saving by step, retention and resuming.
//
// A launch is one stretch of training, from a fresh start or a resume on. Each step descends from
// the step that its launch resumed or saved before. A step that the latest one does not descend
// from is superseded: it stays until remove_superseded() is called.
#pragma once

#include "dscheckpoint/background.hpp"
#include "dscheckpoint/reader.hpp"

namespace dscheckpoint {

// `unreadable` is a failure of the OS, or a format that this release does not know.
enum class StepStatus { complete, in_progress, abandoned, damaged, unreadable };

std::string_view to_string(StepStatus status); // "complete", "in_progress", ...

struct StepInfo {
  std::uint64_t step = 0;
  std::filesystem::path path;
  // `complete` means that the manifest is sound and every shard is there with its size. Only
  // reading the data can find a flipped bit.
  StepStatus status = StepStatus::abandoned;
  bool owned = false; // this run saved it here, and it is no link; nothing else is ever deleted
  bool superseded = false;
  bool plain = false; // Trainer or Accelerate wrote it by itself, so it has no manifest
  std::uint64_t sequence = 0;
  std::optional<double> metric;
  std::string created;
  std::uint64_t stored_bytes = 0;
  std::optional<Fault> fault; // why it is damaged or unreadable
  std::string name;           // of its folder
};

// The steps in a run folder, from the oldest save to the latest. Checkpoints that were copied in
// count as older than the run's own. Times of files play no part. A folder that holds nothing of a
// save is no step. A run folder without any step-N may be Trainer's, with checkpoint-N, or
// Accelerate's, with checkpoint_N; so it may for the next three functions.
std::vector<StepInfo> list_run(const std::filesystem::path& root, const IoOptions& options = {});

// Calls `use` with the latest complete step. If that throws ErrorKind::damaged or incomplete, or a
// step is not complete, it warns and goes on to the one before. If a writer deleted or replaced the
// step meanwhile, it starts again. Returns the step that worked, having warned of any with a higher
// number, or none if nothing was ever committed. Throws if there are committed steps and none
// works, or if a step with a higher number is unreadable.
std::optional<StepInfo> find_latest(const std::filesystem::path& root,
                                    const std::function<void(const StepInfo&)>& use,
                                    const std::function<void(const std::string&)>& warn,
                                    const IoOptions& options = {});

struct Garbage {
  std::vector<std::filesystem::path> files;
  std::uint64_t size_bytes = 0;
  Statistics statistics; // its warnings name what could not be removed
};

// Removes what killed saves and interrupted deletions have left in a run folder, and never a
// checkpoint. With `dry_run` it only reports that.
Garbage collect_garbage(const std::filesystem::path& root, bool dry_run,
                        const IoOptions& options = {});

// Deletes the superseded steps, whose folders it gives as the `files`. It first reads the latest
// step whole, and throws if that is damaged. With `dry_run` it only reports them.
Garbage remove_superseded(const std::filesystem::path& root, bool dry_run,
                          const IoOptions& options = {});

// A checkpoint stays if any rule keeps it. The one just saved always stays.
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
  // Told, on the caller's thread, of each step that restore_latest() passes over, and of a
  // mirror that fails or is behind. The default prints to stderr. A save's own warnings, such as of
  // steps that it supersedes, are in its result.
  std::function<void(const std::string&)> on_warning;
  // A folder or a URL that gets a copy of each step in the background, the latest first. It has the
  // same retention, and restore_latest() takes the latest step of either place.
  std::filesystem::path mirror;
  std::uint64_t mirror_keep_last = 0; // in place of `retention.keep_last`, unless it is 0
};

// Saves step N as ROOT/step-0000000N. It deletes a checkpoint only after a later commit, and only
// if the new step descends from it. Its first save takes the run over, and from then on the saves
// of any earlier Manager throw ErrorKind::exists.
// Threads, forks and failures are as for BackgroundSaver.
// With `save.group`, every rank has a Manager and makes the same calls. Rank 0's retention and
// metric count, and restore_latest() passes over a step on all ranks if one of them meets damage.
class Manager {
public:
  Manager(const std::filesystem::path& root, const ManagerOptions& options = {});

  // The step becomes the latest. If it descends from a step with its number, it replaces that one,
  // and keeps its metric unless there is a new one. Any other is renamed _superseded-K-NAME first.
  SaveResult save(std::uint64_t step, const Contents& contents, std::optional<double> metric = {});
  PendingSave save_async(std::uint64_t step, Contents contents, std::optional<double> metric = {},
                         const Deferred& deferred = {});

  // find_latest(), with each candidate opened for `load`. It must overwrite all that an earlier
  // call, which met damage, may have filled. Returns the step.
  using Load = std::function<void(std::uint64_t step, const Reader&)>;
  std::optional<std::uint64_t> restore_latest(const Load& load);
  // The same for one step, or for the one with the best metric that is not superseded. They throw
  // if there is none, or it is damaged. The next save supersedes the steps that came after it.
  void restore(std::uint64_t step, const Load& load);
  std::uint64_t restore_best(const Load& load);

  [[nodiscard]] std::filesystem::path path_of(std::uint64_t step) const;
  void check();
  void wait(); // for the saves, and not for the mirror

  // Takes the run and its mirror over now, as the first save otherwise would. Throws
  // ErrorKind::exists if the mirror holds another run, so a fresh start can call it before it
  // trains. Does nothing without a mirror, or after a resume. Every rank calls it.
  void claim_mirror();
  // Gives the mirror's warnings, as each save does. Returns the latest step of this launch's
  // lineage that is known to be there; none on any rank but 0.
  std::optional<std::uint64_t> mirrored_step();
  // Does wait(), and returns when the mirror has every step that it is to keep. It throws when an
  // upload fails, and the uploads go on. Every rank calls it, unless `with_group` is false: then
  // only rank 0 waits. The destructor does the same alone, and prints a failure.
  void wait_for_mirror(bool with_group = true);
  void stop_mirror(); // cancels the uploads, until the next save or wait_for_mirror()

private:
  struct State;
  std::shared_ptr<State> state_;
  std::shared_ptr<checkpoint::SaveQueue> queue_;
};

} // namespace dscheckpoint
