// The contents of a run folder: which steps it holds, and whose they are.
#pragma once

#include "checkpoint/run/naming.hpp"
#include "checkpoint/run/step.hpp"
#include "store/manifest.hpp"

#include <set>

namespace dscheckpoint::checkpoint {

// A file of these shards that is missing or has the wrong size, if there is one.
std::optional<Fault> find_wrong_size(aio::Context& context, const aio::Path& directory,
                                     const std::vector<ShardInfo>& shards);

// A run is known by an empty file, run-ID, whose id each of its manifests repeats with the step.
// So neither a checkpoint from another run nor a copy under another name passes for its own.
// Threads must not share a RunFolder, as it remembers the manifests that it has parsed.
class RunFolder {
public:
  struct Names {
    std::set<std::string> run_ids;
    std::vector<std::uint64_t> steps;   // ascending
    std::vector<std::string> leftovers; // of resumes and deletions, which may still be running
    std::vector<std::string> asides;    // of the steps that were set aside
    std::vector<std::string> writers;   // see writer_mark.hpp; the latest one last
    std::vector<std::string> resumed;   // the names of the steps that have a resume mark
    std::vector<std::string> indexes;   // see step_index.hpp; the latest one last
  };

  explicit RunFolder(aio::Path root, const Naming& naming = namings.front())
      : root_(std::move(root)), naming_(naming) {}
  // With the first of the namings that the folder has a step of.
  static RunFolder detect(aio::Context& context, const aio::Path& root);

  [[nodiscard]] const aio::Path& root() const { return root_; }
  [[nodiscard]] const Naming& naming() const { return naming_; }
  [[nodiscard]] aio::Path path_of(std::uint64_t step) const;
  [[nodiscard]] bool exists(aio::Context& context) const;

  [[nodiscard]] Names read_names(aio::Context& context) const;
  // A new name for Names::writers or Names::indexes, which sorts after the `present` ones.
  [[nodiscard]] std::string next_name(std::string_view kind,
                                      const std::vector<std::string>& present) const;

  [[nodiscard]] std::set<std::string> marks(aio::Context& context, const Names& names) const; // IDs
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

  // None if that name is no step: it is gone, or holds nothing that a save wrote. `name` is needed
  // only for a step that was set aside.
  [[nodiscard]] std::optional<Step> describe(aio::Context& context, const Names& names,
                                             std::uint64_t step, std::string name = {}) const;
  // As list_run(). Even while a writer rotates steps, the list has the step that was the latest
  // when the call began, or a later one. With `use_index`, steps other than that may be hints.
  [[nodiscard]] std::vector<Step> list(aio::Context& context, bool use_index = false) const;

  // Frees the name of a step for a save with this lineage. An ancestor stays, to be replaced by the
  // commit, and any other step is set aside; but a Manager refuses to touch a link or a copy.
  // Returns whether the save may overwrite what is left.
  bool make_way(aio::Context& context, const Step& there, const Lineage& lineage) const;
  // Renames a step to _superseded-K-NAME, with a warning. Returns false if it is damaged and lies
  // in a bucket, where only what passes its checks can be copied.
  void set_aside(aio::Context& context, const Step& step) const;
  // Deletes a step at once as far as any reader can tell. Without `whole`, the user's files stay.
  static void remove(aio::Context& context, const aio::Path& step, bool whole);

  void forget_all_but(const Names& names); // frees what it remembers of steps that are gone

private:
  struct Summary {
    std::string seal;
    std::optional<RunRecord> run;
    std::string created;
    std::uint64_t manifest_bytes = 0; // with the backup
    std::vector<ShardInfo> shards;
  };

  std::optional<Step> look(aio::Context& context, const Names& names, Step info) const;
  void describe_committed(aio::Context& context, const Names& names, Step& info) const;
  bool describe_plain(store::Store& place, Step& info) const;
  std::vector<Step> list_in_place(aio::Context& context, Names& names, bool use_index) const;

  aio::Path root_;
  Naming naming_;
  mutable std::map<std::uint64_t, Summary> summaries_; // so that each manifest is parsed once
};

// The last of `steps`, which are in the order of saving, that is the run's own and complete.
const Step* latest_own(const std::vector<Step>& steps);

} // namespace dscheckpoint::checkpoint
