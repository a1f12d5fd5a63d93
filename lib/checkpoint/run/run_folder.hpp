// Reading a run folder: which steps it holds, what state each is in, and which belong to the run.
// The folder may be on a disk or in a bucket.
#pragma once

#include "checkpoint/run/naming.hpp"
#include "checkpoint/run/step.hpp"
#include "store/manifest.hpp"

#include <set>

namespace dscheckpoint::checkpoint {

// Returns a fault if a shard or a sealed file of `shards` is missing or has the wrong size.
std::optional<Fault> find_wrong_size(aio::Context& context, const store::Place& directory,
                                     const std::vector<ShardInfo>& shards);

// The run mark is an empty file named run-ID. Each manifest of the run records that ID and its step
// number, so neither another run's checkpoint nor a copy under another step's name counts as the
// run's own. Threads must not share a RunFolder, because it caches the manifests that it has
// parsed.
class RunFolder {
public:
  struct Names {
    std::set<std::string> run_ids;
    std::vector<std::uint64_t> steps;   // ascending
    std::vector<std::string> leftovers; // of resumes and deletions, perhaps still running
    std::vector<std::string> asides;    // of the steps that were set aside
    std::vector<std::string> writers;   // see writer_mark.hpp; the latest one last
    std::vector<std::string> resumed;   // the names of the steps that have a resume mark
    std::vector<std::string> indexes;   // see step_index.hpp; the latest one last
  };

  explicit RunFolder(store::Place root, const Naming& naming = namings.front())
      : root_(std::move(root)), naming_(naming) {}
  // Uses the first of the `namings` that matches a step in the folder, or else the Manager's.
  static RunFolder detect(aio::Context& context, const store::Place& root);

  [[nodiscard]] const store::Place& root() const { return root_; }
  [[nodiscard]] const Naming& naming() const { return naming_; }
  [[nodiscard]] store::Place path_of(std::uint64_t step) const;
  [[nodiscard]] bool exists(aio::Context& context) const;

  [[nodiscard]] Names read_names(aio::Context& context) const;
  // Returns a new name for a writer mark or an index, which sorts after the `present` ones.
  [[nodiscard]] std::string next_name(std::string_view kind,
                                      const std::vector<std::string>& present) const;

  // Returns the IDs among `names.run_ids` that are real run marks.
  [[nodiscard]] std::set<std::string> marks(aio::Context& context, const Names& names) const;
  void mark(aio::Context& context, const std::string& id) const;
  void unmark(aio::Context& context, const std::string& id) const;
  // A resume mark is an empty file that names a superseded step. It says that a launch has resumed
  // the step and has not saved yet, so remove_superseded() keeps the step and its ancestors.
  [[nodiscard]] static std::string resume_mark_of(std::string_view step_name);
  // Creates that mark. A failure only calls `warn`, as the caller may be a reader without the right
  // to write.
  void mark_resumed(aio::Context& context, const std::string& step_name,
                    const std::function<void(const std::string&)>& warn) const;
  [[nodiscard]] bool is_aside_name(std::string_view name) const;
  void collect_leftovers(aio::Context& context, const Names& names,
                         store::Collection& collection) const;

  // Examines one step. Returns none if its folder is gone, or holds nothing that a save wrote.
  // `name` is needed only for a step that was set aside.
  [[nodiscard]] std::optional<Step> describe(aio::Context& context, const Names& names,
                                             std::uint64_t step, std::string name = {}) const;
  // Lists the steps as list_run() does. Even while a writer deletes old steps, the result has the
  // step that was the latest when the call began, or a later one. With `use_index`, all steps but
  // the latest may be hints from the index.
  [[nodiscard]] std::vector<Step> list(aio::Context& context, bool use_index = false) const;

  // Frees the name of `there` for a save with this lineage. An ancestor stays until the commit
  // replaces it, and any other step is set aside. With the Manager's naming, a link or a copied
  // checkpoint causes an error instead. Returns whether the save may overwrite what is left.
  bool make_way(aio::Context& context, const Step& there, const Lineage& lineage) const;
  // Renames a step to _superseded-K-NAME, with a warning. In a bucket that takes a copy and a
  // deletion.
  void set_aside(aio::Context& context, const Step& step) const;
  // Deletes a step. Readers see it either whole or gone. Unless `whole` is set, the user's own
  // files in its folder stay.
  static void remove(aio::Context& context, const store::Place& step, bool whole);

  void forget_all_but(const Names& names); // drops the cached manifests of other steps

private:
  struct Summary {
    std::string stamp;
    std::optional<RunRecord> run;
    std::string created;
    std::uint64_t manifest_bytes = 0; // with the backup
    std::vector<ShardInfo> shards;
  };

  std::optional<Step> look(aio::Context& context, const Names& names, Step info) const;
  void describe_committed(aio::Context& context, const Names& names, Step& info) const;
  bool describe_plain(store::Store& place, Step& info) const;
  std::vector<Step> list_in_place(aio::Context& context, Names& names, bool use_index) const;

  store::Place root_;
  Naming naming_;
  mutable std::map<std::uint64_t, Summary> summaries_; // so that each manifest is parsed once
};

// Returns the latest complete step of the run's own, or null. `steps` are in the order of saving.
const Step* latest_own(const std::vector<Step>& steps);

} // namespace dscheckpoint::checkpoint
